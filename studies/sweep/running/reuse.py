"""Copies the runs of a plan that earlier sweeps have finished, so that a new idea costs only its own."""

import shutil
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from datamodules.io.atomic import staged
from lightning_modules.experiment import Experiment
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.migrations.folders import adopt
from lightning_modules.records.record import Record
from studies.sweep.known_runs import KnownRuns
from studies.sweep.plan import RUNS_FOLDER, TUNING_FOLDER, Plan
from studies.sweep.running.rounds import advance
from studies.sweep.tuning import scaled, trial_settings


def with_reused(plan: Plan, folder: Path, earlier: Sequence[Path]) -> tuple[Plan, int]:
    """The plan as far as those runs take it, and their number. Copies let either folder go on alone."""
    copied = 0
    # A point's runs are known only once its tuning runs are there.
    while found := dict(_available(plan, folder, earlier)):
        for target, (source, record) in found.items():
            with staged(target) as partial:
                shutil.copytree(source, partial, symlinks=True)
                if record and record != RunFolder(partial).read_record():
                    adopt(partial, record)
        copied += len(found)
        plan = advance(plan, folder)
    return plan, copied


def _available(
    plan: Plan, folder: Path, earlier: Sequence[Path]
) -> Iterator[tuple[Path, tuple[Path, Record | None]]]:
    """Each run that is not begun, with an earlier one that has its record."""
    for (part, place), other in product(plan.with_parts(folder), earlier):
        known = {
            name: KnownRuns(other / place.relative_to(folder), name, part.points, own=False)
            for name in (TUNING_FOLDER, RUNS_FOLDER)
        }
        for name, settings, record, seed in _planned(part):
            runs, target = known[Path(name).parts[0]], place / name
            if not target.exists() and (found := runs.ended(Experiment(overrides=settings), record, seed)):
                yield target, found


def _planned(plan: Plan) -> Iterator[tuple[str, dict[str, Any], Record, int]]:
    for point in plan.points:
        if plan.tuning:
            for factor, name in point.trials.items():
                yield name, trial_settings(point, factor), point.trial_record, plan.tuning.seed
        for seed, name in point.runs.items() if plan.is_ready(point) else ():
            yield name, scaled(point.settings, point.lr_factor), point.record, seed
