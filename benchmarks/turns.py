"""Compares speeds in alternating turns, so that a drift of the machine reaches both sides alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median

import torch

from studies.bench import seconds

Work = Callable[[], object]


@dataclass(frozen=True)
class Ratio:
    """Paired ratios, and what each side measured."""

    values: list[float]
    note: str

    @property
    def median(self) -> float:
        return median(self.values)


@dataclass(frozen=True)
class Machine:
    """Both sides get the same device, type and threads."""

    device: torch.device
    dtype: torch.dtype
    turns: int

    def speedup(self, ours: Work, theirs: Work, amount: int, unit: str, turns: int | None = None) -> Ratio:
        """Their time over ours, for work that has been warmed up."""
        pairs = []
        for turn in range(turns or self.turns):
            order = (ours, theirs) if turn % 2 else (theirs, ours)
            times = {work: seconds(work, self.device) for work in order}
            pairs.append((times[ours], times[theirs]))
        rates = [amount / median(side) for side in zip(*pairs, strict=True)]
        return Ratio(
            [slow / fast for fast, slow in pairs], f"{rates[0]:,.1f} against {rates[1]:,.1f} {unit}/s"
        )

    def fastest(self, candidates: Mapping[str, Work], tries: int = 3) -> tuple[str, Work]:
        """A side's own best settings, by the least time of a few tries."""
        times = [
            {name: seconds(work, self.device) for name, work in candidates.items()} for _ in range(tries)
        ]
        name = min(candidates, key=lambda name: min(one[name] for one in times))
        return name, candidates[name]


def noted(ratio: Ratio, settings: str) -> Ratio:
    return Ratio(ratio.values, f"{ratio.note}; {settings}")


def sizes(ours: int, theirs: int) -> Ratio:
    return Ratio([ours / theirs], f"{ours / 1e6:,.1f} against {theirs / 1e6:,.1f} MB")
