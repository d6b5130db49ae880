"""`evaluate`."""

from collections.abc import Sequence
from typing import Any

from cli import kv_cache
from cli.parsing import CommandParser
from cli.printing import print_caveats, print_files, print_table, readable
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.reporting import results_run
from studies.evaluation import Evaluation, evaluate_models
from studies.evaluation.study import score_rows

FILES = (
    "summary.json",
    "scores.csv",
    "samples.jsonl",
    "position.png",
    "needle.png",
    "quality_against_bytes.png",
)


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
    parser.add_class_arguments(
        Evaluation, skip={"tasks", "include_path", "kv_cache", "model"}, instantiate=False
    )
    kv_cache.add_help(parser, several=True)
    parser.epilog = (
        "Settings that need no weights can change, as in --model.window=64 or --model.shape.rope_factor=4."
    )
    add("--devices", type=int, default=1, help="How many devices share the work.")
    add("--run_dir", help="Folder of the results.")
    parser.add_device()
    parser.add_wandb()
    parser.add_plugin_switches()
    given, arguments = kv_cache.take(arguments, several=True)
    changes, arguments = kv_cache.take(arguments, "--model")
    options = parser.parse(arguments)
    options["kv_cache"] = [one.label for one in kv_cache.policies(given)] or None
    options["model"] = {key: value for key, (value,) in changes.items()} or None
    settings = Evaluation(**{name: options[name] for name in Evaluation.__annotations__})
    folder = RunFolder.at(options.run_dir, "evaluate").path
    summary = evaluate_models(
        options.models, settings, folder, options.device, options.devices, options.skip_check
    )
    if summary is None:
        return
    rows = [
        (
            _line(row),
            *map(row.get, ("task", "metric", "value")),
            _spelled(row["ci95"]),
            row["examples"],
            row["context"],
            row["cache_bytes"],
            ", ".join(row["caveats"]),
        )
        for row in summary["scores"]
    ]
    print_table(
        ("model", "task", "metric", "value", "95% interval", "examples", "context", "cache bytes", ""), rows
    )
    print()
    if differences := [row for row in summary["scores"] if row["delta"] is not None]:
        print_table(
            ("model", "task", "metric", f"minus {options.models[0]}", "95% interval", ""),
            [
                (
                    _line(row),
                    *map(row.get, ("task", "metric", "delta")),
                    _spelled(row["delta_ci95"]),
                    ", ".join(row["caveats"]),
                )
                for row in differences
            ],
        )
        print()
    if summary["text"]:
        longest = max(row["context"] for row in summary["scores"] if row["task"] == "position")
        within = f"loss_within ends at position {min(summary['trained_context'], longest):,}"
        print(f"Loss by position is on {summary['text']}, and {within}.")
    for model, task, *caveat in dict.fromkeys(
        (row["model"], row["task"], *one) for row in summary["scores"] for one in row["caveats"].items()
    ):
        print_caveats(dict([caveat]), f"{model} on {task}")
    print_files(folder, FILES)
    if options.wandb is not False:
        values = {f"{_line(row)}/{row['task']}/{row['metric']}": row["value"] for row in summary["scores"]}
        results_run.log_results(
            folder, "evaluate", {"scores": score_rows(summary["scores"])}, values, options.wandb_project
        )


def _line(row: dict[str, Any]) -> str:
    return f"{row['model']}, {row['kv_cache']}" if row["policy"] else str(row["model"])


def _spelled(interval: Sequence[float] | None) -> str:
    return " to ".join(map(readable, interval or ()))
