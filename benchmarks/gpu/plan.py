"""The stages, the most valuable first, and how they share the time."""

from collections.abc import Sequence
from itertools import accumulate

# Estimates of the seconds on one H100 with 16 cores, with nothing compiled yet.
SHARES = {
    "environment": 45,
    "fit": 90,
    "training": 390,
    "decoding": 240,
    "profile": 60,
    "kernels": 480,
    "tests": 500,
}


def fitting(stages: Sequence[str], seconds: float) -> list[str]:
    """The first stages, as many as the time allows and at least one. The others are left for another call."""
    totals = accumulate(SHARES[name] for name in stages)
    return [name for name, total in zip(stages, totals, strict=True) if total <= seconds or name == stages[0]]


def deadlines(stages: Sequence[str], start: float, end: float) -> dict[str, float]:
    """Each stage may use its own share, and whatever the earlier ones have left of theirs."""
    totals = list(accumulate(SHARES[name] for name in stages))
    return {
        name: start + (end - start) * total / totals[-1] for name, total in zip(stages, totals, strict=True)
    }
