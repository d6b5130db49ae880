"""`pathways`."""

from collections import defaultdict
from typing import Any

from cli.printing import print_files, print_table
from lightning_modules.models import allowing_changed_code
from lightning_modules.settings.assignments import FLAG, Assignment, split_flags
from lightning_modules.settings.choices import load_plugins
from lightning_modules.settings.config_files import read_config
from lightning_modules.settings.parser import Parser
from studies.pathways import EXPERIMENTS, Settings, run_pathways
from studies.pathways.report import tables

FILES = ("report.html", "delta_p.png", "delta_p.csv", "samples.parquet", "summary.json")
LISTS = {list[str], list[float]}


def pathways_command(arguments: list[str]) -> None:
    parser = Parser("pathways", "Knock out attention to the question, and watch a probe of truthfulness.")
    parser.usage = "lightning pathways MODEL... [--key=value ...]"
    parser.add_argument("--config", "-c", help="A file or a packaged name of these settings. May repeat.")
    parser.add_argument("--plugin", help="A Python file or module that registers attentions. May repeat.")
    parser.add_argument("--run_dir", type=str | None, help="Folder of the results, to continue in.")
    parser.add_argument(
        "--allow_changed_code", type=bool, default=False, help="Run stored weights under changed code."
    )
    parser.add_class_arguments(Settings, instantiate=False)
    flags = [Assignment(key, value, FLAG) for key, value in split_flags(arguments, positional="models")]
    configs = [str(one.value) for one in flags if one.key == "config"]
    given = [
        Assignment(str(key), value, name) for name in configs for key, value in read_config(name).items()
    ]
    _, given = load_plugins([*given, *(one for one in flags if one.key != "config")])
    values = parser.read(_with_lists(given, parser))
    run_dir = values.pop("run_dir")
    with allowing_changed_code(values.pop("allow_changed_code")):
        folder, summary = run_pathways(Settings(**values), run_dir)
    if summary is None:
        return
    entries = tables.entries_of(summary["models"])
    for table in (tables.counts(entries), tables.knockout(entries), tables.aucs(entries)):
        if table.rows:
            print()
            print_table(table.columns, table.rows)
    print("", *tables.refusals(entries, *EXPERIMENTS), summary["finding"], "", sep="\n")
    for model, sets in summary["models"].items():
        for name, counts in sets.items():
            if empty := sum(counts["left_out"].get("empty answer", {}).values()):
                print(f"Warning: {empty:,} answers of {model} on {name} are empty, and were left out.")
    print_files(folder, FILES)


def _with_lists(given: list[Assignment], parser: Parser) -> list[Assignment]:
    """A list's flag may repeat, and takes commas unless it may name a file."""
    values: dict[tuple[str, str], Any] = defaultdict(list)
    for one in given:
        if one.value is None and one.origin != FLAG:
            continue
        if one.value is None or LISTS.isdisjoint(parser.types.get(one.key, ())):
            values[one.key, one.origin] = one.value
        elif isinstance(one.value, str) and one.key not in ("models", "data"):
            values[one.key, one.origin] += [part.strip() for part in one.value.strip("[]").split(",")]
        else:
            values[one.key, one.origin] += one.value if isinstance(one.value, list) else [one.value]
    return [Assignment(key, value, origin) for (key, origin), value in values.items()]
