"""`evaluate`."""

from collections.abc import Sequence

from cli.parsing import CommandParser
from cli.printing import print_caveats, print_files, print_table, readable
from lightning_modules.experiment.run_folder import RunFolder
from studies.evaluation import Evaluation, evaluate_models

FILES = ("summary.json", "scores.csv", "samples.jsonl", "position.png", "needle.png")


def evaluate_command(arguments: list[str]) -> None:
    parser = CommandParser("evaluate", "Score models on length, needles, questions and the harness's tasks.")
    add = parser.add_argument
    add("models", metavar="MODEL", nargs="+", help="Run folders, checkpoints or Hugging Face models.")
    add(
        "--tasks",
        nargs="+",
        required=True,
        metavar="TASK",
        help="position, needle, needle_multikey, popqa, triviaqa, hotpotqa, nq, NAME=FILE for questions, "
        "or any task of lm-evaluation-harness.",
    )
    add("--include_path", action="append", default=[], metavar="DIR", help="Your own tasks for the harness.")
    parser.add_class_arguments(Evaluation, skip={"tasks", "include_path"}, instantiate=False)
    add("--devices", type=int, default=1, help="How many devices share the work.")
    add("--run_dir", help="Folder of the results.")
    parser.add_device()
    parser.add_plugin_switches()
    options = parser.parse(arguments)
    settings = Evaluation(**{name: options[name] for name in Evaluation.__annotations__})
    folder = RunFolder.at(options.run_dir, "evaluate").path
    summary = evaluate_models(
        options.models, settings, folder, options.device, options.devices, options.skip_check
    )
    if summary is None:
        return
    rows = [
        (
            *map(row.get, ("model", "task", "metric", "value")),
            _spelled(row["ci95"]),
            row["examples"],
            row["context"],
            ", ".join(row["caveats"]),
        )
        for row in summary["scores"]
    ]
    print_table(("model", "task", "metric", "value", "95% interval", "examples", "context", ""), rows)
    print()
    if differences := [row for row in summary["scores"] if row["delta"] is not None]:
        print_table(
            ("model", "task", "metric", f"minus {options.models[0]}", "95% interval", ""),
            [
                (
                    *map(row.get, ("model", "task", "metric", "delta")),
                    _spelled(row["delta_ci95"]),
                    ", ".join(row["caveats"]),
                )
                for row in differences
            ],
        )
        print()
    if summary["text"]:
        within = f"loss_within ends at position {summary['trained_context']:,}"
        print(f"Loss by position is on {summary['text']}, and {within}.")
    for model, task, *caveat in dict.fromkeys(
        (row["model"], row["task"], *one) for row in summary["scores"] for one in row["caveats"].items()
    ):
        print_caveats(dict([caveat]), f"{model} on {task}")
    print_files(folder, FILES)


def _spelled(interval: Sequence[float] | None) -> str:
    return " to ".join(map(readable, interval or ()))
