"""Carries out a plan, in rounds: a round's results decide the next tuning runs, runs and evaluations."""

import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from attention import ConfigError, require
from attention.kernels import choose_kernel
from datamodules.cluster import Slurm as Slurm
from datamodules.progress import say
from lightning_modules.experiment import Experiment
from lightning_modules.experiment.resume import branch_from
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.hardware.devices import best_device
from studies.sweep.cost import Cost, in_words
from studies.sweep.launching import launch
from studies.sweep.measurements import bench_folder, timed_points
from studies.sweep.plan import PLAN_FILE, RECALL_FOLDER, REPORT_FILES, Plan, Point
from studies.sweep.tuning import advance, scaled, trial_settings
from studies.sweep.worker import Job, Run, Scoring, Timing


def execute(plan: Plan, folder: Path, jobs: int | None = None, slurm: Slurm | None = None) -> None:
    """Run what is not finished. A job that failed is tried again, and a run that diverged is not.

    `jobs` run at once. By default that is one here, and on a cluster as many as it takes.
    """
    require(jobs is None or jobs > 0, f"`jobs` must be at least 1, not {jobs}.")
    RunFolder(folder).require_unused_or("points")
    for point in plan.points if slurm is None else ():
        if point.settings["trainer"]["accelerator"] == "cpu" or best_device() == "cpu":
            choose_kernel(point.settings["model"]["kernel"], torch.device("cpu"))
    with RunFolder(folder).lock():
        for _, place in plan.parts(folder):
            if not any(place.glob("*/*-seed*")):
                RunFolder(place).rename_users_files(_users_files(place))
        plan.save(folder)
        cost, tried = Cost.of(plan, folder), set[Path]()
        say(f"{len(cost.flops)} runs, of which {len(cost.left(tried).flops)} are still to do.")
        started, spent = time.monotonic(), 0.0
        while due := _next_round(plan, folder, tried):
            # Timing has the machine to itself.
            for job in launch(due, folder, 1 if isinstance(due[0], Timing) else jobs, slurm):
                tried.add(job.folder)
                spent += cost.seconds(job.folder)
                left = cost.left(tried)
                # When the first run ends, those beside it are about as far along.
                progress = spent * max(min(jobs or 1, len(due)) / len(tried), 1)
                pace = (time.monotonic() - started) / progress if progress else 1
                outlook = f" Runs left: {len(left.flops)}, in about {in_words(pace * left.seconds())}."
                name, state = job.folder.relative_to(folder), job.state.name.replace("_", " ")
                say(f"[{len(tried)}] {name} {state}.{outlook if left.flops else ''}")
            plan = replace(
                advance(plan, folder), recall=plan.recall and advance(plan.recall, folder / RECALL_FOLDER)
            )
            plan.save(folder)
            cost = Cost.of(plan, folder)


def _users_files(folder: Path) -> list[str]:
    """What the sweep and its report would overwrite, in a folder that holds no plan."""
    try:
        Plan.load(folder)
    except ConfigError:
        return [PLAN_FILE, *REPORT_FILES]
    return []


def _next_round(plan: Plan, folder: Path, tried: set[Path]) -> list[Job]:
    """The jobs that can start. The comparison comes first, then recall, and timing last."""
    group = folder.resolve().name
    stages = [
        _jobs(part, place, group if part is plan else f"{group}-{RECALL_FOLDER}")
        for part, place in plan.parts(folder)
    ]
    for stage in (*stages, _timing(plan, folder)):
        # Points that are the same experiment share their jobs.
        due = {job.folder: job for job in stage if job.folder not in tried and not job.state.is_final}
        if due:
            return list(due.values())
    return []


def _jobs(plan: Plan, folder: Path, group: str) -> Iterator[Job]:
    """Runs go by seed, so that a half-finished sweep already compares all arms."""
    for point in plan.points if plan.tuning else ():
        for factor, name in point.trials.items():
            own = {"seed_everything": plan.tuning and plan.tuning.seed, "run_dir": str(folder / name)}
            settings = trial_settings(point, factor) | own | {"wandb_group": f"{group}-tuning"}
            yield Run(settings, point.trial_inputs, point.checked)
    ready = filter(plan.is_ready, plan.points)
    seeds = [(order, point, seed) for point in ready for order, seed in enumerate(point.runs)]
    for _, point, seed in sorted(seeds, key=lambda entry: entry[0]):
        own = {"seed_everything": seed, "run_dir": str(folder / point.runs[seed]), "wandb_group": group}
        run = Run(scaled(point.settings, point.lr_factor) | own, point.inputs, point.checked)
        _continue_shorter(run, [folder / name for name in point.shorter.get(seed, ())])
        yield run
        if plan.evaluation and run.state.has_result:
            yield Scoring(_on_one_device(point, run.folder / plan.evaluation_folder), asdict(plan.evaluation))


def _continue_shorter(run: Run, shorter: list[Path]) -> None:
    if shorter and not RunFolder(run.folder).holds_training():
        experiment = Experiment(overrides=run.settings)
        any(branch_from(RunFolder(one), experiment, RunFolder(run.folder)) for one in shorter)


def _timing(plan: Plan, folder: Path) -> Iterator[Job]:
    if plan.bench is not None:
        yield Timing(
            _on_one_device(plan.points[0], folder / bench_folder(plan)), timed_points(plan), plan.bench
        )


def _on_one_device(point: Point, folder: Path) -> dict[str, Any]:
    trainer = {"accelerator": point.settings["trainer"]["accelerator"], "devices": 1, "num_nodes": 1}
    return {key: point.settings[key] for key in ("plugin", "skip_check")} | {
        "run_dir": str(folder),
        "trainer": trainer,
    }
