"""Reads a sweep's runs, and compares each point with the baseline, seed by seed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import pandas
from matplotlib.figure import Figure

from attention import ConfigError
from lightning_modules.experiment.publishing import Draft
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.state import (
    DIVERGED,
    FAILED,
    INTERRUPTED,
    STOPPED_EARLY,
    RunState,
    state_of,
)
from lightning_modules.migrations.folders import with_texts_told
from lightning_modules.records.caveats import OVERLAP, UNCHECKED, Caveats, footnote, unchecked
from lightning_modules.records.record import HELD_OUT, Record
from lightning_modules.reporting.figures import save_figure
from lightning_modules.reporting.metrics_file import read_metrics
from studies.report.difference import UNTESTED, Difference, corrected
from studies.style import Styles, line_styles
from studies.sweep.plan import Plan, Point, spelled
from studies.sweep.tuning import criterion

# These keys of a run's summary are left out of results.csv.
NOT_RESULTS = ("format", "kernel_reason", "command")
# The column `status` has fewer values than `state`.
STATUS = {STOPPED_EARLY: "finished", INTERRUPTED: "unfinished"}
OTHER_TEXT = "other validation text"
PLATEAU_MARGIN = 0.03
FIT_KEYS = ("attention", "kernel", "steps", "tokens", "val_loss", "val_ppl", "val_bpb", "tokens_per_second")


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

    def count(self, status: str) -> int:
        return sum(state.name == status for state in self.states.values())


@dataclass(frozen=True)
class SweepResults:
    """`draft` is where the report's files go."""

    folder: Path
    plan: Plan
    points: list[PointResults]
    draft: Draft

    @classmethod
    def of(cls, plan: Plan, folder: Path, draft: Draft) -> "SweepResults":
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
        return cls(folder, plan, points, draft)

    @property
    def footnote(self) -> str:
        """What a figure must say of its points."""
        other = [(one.point.label, {OTHER_TEXT: ""}) for one in self.points if not self.same_text(one)]
        return footnote([*((one.point.label, one.caveats) for one in self.points), *other])

    def save(self, figure: Figure, numbers: pandas.DataFrame, name: str) -> Path:
        return save_figure(figure, numbers, self.draft.path / name, self.footnote)

    def drawn(self, name: str, draw: Callable[..., Path | None], *arguments: object) -> list[Path]:
        """The figure, unless there is nothing to draw or that fails."""
        with self.draft.drawing(f"The figure {name}"):
            return [figure] if (figure := draw(*arguments)) else []
        return []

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
    def comparisons(self) -> dict[PointResults, Difference]:
        """In `quantity`, with verdicts that are corrected for their number."""
        return corrected({one: self.difference(one, self.quantity.key) for one in self.points})

    @cached_property
    def highlighted(self) -> list[PointResults]:
        if self.plan.highlight:
            return [one for one in self.points if one.point.arm in self.plan.highlight]
        plugins = [one for one in self.points if one.values("plugin_digest")]
        return plugins if len(plugins) < len(self.points) else []

    def styles(
        self, points: Sequence[PointResults] | None = None, line: Callable[[Point], str] = lambda p: p.label
    ) -> Styles:
        """For the lines of these points, by default one for each of all."""
        attentions = {line(one.point): one.point.attention for one in points or self.points}
        among = [one.point.attention for one in self.points]
        return line_styles(attentions, [line(one.point) for one in self.highlighted], among)

    @cached_property
    def logs(self) -> dict[str, pandas.DataFrame | str]:
        """Each finished run's `metrics.csv`, or what is wrong with it."""
        found: dict[str, pandas.DataFrame | str] = {}
        for one in self.points:
            for seed, summary in one.summaries.items():
                path = RunFolder(self.folder / (run := one.point.runs[seed])).metrics
                try:
                    found[run] = pandas.DataFrame(
                        read_metrics(path, summary.get("steps", 0)) if path.exists() else []
                    )
                except ConfigError as error:
                    found[run] = str(error)
        return found

    def runs_of_other_plans(self) -> list[str]:
        """Finished runs in the folder that no point of the plan has."""
        planned = {self.folder / run for point in self.plan.points for run in point.runs.values()}
        others = sorted(set(self.folder.glob("runs/*")) - planned)
        return [run.name for run in others if state_of(RunFolder(run)).has_result]

    def same_text(self, one: PointResults) -> bool:
        """Whether a point was validated on its baseline's text."""
        return len(one.texts | self.reference(one).texts) <= 1

    @property
    def baseline(self) -> str:
        """What the points are compared with, in words."""
        labels = {self.reference(one).point.label for one in self.points}
        return labels.pop() if len(labels) == 1 else f"{self.plan.baseline} at the same settings"

    def reference(self, one: PointResults) -> PointResults:
        return self.points[one.point.reference]

    def difference(self, one: PointResults, key: str) -> Difference | None:
        """None for the baseline itself, and where the two were not measured on the same tokens or bytes."""
        theirs, scale = self.reference(one).summaries, _bytes if key == BITS.key else measured_tokens
        pairs = [(ours, theirs[seed]) for seed, ours in one.summaries.items() if seed in theirs]
        pairs = [(a, b) for a, b in pairs if a.get(key) is not None and b.get(key) is not None]
        alike = self.same_text(one) and all(scale(a) == scale(b) for a, b in pairs)
        if one is self.reference(one) or not pairs or not alike:
            return None
        tainted = OVERLAP in one.caveats | self.reference(one).caveats
        is_share = key == ACCURACY.key
        return Difference.of([a[key] - b[key] for a, b in pairs], is_share, tainted, is_share)

    def most_replicated(self) -> PointResults | None:
        """The point with the most seeds, if it has several."""
        most = max(self.finished, key=lambda one: len(one.summaries), default=None)
        return most if most and len(most.summaries) > 1 else None

    def table(self) -> pandas.DataFrame:
        """A row for each run."""
        axes = [key for one in self.points for key in one.point.axes]
        blank = dict.fromkeys([*axes, "status", "state", *FIT_KEYS])  # This fixes the order of the columns.
        rows = []
        for one in self.points:
            point = one.point
            for seed, state in one.states.items():
                row = {"arm": point.arm, "seed": seed} | blank | point.sizes
                row |= {axis: spelled(value) for axis, value in point.axes.items()}
                row |= {
                    "status": STATUS.get(state.name, state.name),
                    "state": state.name,
                    "attention": point.attention,
                }
                row |= {"lr_factor": point.lr_factor} if self.plan.tuning else {}
                found = one.summaries.get(seed, {}).items()
                row |= {k: v for k, v in found if k not in NOT_RESULTS and not isinstance(v, dict | list)}
                row["check_skipped"] = point.check_skipped or row.get("check_skipped", False)
                rows.append(row | {"folder": point.runs[seed], "message": state.reason})
        return pandas.DataFrame(rows, dtype=object)

    def summary(self, one: PointResults) -> dict[str, Any]:
        """An entry of `points` in `summary.json`."""
        point = one.point
        entry = {"arm": point.arm, **point.axes, "label": point.label, "attention": point.attention}
        entry |= {"n": len(one.summaries), "planned": len(one.states)}
        entry |= {status: one.count(status) for status in (FAILED, DIVERGED, INTERRUPTED, STOPPED_EARLY)}
        entry |= {
            f"{key}_mean": one.mean(key) for key in ("val_loss", "val_ppl", "val_bpb", "tokens_per_second")
        }
        entry |= {"check_skipped": UNCHECKED in one.caveats, "caveats": one.caveats}
        entry["reference"] = self.reference(one).point.label
        entry |= {"val_loss_std": one.deviation(LOSS.key), "val_bpb_std": one.deviation(BITS.key)}
        entry |= {"lr_factor": point.lr_factor, "lr_at_edge": point.lr_at_edge}
        differences = {"delta": LOSS.key, "delta_bpb": BITS.key}
        if self.quantity == ACCURACY:
            entry |= {
                "val_accuracy_mean": one.mean(ACCURACY.key),
                "val_accuracy_std": one.deviation(ACCURACY.key),
            }
            differences["delta_accuracy"] = ACCURACY.key
        for name, key in differences.items():
            found = self.difference(one, key)
            is_zero = one is self.reference(one) and one.values(key)
            entry[f"{name}_mean"] = found.mean if found else 0.0 if is_zero else None
            entry[f"{name}_ci95"] = found and found.interval
        tested = self.comparisons[one].summary() if one in self.comparisons else UNTESTED
        return entry | tested | point.sizes


def measured_tokens(summary: dict[str, Any]) -> tuple[Any, Any]:
    return summary.get("val_tokens"), _bytes(summary)


def _bytes(summary: dict[str, Any]) -> int | None:
    if not summary.get("val_bpb"):
        return None
    return round(float(summary["val_loss"] * summary["val_tokens"] / math.log(2) / summary["val_bpb"]))
