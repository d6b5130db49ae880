"""The runs that chose each point's learning rate."""

from dataclasses import dataclass

from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.state import RunState, state_of
from studies.report.outcome import PointResults
from studies.report.results import SweepResults
from studies.sweep.tuning import criterion


@dataclass(frozen=True)
class Trial:
    """`value` is that of the key `criterion`, on the tuning data."""

    of: PointResults
    factor: float
    state: RunState
    criterion: str = ""
    value: float | None = None


def read_trials(results: SweepResults) -> list[Trial]:
    trials = []
    for one in results.points:
        for factor, name in one.point.trials.items():
            state = state_of(run := RunFolder(results.folder / name))
            summary = run.read_summary() if state.has_result else {}
            trials.append(Trial(one, factor, state, key := criterion(summary), summary.get(key)))
    return trials
