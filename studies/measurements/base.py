"""What a measurement defines: its settings, its jobs, and its part of the report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

from lightning_modules.experiment import Experiment
from studies.measurements import KEYS
from studies.page import Section
from studies.report.prose.answer import Measure
from studies.report.results import SweepResults
from studies.report.scores import RunScores
from studies.sweep.file import SweepFile
from studies.sweep.plan import Plan
from studies.sweep.worker import Job

Settings = dict[str, Any]


@dataclass(frozen=True)
class Findings:
    """A measurement's part of a report.

    Attributes:
        summary: Its entries in `summary.json`.
        problems: A row of a point, a seed, a state and a cause for each job without a result.
        failed: Whether any of those failed.
        scores: Numbers of single runs, which the report pairs by seed.
        measures: Its columns of the answer that the report opens with.
    """

    sections: Sequence[Section] = ()
    summary: Mapping[str, Any] = field(default_factory=dict)
    problems: Sequence[Sequence[str]] = ()
    failed: bool = False
    scores: RunScores = field(default_factory=dict)
    measures: Sequence[Measure] = ()


@dataclass(frozen=True)
class Measurement:
    """A module's `MEASUREMENT` is its subclass of this.

    Attributes:
        settings: Plain data, which the plan stores.
        alone: Its jobs wait until all others have ended, and then run one at a time.
    """

    key: str
    settings: Settings
    alone: ClassVar[bool] = False

    @classmethod
    def read(cls, given: Any, origin: str) -> Settings:
        """Its settings, from its value in the sweep file."""
        raise NotImplementedError

    def planned(
        self, plan: Plan, sweep: SweepFile, experiments: Sequence[Experiment], folder: Path | None
    ) -> Plan:
        """The plan with this measurement in it. A mistake must show here, before any training.

        Args:
            experiments: Each point's. Their data is set up, unless there is no folder.
        """
        return self.added_to(plan)

    def jobs(self, plan: Plan, folder: Path) -> Iterator[Job]:
        """Those that can start, finished or not."""
        raise NotImplementedError

    def findings(self, results: SweepResults) -> Findings:
        """Reads what its jobs have left, and draws its figures."""
        raise NotImplementedError

    def added_to(self, plan: Plan, **more: Any) -> Plan:
        return replace(plan, measurements=plan.measurements | {self.key: self.settings | more})


def asked_in(sweep: SweepFile) -> list[Measurement]:
    return [
        _kind(key)(key, _kind(key).read(given, f"{sweep.name}, {key}"))
        for key, given in sweep.measurements.items()
    ]


def measurements_of(plan: Plan) -> list[Measurement]:
    return [_kind(key)(key, plan.measurements[key]) for key in KEYS if key in plan.measurements]


def _kind(key: str) -> type[Measurement]:
    kind: type[Measurement] = import_module(f"studies.measurements.{key}").MEASUREMENT
    return kind
