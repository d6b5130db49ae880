"""Carries out a plan, in rounds: a round's results decide the next tuning runs, runs and evaluations."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from attention import ConfigError, require
from attention.kernels import choose_kernel
from datamodules.cluster import Slurm
from datamodules.progress import say
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.hardware.devices import best_device
from studies.measurements.base import measurements_of
from studies.sweep.cost import Cost, in_words
from studies.sweep.plan import PLAN_FILE, Plan
from studies.sweep.running.launching import launch
from studies.sweep.running.reuse import with_reused
from studies.sweep.running.rounds import advance
from studies.sweep.running.training import training_jobs
from studies.sweep.worker import Job


def execute(
    plan: Plan,
    folder: Path,
    jobs: int | None = None,
    slurm: Slurm | None = None,
    earlier: Sequence[Path] = (),
) -> None:
    """Run what is not finished. A job that failed is tried again, and a run that diverged is not.

    `jobs` run at once. By default that is one here, and on a cluster as many as it takes.
    The runs that a round adds are copied from the `earlier` sweeps that have them.
    """
    require(jobs is None or jobs > 0, f"`jobs` must be at least 1, not {jobs}.")
    for point in plan.points if slurm is None else ():
        if point.settings["trainer"]["accelerator"] == "cpu" or best_device() == "cpu":
            choose_kernel(point.settings["model"]["kernel"], torch.device("cpu"))
    with claimed(plan, folder):
        cost, tried = Cost.of(plan, folder), set[Path]()
        say(f"{len(cost.flops)} runs, of which {len(cost.left(tried).flops)} are still to do.")
        started, spent = time.monotonic(), 0.0
        while next_round := _next_round(plan, folder, tried):
            due, alone = next_round
            for job in launch(due, folder, 1 if alone else jobs, slurm):
                tried.add(job.folder)
                spent += cost.seconds(job.folder)
                left = cost.left(tried)
                # When the first run ends, those beside it are about as far along.
                progress = spent * max(min(jobs or 1, len(due)) / len(tried), 1)
                pace = (time.monotonic() - started) / progress if progress else 1
                outlook = f" Runs left: {len(left.flops)}, in about {in_words(pace * left.seconds())}."
                name, state = job.folder.relative_to(folder), job.state.name.replace("_", " ")
                say(f"[{len(tried)}] {name} {state}.{outlook if left.flops else ''}")
            plan, _ = with_reused(advance(plan, folder), folder, earlier)
            plan.save(folder)
            cost = Cost.of(plan, folder)


def reuse_runs(plan: Plan, folder: Path, earlier: Sequence[Path]) -> Plan:
    """Before `execute`, so that the cost of what is left can be told."""
    with claimed(plan, folder):
        plan, copied = with_reused(plan, folder, earlier)
        plan.save(folder)
    names = ", ".join(map(str, earlier))
    taken = f"Took {copied} run{'s' * (copied > 1)} from {names}."
    none = f"No run in {names} is one that is still to do. It needs the same settings, --model.init too."
    say(taken if copied else none)
    return plan


@contextmanager
def claimed(plan: Plan, folder: Path) -> Iterator[None]:
    """Lock the folder, and make it this plan's."""
    RunFolder(folder).require_unused_or("points")
    with RunFolder(folder).lock():
        for _, place in plan.with_parts(folder):
            _keep_users_plan(place)
        plan.save(folder)
        yield


def _keep_users_plan(folder: Path) -> None:
    """A plan.json in a folder without runs may be the user's own."""
    try:
        any(folder.glob("*/*-seed*")) or Plan.load(folder)
    except ConfigError:
        RunFolder(folder).rename_users_files([PLAN_FILE])


def _next_round(plan: Plan, folder: Path, tried: set[Path]) -> tuple[list[Job], bool] | None:
    """The jobs that can start, and whether they must run alone. Training comes first."""
    stages = [(training_jobs(plan, folder, folder.resolve().name), False)]
    stages += [(one.jobs(plan, folder), one.alone) for one in measurements_of(plan)]
    for alone in (False, True):
        jobs = [job for some, kind in stages if kind == alone for job in some]
        # Points that are the same experiment share their jobs.
        if due := {job.folder: job for job in jobs if job.folder not in tried and not job.state.is_final}:
            return list(due.values()), alone
    return None
