"""Reads a sweep's runs, and compares its points seed by seed."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.state import (
    RunState,
    state_of,
)
from lightning_modules.migrations.folders import with_texts_told
from lightning_modules.recall import accuracy_at
from lightning_modules.records.caveats import OVERLAP, Caveats, unchecked
from lightning_modules.records.record import HELD_OUT, Record
from lightning_modules.settings.plain import as_list
from studies.sweep.plan import Plan, Point
from studies.sweep.tuning import criterion
from studies.verdicts import Comparison, Difference, Family

PLATEAU_MARGIN = 0.03


@dataclass(frozen=True)
class Quantity:
    """What a report compares the points by."""

    key: str
    name: str
    unit: str

    @property
    def label(self) -> str:
        return f"{self.name} ({self.unit})" if self.key == "val_loss" else self.name


LOSS = Quantity("val_loss", "validation loss", "nats")
BITS = Quantity("val_bpb", "bits per byte", "bits")
ACCURACY = Quantity("val_accuracy", "recall accuracy", "in accuracy")


@dataclass(frozen=True, eq=False)
class PointResults:
    """The results of one sweep point's runs, by seed.

    Attributes:
        states: How each seed's run ended.
        summaries: The summary of each finished seed.
        records: And its record.
    """

    point: Point
    states: dict[int, RunState]
    summaries: dict[int, dict[str, Any]]
    records: dict[int, Record]

    def values(self, key: str) -> list[float]:
        return [summary[key] for summary in self.summaries.values() if summary.get(key) is not None]

    def mean(self, key: str) -> float | None:
        return fmean(values) if (values := self.values(key)) else None

    def deviation(self, key: str) -> float | None:
        """The standard deviation over the seeds."""
        return stdev(values) if len(values := self.values(key)) > 1 else None

    @property
    def loss_range(self) -> float:
        """How far the highest seed's validation loss lies above the lowest, as a share of that."""
        return max(self.values("val_loss")) / min(self.values("val_loss")) - 1

    @property
    def caveats(self) -> Caveats:
        found = {
            kind: said for run in self.summaries.values() for kind, said in run.get("caveats", {}).items()
        }
        return unchecked(self.point.check_skipped) | found

    @property
    def texts(self) -> set[str | None]:
        """The digests of what its runs were validated on."""
        return {record.inputs.get(HELD_OUT) for record in self.records.values()}

    @property
    def on_plateau(self) -> int:
        """The recall runs that still only guess among a sequence's values."""
        runs = [run for run in self.summaries.values() if "plateau" in run.get("data", {})]
        return sum(run["val_accuracy"] < run["data"]["plateau"] + PLATEAU_MARGIN for run in runs)

    @property
    def recalls(self) -> dict[int, dict[int, float]]:
        """A recall run's accuracy, by the number of pairs and then the seed."""
        found: dict[int, dict[int, float]] = {}
        for seed, run in self.summaries.items():
            for pairs in as_list(run["data"]["pairs"]):
                found.setdefault(pairs, {})[seed] = run.get(accuracy_at(pairs), run[ACCURACY.key])
        return found

    @property
    def ended(self) -> list[int]:
        """The seeds whose runs have finished or diverged."""
        return [seed for seed, state in self.states.items() if state.is_final]

    @property
    def cache_bytes(self) -> int:
        """Of one sequence that fills the context, at the precision of its runs."""
        narrow = any("16" in run.get("precision", "") for run in self.summaries.values())
        return self.point.sizes["cache_bytes_16bit" if narrow else "cache_bytes"]

    def count(self, status: str) -> int:
        return sum(state.name == status for state in self.states.values())


Tests = dict[tuple[PointResults, PointResults], Difference]
"""A point minus its baseline or another rival."""


@dataclass(frozen=True)
class Outcome:
    """What a sweep's runs have come to so far."""

    folder: Path
    plan: Plan
    points: list[PointResults]

    @staticmethod
    def of(plan: Plan, folder: Path) -> "Outcome":
        runs = {name: RunFolder(folder / name) for point in plan.points for name in point.runs.values()}
        states = {name: state_of(run) for name, run in runs.items()}
        finished = [name for name in runs if states[name].has_result]
        records = dict(
            zip(
                finished,
                with_texts_told([runs[one].read_record() or Record() for one in finished]),
                strict=True,
            )
        )
        points = []
        for point in plan.points:
            own = {seed: name for seed, name in point.runs.items() if name in records}
            points.append(
                PointResults(
                    point,
                    {seed: states[name] for seed, name in point.runs.items()},
                    {seed: runs[name].read_summary() for seed, name in own.items()},
                    {seed: records[name] for seed, name in own.items()},
                )
            )
        return Outcome(folder, plan, points)

    @property
    def finished(self) -> list[PointResults]:
        """The points with a validation loss."""
        return [one for one in self.points if one.values("val_loss")]

    @cached_property
    def same_tokens(self) -> bool:
        """Whether all losses are over the same tokens."""
        runs = [(one, run) for one in self.finished for run in one.summaries.values()]
        return len({(*one.texts, measured_tokens(run)) for one, run in runs}) <= 1

    @property
    def runs(self) -> list[dict[str, Any]]:
        """The summary of each finished run."""
        return [run for one in self.points for run in one.summaries.values()]

    @cached_property
    def quantity(self) -> Quantity:
        if self.runs and all(criterion(run) == ACCURACY.key for run in self.runs):
            return ACCURACY
        return LOSS if self.same_tokens else BITS

    @cached_property
    def highlighted(self) -> list[PointResults]:
        if self.plan.highlight:
            return [one for one in self.points if one.point.arm in self.plan.highlight]
        plugins = [one for one in self.points if one.values("plugin_digest")]
        return plugins if len(plugins) < len(self.points) else []

    def same_text(self, one: PointResults) -> bool:
        """Whether a point was validated on its baseline's text."""
        return len(one.texts | self.reference(one).texts) <= 1

    @property
    def baseline(self) -> str:
        """What the points are compared with, in words."""
        labels = {self.reference(one).point.label for one in self.points}
        return labels.pop() if len(labels) == 1 else f"{self.plan.baseline} at the same settings"

    @property
    def context(self) -> str:
        """That at which `cache_bytes` is counted, in words."""
        contexts = sorted({one.point.sizes["context"] for one in self.points})
        return (
            f"its own context ({contexts[0]:,} to {contexts[-1]:,})"
            if contexts[1:]
            else f"{contexts[0]:,} tokens"
        )

    def reference(self, one: PointResults) -> PointResults:
        return self.points[one.point.reference]

    @cached_property
    def pairs(self) -> dict[tuple[PointResults, PointResults], bool]:
        """Each point with its baseline, and a highlighted one also with the others that have that baseline.

        The value says whether the comparison leads: it is of a highlighted point, or none is highlighted.
        """
        ours = [one for one in self.highlighted if one is not self.reference(one)]
        found = {
            (one, rival): True
            for one in ours
            for rival in (self.reference(one), *(other for other in self.points if other not in ours))
            if self.reference(rival) is self.reference(one) or rival is self.reference(one)
        }
        rest = [one for one in self.points if one is not self.reference(one) and one not in ours]
        return found | {(one, self.reference(one)): not ours for one in rest}

    @cached_property
    def tests(self) -> Tests:
        return self.tests_in(self.quantity.key)

    @cached_property
    def comparisons(self) -> dict[PointResults, Difference]:
        """Those of `tests` that are against the baseline."""
        pairs = [(one, self.reference(one)) for one in self.points]
        return {pair[0]: self.tests[pair] for pair in pairs if pair in self.tests}

    def tests_in(self, key: str) -> Tests:
        """Without the pairs that were not measured on the same tokens, or for bits the same bytes."""
        scale, comparisons = _bytes if key == BITS.key else measured_tokens, {}
        for (one, rival), leads in self.pairs.items():
            seeds = one.summaries.keys() & rival.summaries.keys()
            runs = [(one.summaries[seed], rival.summaries[seed]) for seed in seeds]
            if runs and len(one.texts | rival.texts) <= 1 and all(scale(a) == scale(b) for a, b in runs):
                examples = int(runs[0][0]["val_tokens"]) if key == ACCURACY.key else None
                comparisons[one, rival] = Comparison(leads, OVERLAP in one.caveats | rival.caveats, examples)
        values = {
            one: {seed: one.summaries.get(seed, {}).get(key) for seed in one.ended} for one in self.points
        }
        return Family(values, comparisons).decide(self.plan.looks)


def measured_tokens(summary: dict[str, Any]) -> tuple[Any, Any]:
    return summary.get("val_tokens"), _bytes(summary)


def _bytes(summary: dict[str, Any]) -> int | None:
    if not summary.get("val_bpb"):
        return None
    return round(float(summary["val_loss"] * summary["val_tokens"] / math.log(2) / summary["val_bpb"]))
