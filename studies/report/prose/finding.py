"""What a sweep found, in one sentence."""

from collections import defaultdict
from dataclasses import astuple

from lightning_modules.experiment.state import DIVERGED, FAILED, FINISHED, STOPPED_EARLY
from lightning_modules.records.caveats import OVERLAP
from lightning_modules.records.record import BASE_WEIGHTS, INIT
from studies.report.outcome import ACCURACY
from studies.report.prose.answer import Answer
from studies.report.prose.wording import listed
from studies.report.results import SweepResults
from studies.report.scaling import Scaling
from studies.report.tables import verdict_of
from studies.sweep.plan import axis_name
from studies.verdicts import HIGHER, LOWER, ONE_SEED, WITHIN

SIZES = {"params_total": "total parameters", "causal_flops_per_token": "FLOPs"}


def finding(results: SweepResults, scaling: Scaling | None, answer: Answer | None) -> str:
    if scaling and not scaling.increases.empty:
        sentence = _about_shape(results, scaling)
    else:
        sentence = (answer.trade_off if answer else _about_arms(results)) + _plateau(results)
    points = defaultdict(list)
    for one in results.points:
        for kind, said in one.caveats.items():
            points[said + " Overlap gets no verdict." * (kind == OVERLAP)].append(one.point.label)
    warning = "".join(f" {listed(labels)}: {said}" for said, labels in points.items())
    if at_edge := [one.point.label for one in results.points if one.point.lr_at_edge]:
        warning += f" The best learning rate may lie beyond those tried for {listed(at_edge)}."
    return f"{sentence}{_caveat(results)}.{warning}{_unequal_sizes(results)}{_unfair_start(results)}"


def _about_arms(results: SweepResults) -> str:
    key, quantity, unit = astuple(results.quantity)
    compared, baseline = list(results.comparisons.items()), results.baseline
    if len(results.points) == len(results.finished) == 1:
        value = results.points[0].mean(key)
        return f"{baseline} reaches a {quantity} of {value:.3f}{_noise(results, key, unit)}"
    if not compared:
        return f"No point has a finished run that pairs with one of {baseline}, by seed and validation text"
    if not (compared := [pair for pair in compared if not pair[1].comparison.tainted]):
        return f"There is no verdict against {baseline}"
    best, gap = (max if results.quantity == ACCURACY else min)(compared, key=lambda pair: pair[1].mean)
    if all(found.interval is None for _, found in compared):
        side = "below" if gap.mean < 0 else "above"
        return (
            f"With one seed there is no interval, so no difference is established: the best other point, "
            f"{best.point.label}, is {abs(gap.mean):.3f} {unit} {side} {baseline}{_noise(results, key, unit)}"
        )

    def named(verdict: str) -> str:
        labels = [
            one.point.label + (f" ({found.mean:+.3f})" if verdict in (LOWER, HIGHER) else "")
            for one, found in sorted(compared, key=lambda pair: pair[1].mean)
            if found.verdict == verdict
        ]
        return listed(labels)

    widest = max(
        (found for _, found in compared), key=lambda found: (found.verdict == WITHIN, found.bound or 0)
    )
    clauses = {
        LOWER: f"{quantity} is lower for",
        HIGHER: f"{quantity} is higher for",
        WITHIN: f"{quantity} is {verdict_of(widest)} for",
        ONE_SEED: "one seed gives no interval for",
    }
    said = [f"{clause} {names}" for verdict, clause in clauses.items() if (names := named(verdict))]
    return f"Against {baseline}, at 95% confidence, {'; '.join(said)}"


def _plateau(results: SweepResults) -> str:
    stuck = listed([one.point.label for one in results.points if one.on_plateau])
    return stuck and f"; but runs of {stuck} are still on the plateau, and may only need more steps"


def _about_shape(results: SweepResults, scaling: Scaling) -> str:
    worst = scaling.increases.groupby("axis", sort=False)["increase"].max()
    parts = [f"{share:.1%} along {axis_name(str(axis))}" for axis, share in worst.items()]
    sentence = f"At a fixed size, shape raises the loss by up to {', '.join(parts)}"
    if point := results.most_replicated():
        sentence += f", where {len(point.values('val_loss'))} seeds of one shape span {point.loss_range:.1%}"
    return sentence


def _unequal_sizes(results: SweepResults) -> str:
    """`match` equals one count, and a reader would take the others to be equal too."""
    said = ""
    for key, words in SIZES.items() if results.plan.match else ():
        ratios = {
            one.point.label: one.point.sizes[key] / results.reference(one).point.sizes[key]
            for one in results.points
        }
        if far := [
            f"{label} ({ratio:.2f} times)" for label, ratio in ratios.items() if abs(ratio - 1) >= 0.1
        ]:
            said += f" The {words} are not matched for {listed(far)}."
    return said


def _unfair_start(results: SweepResults) -> str:
    labels = [
        one.point.label
        for one in results.finished
        if one.point.sizes["state_values"]
        and any(
            own.settings.get(INIT) == "fan_in" and BASE_WEIGHTS not in own.inputs
            for own in one.records.values()
        )
    ]
    said = (
        f" The first weights follow the rule fan_in, which may put {listed(labels)} behind by up to 0.2 nats."
    )
    return said if labels else ""


def _noise(results: SweepResults, key: str, unit: str) -> str:
    if not (noise := results.most_replicated()) or not (values := noise.values(key)):
        return ""
    return f", and {len(values)} seeds of {noise.point.label} span {max(values) - min(values):.3f} {unit}"


def _caveat(results: SweepResults) -> str:
    states = {
        one.point.runs[seed]: state.name for one in results.points for seed, state in one.states.items()
    }
    counts = {
        status: list(states.values()).count(status) for status in (FINISHED, STOPPED_EARLY, DIVERGED, FAILED)
    }
    counts["not finished"] = len(states) - sum(counts.values())
    others = [
        f"{count} {status.replace('_', ' ')}"
        for status, count in counts.items()
        if count and status != FINISHED
    ]
    return f" (of {len(states)} runs, {', '.join(others)})" if others else ""
