"""Rounds cached values to a few bits, between the minimum and the maximum of a group of them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from attention.errors import require
from attention.precision import at_least_fp32

GROUP = 32
PARTS = ("codes", "low", "step")


@dataclass
class Quantization:
    """How a cache is rounded.

    Attributes:
        bits: For each value. Each group of 32 also takes two numbers of 16 bits.
        exact: At least so many of the newest tokens are not rounded.
    """

    bits: int = 4
    exact: int = 32

    def __post_init__(self) -> None:
        require(self.bits in (2, 4, 8), f"`kv_cache.bits` is 2, 4 or 8, not {self.bits}.")
        require(self.exact > 0, f"`kv_cache.exact` is a number of tokens from 1, not {self.exact}.")

    def encode(self, t: Tensor) -> dict[str, Tensor]:
        """The `PARTS`, in groups along the last axis. Each keeps the other axes."""
        groups = torch.unflatten(at_least_fp32(t), -1, (-1, math.gcd(t.shape[-1], GROUP)))
        # The codes are found for the scales as they are stored. bf16 has the range of any key.
        low, levels = groups.amin(dim=-1, keepdim=True).bfloat16(), 2**self.bits - 1
        step = ((groups.amax(dim=-1, keepdim=True) - low) / levels).bfloat16()
        codes = (
            ((groups - low) / step.where(step != 0, 1)).round().clamp(0, levels).to(torch.uint8).flatten(-2)
        )
        shifts = self._shifts(t)
        codes = torch.unflatten(functional.pad(codes, (0, -t.shape[-1] % len(shifts))), -1, (-1, len(shifts)))
        return {
            "codes": (codes << shifts).sum(dim=-1, dtype=torch.uint8),
            "low": low[..., 0],
            "step": step[..., 0],
        }

    def decode(self, parts: dict[str, Tensor], size: int, dtype: torch.dtype) -> Tensor:
        """`size` is that of the last axis that was encoded."""
        codes = (parts["codes"][..., None] >> self._shifts(parts["codes"])) & (2**self.bits - 1)
        exact = torch.promote_types(dtype, torch.float32)
        low, step = (parts[name].to(exact)[..., None] for name in ("low", "step"))
        groups = torch.unflatten(codes.flatten(-2)[..., :size], -1, (low.shape[-2], -1))
        return (groups * step + low).flatten(-2).to(dtype)

    def _shifts(self, like: Tensor) -> Tensor:
        return torch.arange(0, 8, self.bits, dtype=torch.uint8, device=like.device)
