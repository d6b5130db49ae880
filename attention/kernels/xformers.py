"""xformers' `memory_efficient_attention`, with its structured masks."""

import ctypes
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any, cast

import torch
from torch import Tensor

from attention.kernels.fused import Fused, repeat_heads
from attention.kernels.mask import Mask
from attention.kernels.sdpa import SDPA
from attention.memo import remember


class XFormers(Fused):
    """Causal, document and window masks cost no T x T tensor."""

    alignment = 8

    def obstacle(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return f"xformers runs on CUDA devices only, and this is a {device.type} device"
        try:
            library()
        except Exception as error:  # A build for another torch can raise anything.
            return f"xformers cannot be imported ({error}); install xformers==0.0.35"
        return None

    # A block-diagonal mask holds Python lists, so a traced call would be compiled again for each batch.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def masked(self, query: Tensor, keys: Tensor, values: Tensor, mask: Mask, scale: float) -> Tensor:
        masks = library().attn_bias
        rows, length, retained = *query.shape[:2], keys.shape[1]
        if mask.is_plain(retained):
            kind = (
                masks.LowerTriangularMask if length == retained else masks.LowerTriangularFromBottomRightMask
            )
            return _attend(query, keys, values, kind(), scale)
        if length < retained or mask.blocked:
            return cast(Tensor, self.biased(query, keys, values, mask.bias(query, retained), scale))

        def documents() -> Any:
            lengths = mask.document_lengths(rows, length)
            blocks = masks.BlockDiagonalCausalMask.from_seqlens(lengths, device=query.device)
            # A window always goes this way: the plain window mask has no backward pass in fp32.
            return blocks if mask.window is None else blocks.make_local_attention(mask.window)

        # Block-diagonal masks describe the whole batch as one row.
        flat = [t.flatten(0, 1)[None] for t in (query, keys, values)]
        heads = _attend(flat[0], flat[1], flat[2], remember(mask.memo, "xformers", documents), scale)
        return heads.reshape(query.shape)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def biased(
        self, query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float
    ) -> Tensor:
        if bias is None:
            return _attend(query, keys, values, None, scale)
        # For a tensor bias xformers only calls torch's kernel, and refuses GPUs above capability 9.0.
        return SDPA().biased(query, keys, values, bias, scale)


def _attend(query: Tensor, keys: Tensor, values: Tensor, bias: Any, scale: float) -> Tensor:
    # The grouped 5-D layout has no backward pass.
    keys, values = repeat_heads(keys, query.shape[2]), repeat_heads(values, query.shape[2])
    query, keys, values = (_plain_layout(t) for t in (query, keys, values))
    return cast(
        Tensor, library().memory_efficient_attention(query, keys, values, attn_bias=bias, scale=scale)
    )


def _plain_layout(t: Tensor) -> Tensor:
    """Copy a tensor that the kernels cannot load, or that would take a path which the trial has not run.

    A slice of a wider tensor may start its rows at unaligned addresses, and heads with a stride of 0
    change both the choice of kernel and what it is passed.
    """
    *outer, inner = t.stride()
    if inner != 1 or t.storage_offset() % 8 or any(stride == 0 or stride % 8 for stride in outer):
        return t.clone(memory_format=torch.contiguous_format)
    return t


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
