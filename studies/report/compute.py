"""In a sweep over sizes: each arm's loss against compute, and what the baseline needs to match it.

The baseline's runs give the line log L = a - b log C. If an arm's log loss is d below the baseline's at the
same size and seed, the baseline needs exp(d / b) times its own compute to close that gap.
"""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from scipy import stats

from lightning_modules.records.caveats import OVERLAP
from studies.report.outcome import PointResults
from studies.report.results import SweepResults
from studies.statistics import Interval, PowerLaw, fit_power_law
from studies.sweep.plan import Point

SIZE_AXES = ("model.shape", "trainer.max_steps")
# Beyond this logarithm of a multiplier, the sizes say nothing.
LARGEST_LOG = 20


@dataclass(frozen=True)
class Ladder:
    """One arm at several sizes.

    Attributes:
        size_law: Loss against non-embedding parameters.
        compute_law: Loss against training FLOPs.
        multiplier: The FLOPs that the baseline needs for this arm's loss, over the arm's. Above 1 is better.
    """

    label: str
    points: list[PointResults]
    size_law: PowerLaw | None
    compute_law: PowerLaw
    multiplier: float | None = None
    multiplier_ci95: Interval | None = None

    def summary(self) -> dict[str, Any]:
        return {
            "arm": self.points[0].point.arm,
            "label": self.label,
            "sizes": len(self.points),
            "token_budgets": len({one.point.tokens for one in self.points}),
            "size_law": self.size_law and asdict(self.size_law),
            "compute_law": asdict(self.compute_law),
            "compute_multiplier": self.multiplier,
            "compute_multiplier_ci95": self.multiplier_ci95,
        }


def flops_of(point: Point) -> float:
    return float(point.tokens * point.sizes["causal_flops_per_token"])


def line_of(point: Point) -> str:
    """The point's label without its size."""

    def is_size(key: str, value: Any) -> bool:
        inner = value if isinstance(value, dict) else {}
        return any(name.startswith(SIZE_AXES) for name in (key, *(f"{key}.{name}" for name in inner)))

    return replace(
        point, axes={key: value for key, value in point.axes.items() if not is_size(key, value)}
    ).label


def fit_ladders(results: SweepResults) -> list[Ladder]:
    """Empty unless several arms have three sizes that span a factor of two in compute."""
    lines = defaultdict(list)
    for one in results.finished if results.same_tokens else ():
        if OVERLAP not in one.caveats:
            lines[line_of(one.point)].append(one)
    ladders = []
    for label, points in lines.items():
        points.sort(key=lambda one: flops_of(one.point))
        losses = [float(np.mean(one.values("val_loss"))) for one in points]
        if law := fit_power_law([flops_of(one.point) for one in points], losses):
            sizes = [one.point.sizes["params_non_embedding"] for one in points]
            ladders.append(Ladder(label, points, fit_power_law(sizes, losses), law))
    return [_against_baseline(ladder, ladders, results) for ladder in ladders] if len(ladders) > 1 else []


def _against_baseline(ladder: Ladder, ladders: list[Ladder], results: SweepResults) -> Ladder:
    references = [results.reference(one) for one in ladder.points]
    base = next(
        (other for other in ladders if other is not ladder and set(references) <= set(other.points)), None
    )
    if base is None:
        return ladder
    if len(set(references)) < len(references):  # The sizes are not an axis that both arms share.
        return ladder
    gaps, offsets = [], []
    for one, theirs in zip(ladder.points, references, strict=True):
        for seed in one.summaries.keys() & theirs.summaries.keys():
            gaps.append(math.log(theirs.summaries[seed]["val_loss"] / one.summaries[seed]["val_loss"]))
            offsets.append(math.log(flops_of(theirs.point) / flops_of(one.point)))
    runs = [(flops_of(one.point), loss) for one in base.points for loss in one.values("val_loss")]
    multiplier, interval = compute_multiplier(np.array(runs), np.array(gaps), np.array(offsets))
    return replace(ladder, multiplier=multiplier, multiplier_ci95=interval)


def compute_multiplier(
    baseline: np.ndarray, gaps: np.ndarray, offsets: np.ndarray
) -> tuple[float | None, Interval | None]:
    """With Fieller's 95% interval, which is unbounded unless the baseline's loss clearly falls with compute.

    Args:
        baseline: `[runs, 2]`: FLOPs and loss.
        gaps: For each pair of runs, the baseline's log loss minus the arm's.
        offsets: For each pair, the baseline's log FLOPs minus the arm's.
    """
    line = stats.linregress(*np.log(baseline).T)
    slope = -line.slope
    if len(gaps) < 3 or slope <= 0:
        return None, None
    # With the offsets taken in, as if both had used the same compute.
    level = gaps + slope * offsets
    gap, offset, t = gaps.mean(), offsets.mean(), stats.t.ppf(0.975, min(len(gaps) - 1, len(baseline) - 2))
    if abs(gap / slope) > LARGEST_LOG:
        return None, None
    # The ratios r for which gap - r slope is within t standard errors of zero.
    square = slope**2 - (t * line.stderr) ** 2
    spread = t * math.sqrt(max(square, 0) * stats.sem(level) ** 2 + (gap * line.stderr) ** 2)
    multiplier = math.exp(gap / slope + offset)
    if abs(gap * slope) + spread > LARGEST_LOG * square:
        return multiplier, None
    low, high = (math.exp((gap * slope + side * spread) / square + offset) for side in (-1, 1))
    return multiplier, (low, high)
