"""Confidence intervals, a test's power, power laws and Pareto frontiers."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

Interval = tuple[float, float]
ALPHA, POWER = 0.05, 0.8
MOST_SEEDS = 1000
UNLIMITED, POSITIVE, SHARE, SHARE_DIFFERENCE = (-math.inf, math.inf), (0, math.inf), (0, 1), (-1, 1)


def mean_interval(values: Sequence[float] | np.ndarray, limits: Interval = UNLIMITED) -> Interval | None:
    """Student's 95% interval of the mean, within the quantity's limits. One value has none."""
    if len(values) < 2:
        return None
    mean, half_width = np.mean(values), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return float(max(mean - half_width, limits[0])), float(min(mean + half_width, limits[1]))


def are_shares(scores: Iterable[float], higher_is_better: bool | None) -> bool:
    """As an accuracy or an F1 is. A loss may lie between 0 and 1 too, and is not bound to."""
    return bool(higher_is_better) and all(0 <= one <= 1 for one in scores)


def share_interval(outcomes: Sequence[bool]) -> Interval:
    """Wilson's 95% interval of the share that is true."""
    low, high = stats.binomtest(sum(outcomes), len(outcomes)).proportion_ci(method="wilson")
    return float(low), float(high)


def paired_share_interval(gaps: Sequence[float] | np.ndarray) -> Interval:
    """Bonett and Price's (2012) 95% interval of a difference of shares, from each example's -1, 0 or 1.

    One more example in favour of each model keeps it from shrinking to nothing where two models always agree.
    """
    count, net, unequal = len(gaps) + 2, float(np.sum(gaps)), np.count_nonzero(gaps) + 2
    half_width = stats.norm.ppf(0.975) * math.sqrt(unequal - net**2 / count) / count
    return float(max(net / count - half_width, -1)), float(min(net / count + half_width, 1))


def detectable(error: float, freedom: float, level: float) -> float:
    """About the least true difference that a test with this standard error finds four times in five."""
    return float(stats.t.ppf([1 - level / 2, POWER], freedom).sum() * error)


def seeds_needed(difference: float, deviation: float, freedom_per_seed: float, level: float) -> int | None:
    """The fewest seeds at which this difference is detectable. None if that is more than `MOST_SEEDS`."""

    def suffice(seeds: int) -> bool:
        return detectable(deviation / math.sqrt(seeds), freedom_per_seed * (seeds - 1), level) <= abs(
            difference
        )

    counts = range(2, MOST_SEEDS + 1)
    place = bisect_left(counts, True, key=suffice)
    return counts[place] if difference and place < len(counts) else None


@dataclass(frozen=True)
class PowerLaw:
    """`y = coefficient * x ** -exponent`, with a 95% interval of the exponent."""

    exponent: float
    exponent_ci95: Interval
    coefficient: float

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self.coefficient * np.asarray(x, dtype=float) ** -self.exponent)


def fit_power_law(x: Sequence[float] | np.ndarray, y: Sequence[float] | np.ndarray) -> PowerLaw | None:
    """Least squares on log axes. None without three values of x that span a factor of two."""
    if len(set(x)) < 3 or max(x) < 2 * min(x):
        return None
    line = stats.linregress(np.log(np.asarray(x, dtype=float)), np.log(y))
    half_width = stats.t.ppf(0.975, len(x) - 2) * line.stderr
    interval = float(-line.slope - half_width), float(-line.slope + half_width)
    return PowerLaw(float(-line.slope), interval, float(np.exp(line.intercept)))


def frontier(costs: Sequence[float] | np.ndarray, losses: Sequence[float] | np.ndarray) -> list[int]:
    """The indices of the points that no other beats at the same or a lower cost, by rising cost."""
    kept: list[int] = []
    for index in sorted(range(len(costs)), key=lambda index: (costs[index], losses[index])):
        if not kept or losses[index] < losses[kept[-1]]:
            kept.append(index)
    return kept
