"""Each run's scores on questions and under the sweep's measurements, paired with the baseline's by seed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from datamodules.qa.scoring import METRICS
from lightning_modules.records.caveats import LOSSY, OVERLAP, Caveats
from lightning_modules.records.record import HELD_OUT
from studies.report.difference import UNTESTED, Difference, corrected
from studies.report.results import ACCURACY, PointResults, SweepResults
from studies.statistics import are_shares

# Those of a `fit`'s own summary, and whether higher is better.
QA_METRICS = dict.fromkeys(METRICS, True) | {"answer_ppl": False}


@dataclass(frozen=True)
class RunScore:
    """`examples` identifies them, and how they were posed. A score that cannot be given has no value."""

    value: float | None
    examples: object
    higher_is_better: bool | None
    caveats: Caveats


RunScores = dict[tuple[PointResults, int], dict[str, RunScore]]
"""By the point and the seed, and then by the score's name."""


@dataclass(frozen=True)
class Scores:
    """The scores of all points.

    Attributes:
        values: By the score's name, the point and the seed.
        differences: One family of tests, apart from that of the losses.
    """

    values: dict[str, dict[PointResults, dict[int, RunScore]]]
    differences: dict[tuple[str, PointResults], Difference]

    @classmethod
    def of(cls, results: SweepResults, measured: Sequence[RunScores]) -> "Scores":
        values: dict[str, dict[PointResults, dict[int, RunScore]]] = defaultdict(dict)
        for one, seed in [(point, seed) for point in results.points for seed in point.summaries]:
            own = {} if results.quantity == ACCURACY else _of_training(one, seed)
            for found in (own, *(scores.get((one, seed), {}) for scores in measured)):
                for name, score in found.items():
                    values[name].setdefault(one, {})[seed] = score
        differences = {
            (name, one): _difference(ours, points.get(results.reference(one), {}))
            for name, points in values.items()
            for one, ours in points.items()
            if one is not results.reference(one)
        }
        return cls(dict(values), corrected(differences))

    def summary(self, one: PointResults) -> dict[str, dict[str, Any]]:
        entries = {}
        for name in (name for name in self.values if one in self.values[name]):
            scores, gap = list(self.values[name][one].values()), self.differences.get((name, one))
            numbers = [score.value for score in scores if score.value is not None]
            entries[name] = {
                "n": len(numbers),
                "mean": fmean(numbers) if numbers else None,
                "std": stdev(numbers) if len(numbers) > 1 else None,
                "higher_is_better": scores[0].higher_is_better,
                "caveats": {key: said for score in scores for key, said in score.caveats.items()},
                "delta_mean": gap and gap.mean,
                "delta_ci95": gap and gap.interval,
            } | (gap.summary() if gap else UNTESTED)
        return entries

    def of_run(self, one: PointResults, seed: int) -> dict[str, RunScore]:
        return {name: by[one][seed] for name, by in self.values.items() if seed in by.get(one, ())}


def _of_training(one: PointResults, seed: int) -> dict[str, RunScore]:
    """From `qa`, and from the validation of a run that was fine-tuned on questions."""
    summary, record, found = one.summaries[seed], one.records[seed], {}
    for key, value in summary.items():
        name, _, metric = key.rpartition("/")
        if (metric := metric.removeprefix("val_")) in QA_METRICS and metric != key:
            own = [
                record.questions.get(name),
                summary.get(f"{name}/trained_on"),
                summary.get(f"{name}/shortened"),
            ]
            asked = own if name else [record.inputs.get(HELD_OUT), summary.get("val_trained_on") or 0]
            tokens = None if metric in METRICS else summary.get("val_tokens")
            # The caveats of the validation text say nothing of a QA set.
            caveats = {
                kind: said
                for kind, said in summary["caveats"].items()
                if not name or kind not in (OVERLAP, LOSSY)
            }
            found[key] = RunScore(value, [asked, tokens], QA_METRICS[metric], caveats)
    return found


def _difference(ours: dict[int, RunScore], theirs: dict[int, RunScore]) -> Difference | None:
    pairs = [(score, theirs[seed]) for seed, score in ours.items() if seed in theirs]
    gaps = [a.value - b.value for a, b in pairs if a.value is not None and b.value is not None]
    if not gaps or any(a.examples != b.examples for a, b in pairs):
        return None
    scores = [one for pair in pairs for one in pair]
    shares = are_shares((one.value or 0 for one in scores), scores[0].higher_is_better)
    return Difference.of(gaps, True, any(OVERLAP in one.caveats for one in scores), shares)
