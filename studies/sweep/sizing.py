"""Solves for the shape at which a network has a given size. Sizes are counted on the real modules."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from attention import ConfigError, require
from decoder import Architecture, Shape, describe
from decoder.description import count_parameters

TOLERANCE = 0.01
MEASURES = {"non_embedding": "non-embedding parameters", "total": "parameters", "flops": "FLOPs per token"}
FFN_RATIO, ASPECT_RATIO, HEAD_DIM = SHAPE_AXES = ("shape.ffn_ratio", "shape.aspect_ratio", "shape.head_dim")
LARGEST = 2**20


@dataclass(frozen=True)
class Match:
    """Which of `MEASURES` all arms share, and whether `ffn_width` or `width` is varied to match it."""

    params: str = "non_embedding"
    vary: str = "ffn_width"


@dataclass(frozen=True)
class Sizer:
    """Reshapes one architecture."""

    architecture: Architecture
    context: int
    measure: str = "non_embedding"
    known: dict[Shape, int] = field(default_factory=dict)

    def size(self, shape: Shape) -> int:
        if shape not in self.known:
            self.known[shape] = self._count(shape)
        return self.known[shape]

    def _count(self, shape: Shape) -> int:
        architecture = replace(self.architecture, shape=shape)
        if self.measure == "flops":
            return describe(architecture, self.context).causal_flops_per_token
        total, lookup = count_parameters(architecture)
        return total if self.measure == "total" else total - lookup

    def matched(self, target: int, vary: str) -> Shape:
        shape = self.architecture.shape
        if self.size(shape) == target:
            return shape
        if vary == "ffn_width":
            return self._by_ffn_width(shape, target)
        return self._by_width(shape, shape.ffn_size / shape.width, target)

    def moved(self, axis: str, value: float, target: int) -> Shape:
        """Set one ratio, and vary the width to keep the size (Kaplan et al., arXiv 2001.08361)."""
        shape = self.architecture.shape
        if axis == FFN_RATIO:
            return self._by_width(shape, value, target)
        if axis == ASPECT_RATIO:
            # The size goes as layers x width^2.
            layers = (shape.layers * (shape.width / value) ** 2 * target / self.size(shape)) ** (1 / 3)
            return self._by_width(
                replace(shape, layers=max(round(layers), 1)), shape.ffn_size / shape.width, target
            )
        require(shape.width % value == 0, f"A width of {shape.width} does not divide into heads of {value}.")
        shape = replace(shape, heads=shape.width // int(value), head_dim=int(value))
        return shape if self.size(shape) == target else self._by_ffn_width(shape, target)

    def _by_ffn_width(self, shape: Shape, target: int) -> Shape:
        return self._solve(lambda width: replace(shape, ffn_width=width), shape.ffn_size, target, "ffn_width")

    def _by_width(self, shape: Shape, ffn_ratio: float, target: int) -> Shape:
        """A given head_dim stays and the head count follows the width. Otherwise the count stays."""

        def at(width: int, inner: int) -> Shape:
            heads = max(round(inner / shape.head_dim), 1) if shape.head_dim else shape.heads
            head_dim = shape.head_dim or 2 * max(round(inner / heads / 2), 1)
            ffn_width = max(round(ffn_ratio * width), 1)
            return replace(shape, width=width, heads=heads, head_dim=head_dim, ffn_width=ffn_width)

        # Heads come in coarse steps. So they are settled first, and the width then fits without them.
        inner = _smallest_reaching(lambda width: self.size(at(width, width)), shape.width, target)
        best = self._nearest(lambda width: at(width, inner), inner, target)
        if abs(self.size(best) / target - 1) <= TOLERANCE / 2:
            return best
        return self._solve(lambda width: replace(best, ffn_width=width), best.ffn_size, target, "width")

    def _solve(self, shape_at: Callable[[int], Shape], guess: int, target: int, varied: str) -> Shape:
        shape = self._nearest(shape_at, guess, target)
        if abs((size := self.size(shape)) / target - 1) > TOLERANCE:
            raise ConfigError(
                f"No {varied} comes within {TOLERANCE:.0%} of {target:,} {MEASURES[self.measure]}: "
                f"the nearest gives {size:,}. Vary something else, or change the arm's sizes."
            )
        return shape

    def _nearest(self, shape_at: Callable[[int], Shape], guess: int, target: int) -> Shape:
        """The roundest number within half the tolerance, so that any two arms are within all of it."""

        def size(value: int) -> int:
            return self.size(shape_at(value))

        exact = _smallest_reaching(size, guess, target)
        for step in (64, 8, 1):
            below = (exact - 1) // step * step
            best = min({max(below, 1), below + step}, key=lambda value: (abs(size(value) - target), value))
            if abs(size(best) / target - 1) <= TOLERANCE / 2:
                break
        return shape_at(best)


def _smallest_reaching(size: Callable[[int], int], guess: int, target: int) -> int:
    """The smallest argument at which the increasing function `size` reaches the target.

    Each call builds a network, so the search interpolates, and bisects only on every fourth turn.
    """
    low, below, high = 0, 0, guess
    while (above := size(high)) < target and high < LARGEST:
        low, below, high = high, above, min(2 * high, LARGEST)
    turn = 0
    while high - low > 1 and above >= target:
        share = 0.5 if (turn := turn + 1) % 4 == 0 else (target - below) / (above - below)
        middle = min(max(low + math.ceil(share * (high - low)), low + 1), high - 1)
        if (found := size(middle)) < target:
            low, below = middle, found
        else:
            high, above = middle, found
    return high
