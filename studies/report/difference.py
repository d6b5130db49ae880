"""A point against its baseline over the seeds that both have finished, and the verdicts on many of those."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Any, TypeVar

from studies.statistics import ALPHA, Interval, detectable, holm, mean_interval, p_value, seeds_needed

Key = TypeVar("Key")
LOWER, HIGHER, NOT_FOUND, ONE_SEED = "lower", "higher", "no difference found", "one seed"
WITHHELD = "no verdict"


@dataclass(frozen=True)
class Difference:
    """The point's value minus the baseline's.

    Attributes:
        values: One for each seed.
        p_holm: The p-value after Holm's correction for `comparisons` tests. The interval is not corrected.
        tainted: One side was scored on text that it was trained on, so this is not tested.
        of_shares: Both sides lie between 0 and 1, which bounds the interval.
    """

    values: Sequence[float]
    p_value: float | None
    p_holm: float | None
    comparisons: int = 1
    tainted: bool = False
    of_shares: bool = False

    @classmethod
    def of(
        cls, values: Sequence[float], discrete: bool = False, tainted: bool = False, of_shares: bool = False
    ) -> "Difference":
        p = None if tainted else p_value(values, discrete)
        return cls(values, p, p, tainted=tainted, of_shares=of_shares)

    @property
    def mean(self) -> float:
        return fmean(self.values)

    @property
    def interval(self) -> Interval | None:
        return mean_interval(self.values, limit=1 if self.of_shares else math.inf)

    @property
    def verdict(self) -> str:
        if self.p_holm is None:
            return WITHHELD if self.tainted else ONE_SEED
        return NOT_FOUND if self.p_holm >= ALPHA else LOWER if self.mean < 0 else HIGHER

    @property
    def detectable(self) -> float | None:
        """Where no difference was found: about the smallest that these seeds would have shown."""
        if self.verdict != NOT_FOUND or not (deviation := stdev(self.values)):
            return None
        return detectable(deviation, len(self.values), self.comparisons)

    @property
    def seeds_needed(self) -> int | None:
        """Where no difference was found: about how many seeds would show the observed one."""
        return (
            None if self.detectable is None else seeds_needed(self.mean, stdev(self.values), self.comparisons)
        )

    def summary(self) -> dict[str, Any]:
        return {
            "p_value": self.p_value,
            "p_holm": self.p_holm,
            "verdict": None if self.tainted else self.verdict,
            "detectable_delta": self.detectable,
            "seeds_needed": self.seeds_needed,
        }


UNTESTED = dict.fromkeys(Difference.of([0.0]).summary())


def corrected(differences: Mapping[Key, Difference | None]) -> dict[Key, Difference]:
    """As one family of tests, in which the chance of any false verdict is at most 5%."""
    found = {key: one for key, one in differences.items() if one is not None}
    tested = {key: one.p_value for key, one in found.items() if one.p_value is not None}
    adjusted = dict(zip(tested, holm(list(tested.values())), strict=True))
    return {
        key: replace(one, p_holm=adjusted.get(key), comparisons=len(tested)) for key, one in found.items()
    }
