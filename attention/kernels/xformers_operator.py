"""xformers over whole rows as one torch operator, which `torch.compile` does not look into.

A block-diagonal mask holds Python lists, so a traced call would be compiled again for each batch.
"""

from typing import Any

import torch
from torch import Tensor

from attention.kernels.mask import Mask
from attention.kernels.xformers_library import document_bias, library, plain_layout


@torch.library.custom_op("attnlab::xformers", mutates_args=())
def attend_rows(
    query: Tensor, keys: Tensor, values: Tensor, positions: Tensor | None, window: int | None, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Attend causally, over three tensors `[B, T, H, D]`.

    Returns the heads, the flat log-sum-exp of each query's logits, and on the host whether that is filled in.
    """
    inputs, bias = _translate((query, keys, values), positions, window)
    heads, sums = library().memory_efficient_attention_forward_requires_grad(*inputs, bias, scale=scale)
    # FlashAttention gives one for each query. CUTLASS pads each document, to a size no graph could know.
    kept = sums.shape == _shape_of_sums(inputs[0])
    sums = sums.flatten() if kept else sums.new_zeros(query.shape[:-1].numel())
    return heads.contiguous().view(query.shape), sums.contiguous(), torch.tensor(kept, device="cpu")


@torch.library.custom_op("attnlab::xformers_backward", mutates_args=())
def _gradients(
    gradient: Tensor,
    heads: Tensor,
    sums: Tensor,
    kept: Tensor,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor | None,
    window: int | None,
    scale: float,
) -> list[Tensor]:
    (gradient, heads, *inputs), bias = _translate((gradient, heads, query, keys, values), positions, window)
    if kept:
        sums = sums.view(_shape_of_sums(heads))
    else:
        heads, sums = library().memory_efficient_attention_forward_requires_grad(*inputs, bias, scale=scale)
    found = library().memory_efficient_attention_backward(gradient, heads, sums, *inputs, bias, scale=scale)
    return [t.contiguous().view(query.shape) for t in found]


def _translate(
    tensors: tuple[Tensor, ...], positions: Tensor | None, window: int | None
) -> tuple[list[Tensor], Any]:
    mask, (rows, length) = Mask(positions, window), tensors[0].shape[:2]
    if mask.is_plain(length):
        return [plain_layout(t) for t in tensors], library().attn_bias.LowerTriangularMask()
    bias = document_bias(tuple(mask.document_lengths(rows, length)), window, tensors[0].device)
    return [plain_layout(t.flatten(0, 1)[None]) for t in tensors], bias


def _shape_of_sums(query: Tensor) -> tuple[int, int, int]:
    rows, length, heads, _ = query.shape
    return rows, heads, length


@attend_rows.register_fake
def _trace(query: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    sums = query.new_empty(query.shape[:-1], dtype=torch.float32).flatten()
    return query.new_empty(query.shape), sums, torch.empty((), dtype=torch.bool, device="cpu")


@_gradients.register_fake
def _trace_gradients(gradient: Tensor, *_: Any) -> list[Tensor]:
    return [gradient.new_empty(gradient.shape) for _ in range(3)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.window, ctx.scale = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output, *tensors)


def _backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(gradient, *ctx.saved_tensors, ctx.window, ctx.scale), None, None, None


attend_rows.register_autograd(_backward, setup_context=_save)
