"""xformers' `memory_efficient_attention`, with its structured masks."""

from typing import Any, cast

import torch
from torch import Tensor

from attention.kernels.fused import Fused, repeat_heads
from attention.kernels.interface import Backend
from attention.kernels.sdpa import SDPA
from attention.kernels.xformers.library import aligned, document_bias, library, missing_operator
from attention.kernels.xformers.operator import attend_rows
from attention.memo import remember
from attention.operations.mask import Mask


class XFormers(Fused):
    """Applies causal, document and window masks without materialising a T x T tensor."""

    alignment = 8

    def unavailable_reason(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return f"xformers runs on CUDA devices only, and this is a {device.type} device"
        try:
            library()
        except Exception as error:  # A build for another torch can raise anything.
            return f"xformers cannot be imported ({error}); install xformers==0.0.35"
        return None

    def when_compiled(self) -> Backend:
        return _TRACEABLE

    def masked(self, query: Tensor, keys: Tensor, values: Tensor, mask: Mask, scale: float) -> Tensor:
        if torch.compiler.is_compiling():
            return _TRACEABLE.masked(query, keys, values, mask, scale)
        if missing_operator(query.device, query.shape[-1]):
            return SDPA().masked(query, keys, values, mask, scale)
        masks = library().attn_bias
        rows, length, key_length = *query.shape[:2], keys.shape[1]
        if mask.is_plain(key_length):
            cached = length < key_length
            causal = masks.LowerTriangularFromBottomRightMask() if cached else masks.LowerTriangularMask()
            return _attend(query, keys, values, causal, scale)
        if length < key_length or mask.blocked:
            return SDPA().masked(query, keys, values, mask, scale)
        lengths = remember(mask.memo, "lengths", lambda: tuple(mask.document_lengths(rows, length)))
        # Block-diagonal masks describe the whole batch as one row.
        flat = [t.flatten(0, 1)[None] for t in (query, keys, values)]
        heads = _attend(flat[0], flat[1], flat[2], document_bias(lengths, mask.window, query.device), scale)
        return heads.reshape(query.shape)

    def biased(
        self, query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float
    ) -> Tensor:
        # For a tensor bias xformers only calls torch's kernel, and refuses GPUs above capability 9.0.
        needs_sdpa = bias is not None or torch.compiler.is_compiling()
        if needs_sdpa or missing_operator(query.device, query.shape[-1]):
            return SDPA().biased(query, keys, values, bias, scale)
        return _attend(query, keys, values, None, scale)


class _Traceable(SDPA):
    """Under `torch.compile`, uncached passes call xformers as a custom operator, and the rest use SDPA."""

    alignment = XFormers.alignment

    def masked(self, query: Tensor, keys: Tensor, values: Tensor, mask: Mask, scale: float) -> Tensor:
        if query.shape[1] < keys.shape[1] or mask.blocked or missing_operator(query.device, query.shape[-1]):
            return super().masked(query, keys, values, mask, scale)
        keys, values = repeat_heads(keys, query.shape[2]), repeat_heads(values, query.shape[2])
        return cast(Tensor, attend_rows(query, keys, values, mask.nearest_positions, mask.window, scale)[0])


_TRACEABLE = _Traceable()


def _attend(query: Tensor, keys: Tensor, values: Tensor, bias: Any, scale: float) -> Tensor:
    # The grouped 5-D layout has no backward pass.
    keys, values = repeat_heads(keys, query.shape[2]), repeat_heads(values, query.shape[2])
    query, keys, values = (aligned(t) for t in (query, keys, values))
    heads: Tensor = library().memory_efficient_attention(query, keys, values, attn_bias=bias, scale=scale)
    return heads
