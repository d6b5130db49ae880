"""Copies the runs of a plan that earlier sweeps have finished, so that a new idea costs only its own."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from datamodules.io.atomic import staged
from datamodules.progress import say
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.state import state_of
from studies.sweep.execution import claimed
from studies.sweep.known_runs import RUN_NAME
from studies.sweep.plan import Plan
from studies.sweep.tuning import advance


def reuse_runs(plan: Plan, folder: Path, earlier: Sequence[Path]) -> Plan:
    """The plan as far as those runs take it. They are copied, so that either folder can go on alone."""
    copied = 0
    with claimed(plan, folder):
        # A point's runs are known only once its tuning runs are there.
        while found := dict(_available(plan, folder, earlier)):
            for target, source in found.items():
                with staged(target) as partial:
                    shutil.copytree(source, partial, symlinks=True)
            copied += len(found)
            plan = advance(plan, folder)
        plan.save(folder)
    names = ", ".join(map(str, earlier))
    taken = f"Took {copied} run{'s' * (copied > 1)} from {names}."
    say(taken if copied else f"No run in {names} is one that is still to do.")
    return plan


def _available(plan: Plan, folder: Path, earlier: Sequence[Path]) -> Iterator[tuple[Path, Path]]:
    """Each run that is not begun, with one that has its seed and the digest of its record."""
    for part, place in plan.with_parts(folder):
        for name in (name for one in part.points for name in (*one.trials.values(), *one.runs.values())):
            target = place / name
            if not target.exists() and (named := RUN_NAME.fullmatch(target.name)):
                pattern = str(target.relative_to(folder).with_name(f"*-seed{named[2]}-{named[3]}"))
                runs = (run for one in earlier for run in sorted(one.glob(pattern)))
                if source := next((run for run in runs if state_of(RunFolder(run)).is_final), None):
                    yield target, source
