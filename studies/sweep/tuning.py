"""Finds each point's best factor on its rates, on a seed and a text that the comparison does not use."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from attention import require
from lightning_modules import OptimizerSettings
from lightning_modules.experiment import Experiment
from lightning_modules.experiment.recording import record_of
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.state import state_of
from studies.sweep.known_runs import KnownRuns
from studies.sweep.plan import RUNS_FOLDER, TUNING_FOLDER, Plan, Point
from studies.sweep.sections import Tuning


@dataclass(frozen=True)
class Search:
    """The factors to try, and the best of them once all have been tried and not all have diverged."""

    factors: list[float]
    best: float | None = None
    at_edge: bool | None = None


def search(tuning: Tuning, cost: Callable[[float], float | None]) -> Search:
    """Go on past an edge of the grid, in steps like its last, while the best factor lies there.

    `cost` is infinite for a run that diverged, and None for one that has not ended.
    """
    factors = list(tuning.factors)
    while True:
        costs = {factor: found for factor in factors if (found := cost(factor)) is not None}
        if len(costs) < len(factors):
            return Search(factors)
        diverged = min(costs.values()) == math.inf
        best = factors[0] if diverged else min(factors, key=lambda one: (costs[one], abs(math.log(one))))
        inner = {factors[0]: factors[1], factors[-1]: factors[-2]}.get(best)
        # A tie, as between two perfect accuracies, promises nothing further out.
        at_edge = inner is not None and (diverged or costs[best] < costs[inner])
        if inner is None or not at_edge or len(factors) == len(tuning.factors) + tuning.extend:
            return Search(factors) if diverged else Search(factors, best, at_edge)
        factors = sorted([*factors, float(f"{best * best / inner:.6g}")])


def interpolated(losses: Mapping[float, float], best: float) -> float:
    """The lowest point of the parabola, over the logarithm, through the best factor and its neighbours.

    On a grid of twos, one arm's best rate may lie on a point and another's between two. That is worth about
    0.02 nats, which no interval over seeds would hold.
    """
    factors = sorted(losses)
    near = factors[max(factors.index(best) - 1, 0) : factors.index(best) + 2]
    if len(near) < 3 or not all(losses[best] < losses[one] < math.inf for one in near[::2]):
        return best
    curvature, slope, _ = np.polyfit(np.log(near), [losses[one] for one in near], 2)
    return float(f"{math.exp(-slope / (2 * curvature)):.2g}")


def criterion(summary: Mapping[str, Any]) -> str:
    """The key by which a run is judged."""
    return "val_accuracy" if summary.get("data", {}).get("task") == "mqar" else "val_loss"


def tuned(plan: Plan, folder: Path | None) -> Plan:
    """Plan the next tuning runs, and the runs of each point whose tuning has ended."""
    if plan.tuning is None or all(map(plan.is_ready, plan.points)):
        return plan
    trials = KnownRuns(
        folder, TUNING_FOLDER, plan.points, (run for p in plan.points for run in p.trials.values())
    )
    ready = filter(plan.is_ready, plan.points)
    runs = KnownRuns(folder, RUNS_FOLDER, plan.points, (run for p in ready for run in p.runs.values()))
    points = [p if plan.is_ready(p) else _advanced(p, plan.tuning, folder, trials, runs) for p in plan.points]
    return replace(plan, points=points)


def _advanced(point: Point, tuning: Tuning, folder: Path | None, trials: KnownRuns, runs: KnownRuns) -> Point:
    if folder and not point.trial_record.inputs:
        experiment = Experiment(overrides=trial_settings(point, 1))
        experiment.datamodule.setup("fit")
        point = replace(point, trial_record=replace(record_of(experiment), code=point.record.code))
    planned = dict(point.trials)

    def cost(factor: float) -> float | None:
        if factor not in planned:
            experiment = Experiment(overrides=trial_settings(point, factor))
            identity = trials.find(experiment, point.trial_record, f"{point.folder_name}-x{factor:g}")
            planned[factor] = trials.run(identity, tuning.seed)
        return _cost(RunFolder(folder / planned[factor])) if folder else None

    found = search(tuning, cost)
    point = replace(point, trials=dict(sorted(planned.items())), lr_at_edge=found.at_edge)
    if (factor := found.best) is None:
        return point
    # An accuracy is no parabola. Its cost is negative.
    losses = {one: cost(one) or 0 for one in found.factors}
    if tuning.interpolate and losses[factor] > 0:
        factor = interpolated(losses, factor)
    point = replace(point, lr_factor=factor)
    placed = runs.place(point, Experiment(overrides=scaled(point.settings, factor)), point.runs)
    # An earlier, untuned sweep in this folder may have used the tuning seed.
    return replace(placed, runs={seed: run for seed, run in placed.runs.items() if seed != tuning.seed})


def _cost(run: RunFolder) -> float | None:
    state = state_of(run)
    if not state.has_result:
        return math.inf if state.is_final else None
    key = criterion(summary := run.read_summary())
    require(summary.get(key) is not None, f"{run.path} has no {key} to choose a learning rate by.")
    return float(summary[key] if key == "val_loss" else -summary[key])


def scaled(settings: dict[str, Any], factor: float | None) -> dict[str, Any]:
    """With every peak rate multiplied."""
    if factor in (None, 1):
        return settings
    settings = deepcopy(settings)
    if settings["optimizer"]:
        settings["optimizer"]["init_args"]["lr"] *= factor
    else:
        own = settings["model"]["optimizer"]
        own["lr"] = OptimizerSettings(**own).adamw_lr * factor
        own["muon_lr"] *= factor if own["name"] == "muon" else 1
    return settings


def trial_settings(point: Point, factor: float) -> dict[str, Any]:
    """A whole run, without the work that only its report would show."""
    settings: dict[str, Any] = dict(deepcopy(scaled(point.settings, factor)), qa=[], sample_tokens=0)
    settings["data"]["tuning_split"] = True
    if not settings["trainer"]["callbacks"]:  # EarlyStopping needs its validations.
        settings["trainer"]["val_check_interval"] = None
    return settings


def require_tunable(experiment: Experiment) -> None:
    settings = experiment.settings
    require(
        settings["data"].get("tuning_split") is False,
        "tune chooses a rate on data that the comparison does not use, so its DataModule needs the argument "
        "tuning_split, left at false. Corpus and the synthetic tasks have it.",
    )
    require(settings["trainer"]["limit_val_batches"] != 0, "tune needs validation, which is switched off.")
    optimizer, scheduler = (
        (settings[key] or {}).get("init_args", {}) for key in ("optimizer", "lr_scheduler")
    )
    require(
        isinstance(optimizer.get("lr"), float) if settings["optimizer"] else "optimizer" in settings["model"],
        "tune needs a learning rate to multiply. Set that of the optimizer.",
    )
    require("max_lr" not in scheduler, "tune multiplies the optimizer's rate, which this scheduler replaces.")
