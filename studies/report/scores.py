"""Each run's scores on questions and under the sweep's measurements, paired with the baseline's by seed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from datamodules.qa.scoring import METRICS
from lightning_modules.records.caveats import LOSSY, OVERLAP, Caveats
from lightning_modules.records.record import HELD_OUT
from studies.report.outcome import ACCURACY, PointResults, Tests
from studies.report.results import SweepResults, against
from studies.statistics import are_shares
from studies.verdicts import UNTESTED, Comparison, Family

# Those of a `fit`'s own summary, and whether higher is better.
QA_METRICS = dict.fromkeys(METRICS, True) | {"answer_ppl": False}


@dataclass(frozen=True)
class RunScore:
    """`examples` identifies them, and how they were posed. `count` is their number.

    A score that cannot be given has no value.
    """

    value: float | None
    examples: object
    higher_is_better: bool | None
    caveats: Caveats
    count: int


RunScores = dict[tuple[PointResults, int], dict[str, RunScore]]
"""By the point and the seed, and then by the score's name."""


@dataclass(frozen=True)
class Scores:
    """The scores of all points.

    Attributes:
        values: By the score's name, the point and the seed.
        tests: By the score's name. They are one family, apart from that of the losses.
    """

    values: dict[str, dict[PointResults, dict[int, RunScore]]]
    tests: dict[str, Tests]

    @classmethod
    def of(cls, results: SweepResults, measured: Sequence[RunScores]) -> "Scores":
        values: dict[str, dict[PointResults, dict[int, RunScore]]] = defaultdict(dict)
        for one, seed in [(point, seed) for point in results.points for seed in point.summaries]:
            own = {} if results.quantity == ACCURACY else _of_training(one, seed)
            for found in (own, *(scores.get((one, seed), {}) for scores in measured)):
                for name, score in found.items():
                    values[name].setdefault(one, {})[seed] = score
        comparisons = {
            ((name, one), (name, rival)): comparison
            for name, points in values.items()
            for (one, rival), leads in results.pairs.items()
            if (comparison := _comparison(points.get(one, {}), points.get(rival, {}), leads))
        }
        numbers = {
            (name, one): dict.fromkeys(set(one.ended) - set(one.summaries))
            | {seed: score.value for seed, score in own.items()}
            for name, points in values.items()
            for one, own in points.items()
        }
        tests: dict[str, Tests] = {name: {} for name in values}
        for ((name, one), (_, rival)), gap in Family(numbers, comparisons).decide(results.plan.looks).items():
            tests[name][one, rival] = gap
        return cls(dict(values), tests)

    def summary(self, one: PointResults, reference: PointResults) -> dict[str, dict[str, Any]]:
        entries = {}
        for name in (name for name in self.values if one in self.values[name]):
            scores, gap = list(self.values[name][one].values()), self.tests[name].get((one, reference))
            numbers = [score.value for score in scores if score.value is not None]
            entries[name] = {
                "n": len(numbers),
                "mean": fmean(numbers) if numbers else None,
                "std": stdev(numbers) if len(numbers) > 1 else None,
                "higher_is_better": scores[0].higher_is_better,
                "caveats": {key: said for score in scores for key, said in score.caveats.items()},
                "delta_mean": gap and gap.mean,
                "delta_ci95": gap and gap.interval,
                "against": against(one, self.tests[name]),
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
            count = (
                summary.get(f"{name}/examples" if name else "val_examples") or one.point.settings["qa_limit"]
            )
            found[key] = RunScore(value, [asked, tokens], QA_METRICS[metric], caveats, count)
    return found


def _comparison(ours: dict[int, RunScore], theirs: dict[int, RunScore], leads: bool) -> Comparison | None:
    pairs = [(score, theirs[seed]) for seed, score in ours.items() if seed in theirs]
    if not pairs or any(a.examples != b.examples for a, b in pairs):
        return None
    scores = [one for pair in pairs for one in pair]
    shares = are_shares((one.value or 0 for one in scores), scores[0].higher_is_better)
    return Comparison(
        leads, any(OVERLAP in one.caveats for one in scores), scores[0].count if shares else None
    )
