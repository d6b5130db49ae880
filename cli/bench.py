"""`bench`."""

from typing import Any

from attention import Recipe, available, require, resolve
from attention.plugins.recipe import parameters_of
from cli import kv_cache
from cli.parsing import CommandParser
from cli.printing import print_files, print_table
from lightning_modules.experiment import Experiment
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.reporting import results_run
from lightning_modules.settings.assignments import read_assignments
from lightning_modules.settings.config_files import parse_yaml
from studies.bench import Bench, run_bench


def bench_command(arguments: list[str]) -> None:
    parser = CommandParser(
        "bench", "Speed and memory on this machine. Further flags are `fit`'s, and set the shape."
    )
    add, usual = parser.add_argument, Bench()
    add(
        "--attentions",
        nargs="+",
        metavar="NAME",
        help="Names, mappings such as '{name: lrkv, rank: 24}', lists for hybrids, or all. "
        "By default the config's, else all.",
    )
    add("--kernels", nargs="+", metavar="NAME", help="By default the config's.")
    add(
        "--contexts",
        nargs="+",
        type=int,
        default=list(usual.contexts),
        help="Lengths to prefill and decode after.",
    )
    add("--decode_batch", type=int, default=usual.decode_batch, help="Sequences decoded together.")
    add("--compile_decoding", action="store_true", help="Time the compiled decoding step.")
    add("--repeats", type=int, default=usual.repeats, help="Turns that each attention takes.")
    add("--run_dir", help="Folder of the results.")
    parser.add_device()
    kv_cache.add_help(parser, several=True)
    given, arguments = kv_cache.take(arguments, several=True)
    options, flags = parser.parse_with_settings(arguments)
    sizes, policies = (options.contexts, options.decode_batch, options.repeats), kv_cache.policies(given)
    bench = Bench(*sizes, options.device, options.compile_decoding, [one.label for one in policies])
    chosen = any(
        one.key.startswith(("model.attention", "model.pretrained")) for one in read_assignments(flags)
    )
    names = options.attentions or ([None] if chosen else ["all"])
    experiments = {}
    for name in (one for asked in names for one in (available() if asked == "all" else [asked])):
        for kernel in options.kernels or [None]:
            settings = {"model.attention": None if name is None else _attention(name), "model.kernel": kernel}
            experiment = Experiment(flags, "bench", {key: value for key, value in settings.items() if value})
            experiments[_label(experiment, kernel)] = experiment
    folder = RunFolder.at(options.run_dir, "bench").path
    _report(summary := run_bench(experiments, bench, folder))
    print_files(folder, ("bench.png", "bench.csv", "summary.json"))
    if experiment.run.wandb:
        tables = {name: summary[name] for name in ("training", "decoding")}
        results_run.log_results(folder, "bench", tables, {}, experiment.run.wandb_project)


def _attention(text: str) -> Any:
    parsed = parse_yaml(text, "--attentions")
    require(
        isinstance(parsed.get("name") if isinstance(parsed, dict) else parsed, str | list),
        f"--attentions takes names, mappings with a name, or lists of those, and not {text!r}.",
    )
    return parsed


def _label(experiment: Experiment, kernel: str | None) -> str:
    """With every argument that is not the default, since a config's may reach some attentions only."""
    given = Recipe.parse(experiment.config.nested(derived=False)["model"]["attention"])
    arguments = dict.fromkeys(
        f"{key}={recipe.arguments[key]}"
        for recipe in given.pattern
        for key, default in parameters_of(resolve(recipe.name)[1]).items()
        if recipe.arguments[key] != default
    )
    return " ".join(filter(None, [experiment.attention, *arguments, kernel]))


def _report(summary: dict[str, Any]) -> None:
    def megabytes(size: int) -> str:
        return f"{size / 1e6:,.1f}"

    def speed(row: dict[str, Any], key: str) -> str:
        return f"{row[key]:,.0f} ({row[f'{key}_low']:,.0f}-{row[f'{key}_high']:,.0f})"

    print()
    print_table(
        ("training", "kernel", "type", "batch", "tokens/s", "MFU", "peak MB"),
        (
            (
                row["label"],
                row["kernel"],
                row["dtype"],
                f"{row['batch']} x {row['context']}",
                speed(row, "tokens_per_second"),
                row["mfu"],
                megabytes(row["peak_bytes"]),
            )
            for row in summary["training"]
        ),
    )
    print()
    print_table(
        (
            f"batch of {summary['decode_batch']}",
            "context",
            "prefill tokens/s",
            "decode tokens/s",
            "cache MB",
            "peak decode MB",
        ),
        (
            (
                row["label"],
                row["context"],
                speed(row, "prefill_tokens_per_second"),
                speed(row, "decode_tokens_per_second"),
                megabytes(row["cache_bytes"]),
                megabytes(row["decode_peak_bytes"]),
            )
            for row in sorted(summary["decoding"], key=lambda row: row["context"])
        ),
    )
    print("\nSpeeds are medians, with the range of the turns.")
    if summary["out_of_memory"]:
        print(f"Out of memory, so missing in part or whole: {', '.join(summary['out_of_memory'])}.")
    print()
