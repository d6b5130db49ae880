"""`sweep`, `compare` and `report`."""

from pathlib import Path
from typing import Any

from attention import require
from cli.parsing import CommandParser, slurm_of
from cli.printing import print_files, print_table
from cli.process import is_the_command
from datamodules.cluster import Slurm
from datamodules.progress import say
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.migrations.comparisons import first_template, in_first_order
from lightning_modules.reporting import results_run
from studies.evaluation.against_bytes import FIGURE, is_evaluation, report_evaluations
from studies.page import Report
from studies.report.report import compare_runs, write_report
from studies.sweep.comparison import DEFAULT_RIVALS, comparison
from studies.sweep.comparison_file import ComparisonFile
from studies.sweep.cost import Cost, in_words, suitable_jobs
from studies.sweep.file import SweepFile, read_sweep, sweep_of
from studies.sweep.plan import PLAN_FILE, Plan
from studies.sweep.planning import make_plan
from studies.sweep.running.execution import execute, reuse_runs

PRINTED_TABLES = (
    "results",
    "rivals",
    "problems",
    "recall_seeds",
    "recall",
    "tasks",
    "scores",
    "compute",
    "cost",
)


def sweep_command(arguments: list[str]) -> int:
    parser = _parser(
        "sweep", "Train every arm, axis value and seed. Further flags are `fit`'s, for all runs."
    )
    usage = "A sweep file, or a name such as sweeps/attention."
    parser.add_argument("--config", "-c", required=True, action="append", help=usage)
    options, flags = parser.parse_with_settings(arguments)
    require(len(options.config) == 1, "A sweep takes one --config. Name others under `base` in its file.")
    slurm = slurm_of(options)
    sweep = read_sweep(options.config[0], flags, options.seeds, options.plugin)
    folder = RunFolder.at(options.run_dir, Path(options.config[0]).stem).path
    return _carry_out(_plan(sweep, folder, options), folder, options, slurm)


def compare_command(arguments: list[str]) -> int:
    parser = _parser(
        "compare",
        "Check attentions, match their sizes, tune their rates, train them over seeds, measure recall, "
        "state tracking, length and speed, and write one report. Further flags are `fit`'s.",
    )
    add = parser.add_argument
    add("attentions", metavar="ATTENTION", nargs="+", help="Names, plugin files, or '{name: lrkv, rank: 8}'.")
    add(
        "--against",
        nargs="+",
        default=DEFAULT_RIVALS,
        metavar="ATTENTION",
        help="By default mha gqa mla. The first is the baseline.",
    )
    add(
        "--config",
        "-c",
        action="append",
        default=[],
        help="compare/cpu (the default), compare/gpu, or configs of `fit`.",
    )
    options, flags = parser.parse_with_settings(arguments)
    slurm = slurm_of(options)
    given = options.attentions, options.against, options.config, flags, options.seeds, options.plugin
    content, folder = comparison(*given), RunFolder.at(options.run_dir, "compare")
    folder.require_unused_or("points")
    stored = ComparisonFile(in_first_order(comparison(*given, template=first_template)), folder.path)
    file = stored if stored.was_written else ComparisonFile(content, folder.path)
    edited = file.edited()
    plan = _plan(
        sweep_of(edited or file.content, str(file.path) if edited else "the comparison"), folder.path, options
    )
    with folder.lock():  # Only now, so that a mistake leaves no folder behind.
        file.write(keep_edits=edited is not None)
    print(f"The sweep file is {file.path}.\n")
    if options.jobs is None and slurm is None and is_the_command():
        options.jobs = suitable_jobs(plan)
    return _carry_out(plan, folder.path, options, slurm)


def report_command(arguments: list[str]) -> None:
    parser = CommandParser(
        "report", "Compare the runs of a sweep, finished or not, or runs that were made separately."
    )
    add = parser.add_argument
    add(
        "folders",
        metavar="DIR",
        nargs="+",
        help="A sweep's --run_dir. Or several runs, sweeps and folders of runs. Or folders of `evaluate`.",
    )
    add("--baseline", metavar="DIR", help="The run that the others are compared with. By default the first.")
    add("--run_dir", help="Folder of the report. A single sweep's goes into its own.")
    parser.add_wandb()
    options = parser.parse(arguments)
    folders = [Path(name).expanduser() for name in options.folders]
    own = not options.baseline and (
        not options.run_dir or Path(options.run_dir).resolve() == folders[0].resolve()
    )
    of_runs: dict[str, Any] = {}
    if all(map(is_evaluation, folders)):
        report = report_evaluations(folders, folder := RunFolder.at(options.run_dir, "report").path)
        print(report.finding, end="\n\n")
        print_files(folder, ("report.html", f"{FIGURE}.png", "summary.json"))
    elif len(folders) == 1 and own and ((folder := folders[0]) / PLAN_FILE).exists():
        _print_report(report := write_report(folder), folder)
        of_runs = Plan.load(folder).points[0].settings
    else:
        folder = RunFolder.at(options.run_dir, "report").path
        report = compare_runs(folders, folder, options.baseline and Path(options.baseline).expanduser())
        _print_report(report, folder, "settings")
    given = {key: options[key] for key in ("wandb", "wandb_project") if options[key] is not None}
    _log(report, folder, of_runs | given)


def _log(report: Report, folder: Path, settings: dict[str, Any]) -> None:
    if settings.get("wandb", True):
        tables = {
            one.name: [dict(zip(one.columns, row, strict=False)) for row in one.rows] for one in report.tables
        }
        tables = {name: rows for name, rows in tables.items() if name} | {
            "finding": [{"finding": report.finding}]
        }
        results_run.log_results(
            folder, "report", tables, {"sentence": report.finding}, settings.get("wandb_project")
        )


def _parser(command: str, description: str) -> CommandParser:
    parser = CommandParser(command, description)
    add = parser.add_argument
    add("--run_dir", help="Folder of the sweep. The same command there continues it.")
    add("--dry_run", action="store_true", help="Validate, and print the plan with sizes and cost.")
    add("--seeds", type=int, nargs="+", help="Exactly these, in place of the file's seeds and looks.")
    add(
        "--reuse",
        action="append",
        default=[],
        metavar="DIR",
        help="An earlier sweep or comparison, whose runs of the same experiments are copied. May repeat.",
    )
    parser.add_cluster("Runs side by side, each on its own devices or cores. With --slurm, all by default.")
    return parser


def _plan(sweep: SweepFile, folder: Path, options: Any) -> Plan:
    for earlier in _earlier(options):
        Plan.load(earlier)
    # A cluster's jobs get GPUs, whatever this machine has, and their precision follows from that.
    return make_plan(
        sweep, None if options.dry_run else folder, "gpu" if options.slurm == "slurm" else "auto"
    )


def _earlier(options: Any) -> list[Path]:
    return [Path(name).expanduser() for name in options.reuse]


def _carry_out(plan: Plan, folder: Path, options: Any, slurm: Slurm | None) -> int:
    _print_plan(plan)
    if options.reuse and not options.dry_run:
        plan = reuse_runs(plan, folder, _earlier(options))
    _print_cost(plan, None if options.dry_run else folder, slurm is None, options.jobs or 1)
    if options.dry_run:
        return 0
    try:
        execute(plan, folder, options.jobs, slurm, _earlier(options))
    except KeyboardInterrupt:
        say(f"The same command with --run_dir {folder} continues the sweep.")
        raise
    report = write_report(folder)
    _print_report(report, folder)
    _log(report, folder, plan.points[0].settings)
    return int(report.failed)


def _print_plan(plan: Plan) -> None:
    keys = ("layers", "width", "heads", "head_dim", "ffn_width", "params_non_embedding", "params_lookup")
    sizes = ("non-embedding", "lookup", "cache", "state", "fp32 cache bytes")
    columns = ("point", "seeds", *keys[:5], *sizes, "tokens", "FLOPs of a run")
    rows = [
        [
            p.label,
            len(p.runs),
            *map(p.sizes.get, keys),
            p.sizes["cache_values_per_token"],
            p.sizes["state_values"],
            p.sizes["cache_bytes"],
            p.tokens,
            f"{p.tokens * p.sizes['flops_per_token']:.1e}",
        ]
        for p in plan.points
    ]
    print_table(columns, rows)


def _print_cost(plan: Plan, folder: Path | None, here: bool, jobs: int) -> None:
    cost, parts = Cost.of(plan, folder), []
    if trials := len({run for point in plan.points for run in point.trials.values()}):
        parts.append(f"{trials} to choose learning rates")
    parts += [f"{len(Cost.of(part, None).flops)} small ones for {name}" for name, part in plan.parts.items()]
    among = f" Among them are {' and '.join(parts)}." if parts else ""
    more = f" Tuning may add up to {cost.extensions} runs." if cost.extensions else ""
    if plan.looks:
        most = sum(len(set(plan.looks.seeds[-1]) - set(point.runs)) for point in plan.points)
        more += f" Comparisons that stay open may add up to {most}, for {len(plan.looks.seeds[-1])} seeds."
    print(f"\n{len(cost.flops)} runs, {sum(cost.flops.values()):.1e} FLOPs in all.{among}{more}")
    if here and (left := cost.left()).flops:
        how = f"{jobs} runs at a time, each with a log.txt" if jobs > 1 else "one run at a time"
        print(f"Judged by FLOPs, what is left takes roughly {in_words(left.seconds(jobs=jobs))} here, {how}.")
    print(flush=True)


def _print_report(report: Report, folder: Path, *also: str) -> None:
    print()
    # The answer comes last here, where a terminal's reader begins.
    tables = [table for table in report.tables if table.name in (*PRINTED_TABLES, *also, "answer")]
    for table in sorted(tables, key=lambda table: table.name == "answer"):
        print_table(table.columns, table.rows)
        print()
    print(*filter(None, [report.finding, report.note]), "", sep="\n")
    print_files(folder, ("report.html", "results.csv", "summary.json", "tables"))
