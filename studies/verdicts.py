"""Decides many comparisons between arms that share seeds, so that the chance of any false verdict is 5%.

A few seeds say little about one pair's noise, so all arms that are compared with each other pool it. Seeds
may be added in planned looks, each of which spends a part of the 5%.
"""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Generic, TypeVar

import numpy as np
from scipy import special

from studies.statistics import ALPHA, Interval, detectable, seeds_needed

Arm = TypeVar("Arm", bound=Hashable)
LOWER, HIGHER, WITHIN, ONE_SEED, WITHHELD = "lower", "higher", "within", "one seed", "no verdict"
# Of the chance of a false verdict: the first look's share, and that of all comparisons that do not lead.
FIRST_LOOK, SIDE_SHARE = 0.6, 0.1


@dataclass(frozen=True)
class Comparison:
    """What is known of a pair of arms beside their values.

    Attributes:
        leads: It is what the study is for. Only such a comparison gets further seeds.
        tainted: One side was scored on text that it was trained on, so it is not tested.
        examples: If both sides are shares of so many examples. That bounds the interval, and the noise of a
            seed is at least one example.
    """

    leads: bool = True
    tainted: bool = False
    examples: int | None = None


@dataclass(frozen=True)
class Difference:
    """One arm's value minus another's, as of the look that decided it, or the last that it has had.

    Attributes:
        values: One for each seed that both have.
        error: The standard error of their mean, with `freedom` degrees of freedom. None if it is not tested.
        level: The chance of a false verdict that this test is allowed. The interval has the same.
        p_holm: The p-value, corrected for the other comparisons and looks.
    """

    values: Sequence[float]
    comparison: Comparison = Comparison()
    look: int = 0
    error: float | None = None
    freedom: int = 0
    level: float = ALPHA
    p_holm: float | None = None

    @property
    def mean(self) -> float:
        return fmean(self.values)

    @property
    def p_value(self) -> float | None:
        if not self.error:
            return None if self.error is None else float(self.mean == 0)
        return float(2 * special.stdtr(self.freedom, -abs(self.mean) / self.error))

    @property
    def interval(self) -> Interval | None:
        """It excludes zero exactly if there is a verdict of lower or higher."""
        if self.error is None:
            return None
        half_width = float(special.stdtrit(self.freedom, 1 - self.level / 2)) * self.error
        limit = 1 if self.comparison.examples else math.inf
        return max(self.mean - half_width, -limit), min(self.mean + half_width, limit)

    @property
    def verdict(self) -> str:
        if self.p_holm is None:
            return WITHHELD if self.comparison.tainted else ONE_SEED
        return WITHIN if self.p_holm >= ALPHA else LOWER if self.mean < 0 else HIGHER

    @property
    def bound(self) -> float | None:
        """For the verdict `within`: any larger difference is ruled out."""
        return max(map(abs, self.interval or ())) if self.verdict == WITHIN else None

    @property
    def detectable(self) -> float | None:
        """For the verdict `within`: about the smallest difference that these seeds would have shown."""
        return detectable(self.error, self.freedom, self.level) if self.bound and self.error else None

    @property
    def seeds_needed(self) -> int | None:
        """For the verdict `within`: about how many seeds would show the observed difference."""
        if not self.bound or not self.error:
            return None
        seeds = len(self.values)
        return seeds_needed(self.mean, self.error * seeds**0.5, self.freedom / (seeds - 1), self.level)

    def summary(self) -> dict[str, Any]:
        return {
            "p_value": self.p_value,
            "p_holm": self.p_holm,
            "verdict": None if self.comparison.tainted else self.verdict,
            "bound": self.bound,
            "detectable_delta": self.detectable,
            "seeds_needed": self.seeds_needed,
        }


UNTESTED = dict.fromkeys(Difference([0.0]).summary())


@dataclass(frozen=True)
class Looks:
    """The times at which comparisons are decided, fixed before any result is known.

    Attributes:
        seeds: All those of each look.
        margin: A comparison that is within this gets no further seeds.
    """

    seeds: list[list[int]]
    margin: float = 0.02

    @property
    def levels(self) -> list[float]:
        """They add up to 5%."""
        later = len(self.seeds) - 1
        return [ALPHA * FIRST_LOOK, *[ALPHA * (1 - FIRST_LOOK) / later] * later]

    def is_open(self, gap: Difference) -> bool:
        undecided = gap.verdict == ONE_SEED or (gap.bound or 0) > self.margin
        return undecided and gap.comparison.leads and gap.look + 1 < len(self.seeds)

    def further_seeds(self, differences: Mapping[tuple[Arm, Arm], Difference]) -> dict[Arm, list[int]]:
        """For both arms of each open comparison, the seeds of its next look."""
        waiting = sorted(
            ((gap.look, pair) for pair, gap in differences.items() if self.is_open(gap)),
            key=lambda one: one[0],
        )
        return {arm: self.seeds[look + 1] for look, pair in waiting for arm in pair}


@dataclass(frozen=True)
class Family(Generic[Arm]):
    """Comparisons that share one chance of a false verdict.

    Attributes:
        values: Each arm's, by seed. A run that has ended without one, as a diverged run does, has None.
    """

    values: Mapping[Arm, Mapping[int, float | None]]
    comparisons: Mapping[tuple[Arm, Arm], Comparison]

    def decide(self, looks: Looks | None = None) -> dict[tuple[Arm, Arm], Difference]:
        """Holm's (1979) procedure, with weights, at each look's level. A verdict stands once it is given."""
        found: dict[tuple[Arm, Arm], Difference] = {}
        weights = self._weights()
        everything = {seed for own in self.values.values() for seed in own}
        schedule = zip(looks.seeds, looks.levels, strict=True) if looks else [(everything, ALPHA)]
        for look, (seeds, level) in enumerate(schedule):
            due = [
                pair
                for pair in self.comparisons
                if not look
                or (pair in weights and all(self.values[arm].keys() >= set(seeds) for arm in pair))
            ]
            gaps = self._measured(due, seeds, look)
            tested = {pair: gap.p_value for pair, gap in gaps.items() if gap.p_value is not None}
            if not looks:  # What is not tested now never is.
                weights = {pair: weights[pair] for pair in tested}
            found, adjusted, total = found | gaps, 0.0, sum(weights.values())
            for pair in sorted(tested, key=lambda pair: tested[pair] / weights[pair]):
                weight = weights[pair]
                adjusted = min(max(adjusted, tested[pair] * total / weight * ALPHA / level), 1)
                own = level * weight / sum(weights.values())
                found[pair], total = replace(gaps[pair], level=own, p_holm=adjusted), total - weight
                if adjusted < ALPHA:
                    del weights[pair]
        return found

    def _weights(self) -> dict[tuple[Arm, Arm], float]:
        leads = {pair: one.leads for pair, one in self.comparisons.items() if not one.tainted}
        leading, others = sum(leads.values()), len(leads) - sum(leads.values())
        return {
            pair: (1 - SIDE_SHARE) / leading if one else SIDE_SHARE / others for pair, one in leads.items()
        }

    def _measured(
        self, pairs: Sequence[tuple[Arm, Arm]], seeds: Collection[int], look: int
    ) -> dict[tuple[Arm, Arm], Difference]:
        """A pair's variance is the pooled one, or its own if that is larger: its arms may be noisier."""
        known = {
            arm: {
                seed: value
                for seed, value in own.items()
                if seed in seeds and value is not None and math.isfinite(value)
            }
            for arm, own in self.values.items()
        }
        pools, noise, found = self._pools(), dict[frozenset[Arm], tuple[float, int]](), {}
        for pair in pairs:
            (ours, theirs), comparison = map(known.__getitem__, pair), self.comparisons[pair]
            if not (gaps := [value - theirs[seed] for seed, value in ours.items() if seed in theirs]):
                continue
            found[pair] = Difference(gaps, comparison, look)
            if len(gaps) > 1 and not comparison.tainted:
                if (pool := pools[pair[0]]) not in noise:
                    noise[pool] = residual_variance([own for arm, own in known.items() if arm in pool])
                pooled, freedom = noise[pool]
                variance = max(
                    2 * pooled, float(np.var(gaps, ddof=1)), (comparison.examples or math.inf) ** -2
                )
                error, freedom = math.sqrt(variance / len(gaps)), max(freedom, len(gaps) - 1)
                found[pair] = Difference(gaps, comparison, look, error, freedom)
        return found

    def _pools(self) -> dict[Arm, frozenset[Arm]]:
        """For each arm, those that a chain of comparisons joins it to."""
        pools: dict[Arm, frozenset[Arm]] = {}
        for pair in (pair for pair, one in self.comparisons.items() if not one.tainted):
            joined = frozenset(pair).union(*(pools.get(arm, ()) for arm in pair))
            pools |= dict.fromkeys(joined, joined)
        return pools


def residual_variance(arms: Sequence[Mapping[int, float]]) -> tuple[float, int]:
    """What a mean for each arm and an offset for each seed leave, and its degrees of freedom.

    An arm that repeats another's values, as two names for one experiment do, says nothing more about noise.
    """
    distinct: list[Mapping[int, float]] = []
    for own in sorted(arms, key=len, reverse=True):
        distinct += [] if any(own.items() <= other.items() for other in distinct) else [own]
    seeds = sorted({seed for own in distinct for seed in own})
    cells = [(arm, len(distinct) + seeds.index(seed)) for arm, own in enumerate(distinct) for seed in own]
    design = np.eye(len(distinct) + len(seeds))[np.array(cells)].sum(axis=1)
    values = np.array([value for own in distinct for value in own.values()])
    effects, _, rank, _ = np.linalg.lstsq(design, values)
    freedom = len(values) - int(rank)
    return (float(np.sum((values - design @ effects) ** 2)) / freedom if freedom else 0.0), freedom
