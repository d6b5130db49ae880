"""Token ids and positions, and the rotary embedding (Su et al., arXiv 2104.09864) that they imply."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from attention.errors import ConfigError
from attention.memo import Memo, remember


@dataclass(frozen=True)
class Rotary:
    """The frequencies of RoPE.

    Attributes:
        theta: Their base.
        factor: Slows them, to stretch the context (Chen et al., arXiv 2306.15595).
        context: With this, as in Llama 3.1, only slow pairs are slowed: fully those that make fewer than
            `low_turns` in so many positions, not at all those that make more than `high_turns`.
    """

    theta: float = 10_000.0
    factor: float = 1.0
    context: int | None = None
    low_turns: float = 1.0
    high_turns: float = 4.0

    def frequencies(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Radians per position, for each of the `size / 2` pairs."""
        exponents = torch.arange(0, size, 2, dtype=dtype, device=device) / size
        plain = torch.pow(self.theta, exponents).reciprocal()
        if self.context is None:
            return plain / self.factor
        turns = plain * self.context / math.tau
        kept = ((turns - self.low_turns) / (self.high_turns - self.low_turns)).clamp(0, 1)
        return torch.lerp(plain / self.factor, plain, kept)


@dataclass(frozen=True, eq=False)
class Tokens:
    """The tokens that a tensor's time axis stands for.

    Attributes:
        ids: `[B, T]`.
        positions: `[B, T]`, counted from the start of each token's document.
    """

    ids: Tensor
    positions: Tensor
    rotary: Rotary = Rotary()
    _memo: Memo = field(default_factory=dict, init=False, repr=False)

    def rotate(self, t: Tensor) -> Tensor:
        """Apply RoPE to `[B, T, ..., D]`. Channel i pairs with channel i + D/2, as in Llama."""
        size = t.shape[-1]
        if size % 2:
            raise ConfigError(f"RoPE turns pairs of channels, so head_dim must be even, not {size}.")
        cos, sin = remember(self._memo, (size, t.dtype), lambda: self._tables(size, t.dtype))
        shape = (*self.positions.shape, *[1] * (t.ndim - 3), size)
        # Not `roll`, which compiles to a slower loop.
        swapped = torch.cat(t.chunk(2, dim=-1)[::-1], dim=-1)
        return swapped.mul_(sin.view(shape)).addcmul_(t, cos.view(shape))

    def last(self, count: int) -> "Tokens":
        """The newest `count` tokens."""
        if count == self.ids.shape[1]:
            return self
        return remember(
            self._memo, count, lambda: Tokens(self.ids[:, -count:], self.positions[:, -count:], self.rotary)
        )

    def _tables(self, size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        # Angles are never stored on a module: a cast to bf16 would merge positions 256 and 257.
        exact = torch.promote_types(dtype, torch.float32)
        angles = self.positions[..., None] * self.rotary.frequencies(size, exact, self.positions.device)
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
