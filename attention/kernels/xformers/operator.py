"""xformers as a custom torch operator, which `torch.compile` does not trace into.

A block-diagonal mask holds Python lists, so a traced call would be compiled again for each batch.
"""

from typing import Any

import torch
from torch import Tensor

from attention.kernels.xformers.library import aligned, document_bias, library
from attention.operations.mask import Mask


@torch.library.custom_op("attnlab::xformers", mutates_args=())
def attend_rows(
    query: Tensor, keys: Tensor, values: Tensor, positions: Tensor | None, window: int | None, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Attend causally, over three tensors `[B, T, H, D]`.

    Returns the heads, each query's logsumexp (flattened), and a CPU flag for whether the logsumexp is valid.
    """
    inputs, bias = _translate((query, keys, values), positions, window)
    heads, logsumexp = library().memory_efficient_attention_forward_requires_grad(*inputs, bias, scale=scale)
    # FlashAttention gives one for each query. CUTLASS pads each document, to a size no graph could know.
    valid = logsumexp.shape == _logsumexp_shape(inputs[0])
    logsumexp = logsumexp.flatten() if valid else logsumexp.new_zeros(query.shape[:-1].numel())
    return heads.contiguous().view(query.shape), logsumexp.contiguous(), torch.tensor(valid, device="cpu")


@torch.library.custom_op("attnlab::xformers_backward", mutates_args=())
def _gradients(
    gradient: Tensor,
    heads: Tensor,
    logsumexp: Tensor,
    valid: Tensor,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor | None,
    window: int | None,
    scale: float,
) -> list[Tensor]:
    (gradient, heads, *inputs), bias = _translate((gradient, heads, query, keys, values), positions, window)
    fmha = library()
    if valid:
        logsumexp = logsumexp.view(_logsumexp_shape(heads))
    else:
        heads, logsumexp = fmha.memory_efficient_attention_forward_requires_grad(*inputs, bias, scale=scale)
    found = fmha.memory_efficient_attention_backward(gradient, heads, logsumexp, *inputs, bias, scale=scale)
    return [t.contiguous().view(query.shape) for t in found]


def _translate(
    tensors: tuple[Tensor, ...], positions: Tensor | None, window: int | None
) -> tuple[list[Tensor], Any]:
    mask, (rows, length) = Mask(positions, window), tensors[0].shape[:2]
    if mask.is_plain(length):
        return [aligned(t) for t in tensors], library().attn_bias.LowerTriangularMask()
    bias = document_bias(tuple(mask.document_lengths(rows, length)), window, tensors[0].device)
    return [aligned(t.flatten(0, 1)[None]) for t in tensors], bias


def _logsumexp_shape(query: Tensor) -> tuple[int, int, int]:
    rows, length, heads, _ = query.shape
    return rows, heads, length


@attend_rows.register_fake
def _trace(query: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    logsumexp = query.new_empty(query.shape[:-1], dtype=torch.float32).flatten()
    return query.new_empty(query.shape), logsumexp, torch.empty((), dtype=torch.bool, device="cpu")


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
