"""Writes a report's `results.csv`, `summary.json`, figures, tables and `report.html`."""

from collections.abc import Sequence
from pathlib import Path

import torch

from attention import require
from lightning_modules.experiment.publishing import publishing
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.reporting.figures import write_csv
from studies.measurements.base import measurements_of
from studies.page import Report, Table, write_page
from studies.report.evidence import Evidence
from studies.report.gathering import gather
from studies.report.results import SweepResults
from studies.report.sections import sections
from studies.sweep.plan import PLAN_FILE, Plan
from studies.tables import write_table


def write_report(folder: Path) -> Report:
    """Of the sweep in this folder, finished or not."""
    plan = Plan.load(folder)
    with publishing(folder, keep_earlier=False) as draft:
        return _write(SweepResults.drafted(plan, folder, draft), f"attnlab sweep: {folder.resolve().name}")


def compare_runs(references: Sequence[Path], folder: Path, baseline: Path | None = None) -> Report:
    """Write a report into `folder` on runs that were made separately.

    Args:
        references: Runs, sweeps, or folders of runs. Runs that differ only in their seed are one point.
        baseline: A run of the point that the others are compared with. By default the first.
    """
    RunFolder(folder).require_unused_or("points")
    require(
        not (folder / PLAN_FILE).exists(),
        f"{folder} holds a sweep, with a report of its own. Choose another `run_dir`.",
    )
    plan, left_out = gather(references, baseline)
    with RunFolder(folder).lock(), publishing(folder) as draft:
        return _write(
            SweepResults.drafted(plan, folder, draft), f"attnlab report: {folder.resolve().name}", left_out
        )


def _write(results: SweepResults, title: str, left_out: Sequence[Sequence[str]] = ()) -> Report:
    out, measured = results.draft.path, [one.findings(results) for one in measurements_of(results.plan)]
    evidence = Evidence.of(
        results, [one.scores for one in measured], [m for one in measured for m in one.measures]
    )
    write_csv(evidence.table(), out / "results.csv")
    summary = evidence.summary() | {key: value for one in measured for key, value in one.summary.items()}
    results.draft.run.write_summary(summary, torch.device("cpu"))

    others = len(summary["runs_left_out"])
    note = f"Runs of other arms or earlier settings are left out: {others} in runs/." if others else ""
    rows = [*evidence.problems(), *(row for one in measured for row in one.problems), *left_out]
    problems = Table(("point", "seed", "status", "cause"), rows, "problems")
    page = sections(evidence, problems, note, [section for one in measured for section in one.sections])
    tables = [table for section in page for table in section.tables]
    for table in tables:
        write_table(table, out)
    write_page(out / "report.html", title, evidence.finding, page)
    return Report(evidence.finding, tables, evidence.failed or any(one.failed for one in measured), note)
