"""Helpers for the places where autocast's own rules would give the wrong dtype."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def compute_dtype(t: Tensor) -> torch.dtype:
    """The dtype of a matrix product with this tensor: autocast's if that is on, else the tensor's own."""
    is_on = not t.is_meta and torch.is_autocast_enabled(t.device.type)
    return torch.get_autocast_dtype(t.device.type) if is_on else t.dtype


def at_least_fp32(t: Tensor) -> Tensor:
    """A 16-bit tensor in fp32. Unlike `float()`, it leaves the fp64 of `lightning check` as it is."""
    return t.to(torch.promote_types(t.dtype, torch.float32))


def negligible(dtype: torch.dtype) -> float:
    """Weights below this count as zero. Their products would be denormal numbers, which slow a CPU down."""
    return float(torch.finfo(dtype).tiny ** 0.5)


def without_autocast(t: Tensor) -> AbstractContextManager[object]:
    """A scope in which operations on the tensor's device keep the dtypes of their inputs."""
    is_on = not t.is_meta and torch.is_autocast_enabled(t.device.type)
    return torch.autocast(t.device.type, enabled=False) if is_on else nullcontext()
