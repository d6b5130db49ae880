"""A sweep's outcome as a report shows it: its rows, its entries in the summary, and its figures' styles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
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
    state_of,
)
from lightning_modules.records.caveats import UNCHECKED, footnote
from lightning_modules.reporting.figures import save_figure
from lightning_modules.reporting.metrics_file import read_metrics
from studies.report.outcome import ACCURACY, BITS, LOSS, Outcome, PointResults, Tests
from studies.style import Styles, line_styles
from studies.sweep.plan import Plan, Point, spelled
from studies.verdicts import UNTESTED

# These keys of a run's summary are left out of results.csv.
NOT_RESULTS = ("format", "kernel_reason", "command")
# The column `status` has fewer values than `state`.
STATUS = {STOPPED_EARLY: "finished", INTERRUPTED: "unfinished"}
OTHER_TEXT = "other validation text"
FIT_KEYS = ("attention", "kernel", "steps", "tokens", "val_loss", "val_ppl", "val_bpb", "tokens_per_second")


@dataclass(frozen=True)
class SweepResults(Outcome):
    """`draft` is where the report's files go."""

    draft: Draft

    @staticmethod
    def drafted(plan: Plan, folder: Path, draft: Draft) -> "SweepResults":
        return SweepResults(folder, plan, Outcome.of(plan, folder).points, draft)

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
        if self.quantity == ACCURACY:
            entry |= {
                "val_accuracy_mean": one.mean(ACCURACY.key),
                "val_accuracy_std": one.deviation(ACCURACY.key),
            }
        for name, (key, tests) in self._deltas.items():
            found = tests.get((one, self.reference(one)))
            is_zero = one is self.reference(one) and one.values(key)
            entry[f"{name}_mean"] = found.mean if found else 0.0 if is_zero else None
            entry[f"{name}_ci95"] = found and found.interval
        tested = self.comparisons[one].summary() if one in self.comparisons else UNTESTED
        return entry | tested | {"against": against(one, self.tests)} | point.sizes

    @cached_property
    def _deltas(self) -> dict[str, tuple[str, Tests]]:
        keys = {"delta": LOSS.key, "delta_bpb": BITS.key}
        keys |= {"delta_accuracy": ACCURACY.key} if self.quantity == ACCURACY else {}
        return {
            name: (key, self.tests if key == self.quantity.key else self.tests_in(key))
            for name, key in keys.items()
        }


def against(one: PointResults, tests: Tests) -> dict[str, dict[str, Any]]:
    """A point's comparisons in the summary, by the rival's label."""
    return {
        rival.point.label: {"n": len(gap.values), "delta_mean": gap.mean, "delta_ci95": gap.interval}
        | gap.summary()
        for (ours, rival), gap in tests.items()
        if ours is one
    }
