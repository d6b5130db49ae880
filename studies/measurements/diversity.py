"""`diversity`: how much the heads of each run differ."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attention import require
from datamodules.progress import say
from decoder.description import skeleton
from lightning_modules.experiment import Experiment
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.state import FAILED, WAITING, RunState, recorded_state
from studies.diversity import measure_models
from studies.diversity.figures import RANK_FIGURES
from studies.measurements.base import Findings, Measurement, Settings
from studies.page import Section
from studies.report.results import SweepResults
from studies.sweep.file import SweepFile
from studies.sweep.plan import Plan
from studies.sweep.worker import Job, on_one_device


@dataclass(frozen=True)
class Measuring(Job):
    """A `diversity` of the sweep in the folder above, whose finished runs have these names."""

    runs: list[str]

    @property
    def state(self) -> RunState:
        folder = RunFolder(self.folder)
        return (
            super().state
            if _measured(folder) == set(self.runs)
            else recorded_state(folder) or RunState(WAITING)
        )

    def work(self) -> None:
        self.load_plugins()
        measure_models(
            [str(self.folder.parent)], self.folder, device=self.device, skip_check=self.settings["skip_check"]
        )


class Diversity(Measurement):
    alone = True  # One job measures all the runs.

    @classmethod
    def read(cls, given: Any, origin: str) -> Settings:
        require(given is True, f"{origin} is true or false.")
        return {}

    def planned(
        self, plan: Plan, sweep: SweepFile, experiments: Sequence[Experiment], folder: Path | None
    ) -> Plan:
        networks = (one.model.architecture for one in experiments)
        if all(len(skeleton(one).recurrent_layers) == one.shape.layers for one in networks):
            say("The report goes without head diversity, which compares logits: every layer is recurrent.")
            return plan
        return self.added_to(plan)

    def jobs(self, plan: Plan, folder: Path) -> Iterator[Job]:
        if runs := [run.path.name for _, run in plan.finished_runs(folder) if run.checkpoint.exists()]:
            yield Measuring(on_one_device(plan.points, folder / self.key), runs)

    def findings(self, results: SweepResults) -> Findings:
        folder = RunFolder(results.folder / self.key)
        if (state := recorded_state(folder)) is not None:
            return Findings(
                problems=[("head diversity", "", state.name, state.reason)], failed=state.name == FAILED
            )
        # The folder may hold the diversity of an earlier plan's runs.
        planned = {Path(name).name for one in results.points for name in one.point.runs.values()}
        current = set() < _measured(folder) <= planned
        ranks = [path for name in RANK_FIGURES if current and (path := folder.path / f"{name}.png").exists()]
        caution = "Untrained weights can reach the ceiling too, so compare each line with its dotted one."
        return Findings([Section("Head diversity", [caution], ranks)])


MEASUREMENT = Diversity


def _measured(folder: RunFolder) -> set[str]:
    return {Path(path).name for path in folder.summary_if_whole().get("paths", ())}
