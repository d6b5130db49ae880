"""All that a report rests on, read from the runs' folders."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import pandas

from lightning_modules.experiment.state import FAILED
from studies.evaluation.settings import POSITION
from studies.report.compute import Ladder, fit_ladders
from studies.report.outcome import ACCURACY
from studies.report.prose.answer import Answer, Measure
from studies.report.prose.finding import finding
from studies.report.prose.setup import setup
from studies.report.results import SweepResults
from studies.report.scaling import Scaling, fit_scaling
from studies.report.scores import RunScores, Scores
from studies.report.tables import different_settings, problem_rows
from studies.report.trials import Trial, read_trials


@dataclass(frozen=True)
class Evidence:
    """A sweep's results, with what follows from them.

    Attributes:
        settings: Each point's value of each setting that differs between them.
    """

    results: SweepResults
    trials: list[Trial]
    scores: Scores
    scaling: Scaling | None
    ladders: list[Ladder]
    settings: dict[str, dict[str, Any]]
    answer: Answer | None

    @classmethod
    def of(
        cls, results: SweepResults, measured: Sequence[RunScores] = (), measures: Sequence[Measure] = ()
    ) -> "Evidence":
        on_text, scores = results.quantity != ACCURACY, Scores.of(results, measured)
        return cls(
            results,
            read_trials(results),
            scores,
            fit_scaling(results) if on_text else None,
            fit_ladders(results) if on_text else [],
            different_settings(results),
            Answer.of(results, [*measures, _beyond_context(scores)]),
        )

    @property
    def finding(self) -> str:
        return finding(self.results, self.scaling, self.answer)

    def problems(self, prefix: str = "") -> list[Sequence[str]]:
        return problem_rows(self.results, self.trials, prefix)

    @property
    def failed(self) -> bool:
        states = [state for one in self.results.points for state in one.states.values()]
        return any(state.name == FAILED for state in (*states, *(trial.state for trial in self.trials)))

    def table(self) -> pandas.DataFrame:
        """A row for each run, with its scores and their caveats."""
        table, rows = self.results.table(), []
        for one, seed in [(point, seed) for point in self.results.points for seed in point.states]:
            scores = self.scores.of_run(one, seed)
            found = [
                one.summaries.get(seed, {}).get("caveats", {}),
                *(score.caveats for score in scores.values()),
            ]
            said = dict.fromkeys(sentence for caveats in found for sentence in caveats.values())
            rows.append({name: score.value for name, score in scores.items()} | {"caveats": " ".join(said)})
        added = pandas.DataFrame(rows, dtype=object)
        return table.join(added[[name for name in added if name not in table]])

    def summary(self) -> dict[str, Any]:
        results, points = self.results, []
        for one in results.points:
            tried = [
                {"factor": t.factor, "state": t.state.name, "value": t.value}
                for t in self.trials
                if t.of is one
            ]
            scores = self.scores.summary(one, results.reference(one))
            points.append(results.summary(one) | {"lr_trials": tried, "scores": scores})
        summary = {
            "finding": self.finding,
            "baseline": results.plan.baseline,
            "check_skipped": any(point["check_skipped"] for point in points),
            "setup": " ".join(setup(results)),
            "compared_by": results.quantity.key,
            "points": points,
            "different_settings": self.settings,
            "trained_on_devices": sorted({run["device"] for run in results.runs}),
            "runs_left_out": results.runs_of_other_plans(),
        }
        summary |= self.scaling.summary() if self.scaling else {}
        return summary | ({"sizes": [ladder.summary() for ladder in self.ladders]} if self.ladders else {})


def _beyond_context(scores: Scores) -> Measure:
    name, words = f"{POSITION} loss_beyond", "loss beyond the context"
    found = {
        one: [s.value for s in own.values() if s.value] for one, own in scores.values.get(name, {}).items()
    }
    means = {one: fmean(values) for one, values in found.items() if values}
    return Measure(words, (f"lower {words}", f"higher {words}"), means, tests=scores.tests.get(name, {}))
