"""Imports xformers, and builds masks and tensors in the form that it accepts."""

import ctypes
from contextlib import suppress
from functools import cache, lru_cache
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

WIDEST_FLASH_HEAD = 256


@cache
def library() -> Any:
    """Import `xformers.ops.fmha`, which takes seconds, on first use."""
    # xformers links CUDA 12's runtime, which a torch built for CUDA 13 does not load.
    with suppress(metadata.PackageNotFoundError, OSError):
        for file in metadata.files("nvidia-cuda-runtime-cu12") or []:
            if file.name == "libcudart.so.12":
                ctypes.CDLL(str(file.locate()))
    from xformers.ops import fmha, memory_efficient_attention  # noqa: F401 (missing after 0.0.35)

    return fmha


def missing_operator(device: torch.device, head_size: int) -> str | None:
    """Why xformers cannot take heads of this size, which may exceed `head_dim`. None if it can."""
    # Wider heads need CUTLASS, which xformers refuses above capability 9.0. Of torch's two ways to
    # ask for that, this is the one that a compiled block folds to a constant.
    if head_size > WIDEST_FLASH_HEAD and torch.cuda.get_device_properties(device).major > 9:
        return f"xformers has no operator for heads wider than {WIDEST_FLASH_HEAD} on this GPU"
    return None


@lru_cache(maxsize=8)
def document_bias(lengths: tuple[int, ...], window: int | None, device: torch.device) -> Any:
    """A block-diagonal causal mask for documents packed into one row. All layers of a pass share it."""
    with torch.inference_mode(False):
        blocks = library().attn_bias.BlockDiagonalCausalMask.from_seqlens(lengths, device=device)
    # A window always goes this way: the plain window mask has no backward pass in fp32.
    return blocks if window is None else blocks.make_local_attention(window)


def aligned(t: Tensor) -> Tensor:
    """Copy a tensor that the kernels cannot load, or that would take a path which the self-test has not run.

    A slice of a wider tensor may start its rows at unaligned addresses, and heads with a stride of 0
    change both the choice of kernel and what it is passed.
    """
    *outer, inner = t.stride()
    if inner != 1 or t.storage_offset() % 8 or any(stride == 0 or stride % 8 for stride in outer):
        return t.clone(memory_format=torch.contiguous_format)
    return t
