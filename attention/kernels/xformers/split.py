"""A decoding step through xformers' `triton_splitk`, which gives parts of the keys to different processors.

SDPA gives each KV head of each row to one, which leaves most of a GPU idle for exactly the small caches.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attention.kernels.interface import Backend
from attention.kernels.xformers.backend import XFormers
from attention.kernels.xformers.library import aligned, library
from attention.operations.mask import Mask
from attention.operations.softmax import Parts, reference

# The kernel is built for each batch size and number of keys, which pays only for a long cache.
FEWEST_KEYS = 1024
NARROWEST_HEAD, WIDEST_HEAD = 16, 512
# Enough parts for a few on each processor of a large GPU, but none too short to be worth its launch.
WANTED_PARTS, SHORTEST_PART, MOST_SPLITS = 512, 128, 64


class SplitKeys(XFormers):
    """Takes the static steps of a 16-bit model."""

    static_from = FEWEST_KEYS

    def when_compiled(self) -> Backend:
        return self

    def __call__(self, query: Tensor, keys: Parts, values: Parts, mask: Mask, scale: float) -> Tensor:
        (rows, count, heads, size), (_, length, groups, _) = query.shape, keys[0].shape
        if count > 1 or not mask.fixed_shapes or length < FEWEST_KEYS or torch.is_grad_enabled():
            return super().__call__(query, keys, values, mask, scale)
        alike = [t.shape[2:] for t in (*keys, *values)] == [(groups, size)] * 2
        if not alike or size % 8 or not NARROWEST_HEAD <= size <= WIDEST_HEAD or query.itemsize != 2:
            return reference(query, keys, values, mask, scale)  # Plain products spread over the keys too.
        # A group's query heads pass as a sequence, so that its KV head is read once.
        bias = mask.bias(query, length).expand(rows, heads, 1, length).reshape(rows, groups, -1, length)
        found: Tensor = _step(query.reshape(rows, groups, -1, size), keys[0], values[0], bias, scale)
        return found.view(query.shape)


@torch.library.custom_op("attnlab::split_keys", mutates_args=())
def _step(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float) -> Tensor:
    """Queries `[B, G, M, D]` over keys and values `[B, S, G, D]`, under a bias `[B, G, M, S]`."""
    keys, values, size = aligned(keys), aligned(values), query.shape[-1]
    if (wide := 2 ** (size - 1).bit_length()) == size:
        return _attend(query, keys, values, bias, scale)[0].contiguous()
    # The kernel's heads are a power of two wide. It reads on into the next token, where the query is 0.
    shape = len(keys), keys.shape[1] - 1, keys.shape[2], wide
    widened = (t.as_strided(shape, t.stride()) for t in (keys, values))
    heads, total = _attend(
        functional.pad(query, (0, wide - size)), next(widened), next(widened), bias[..., :-1], scale
    )
    # The last token has no next one, so it joins here.
    logit = scale * (query.float() * keys[:, -1, :, None]).sum(dim=-1) + bias[..., -1]
    share = (logit - total.float()).sigmoid()[..., None]
    return (
        torch.lerp(heads[..., :size].float(), values[:, -1, :, None].float(), share)
        .to(query.dtype)
        .contiguous()
    )


@_step.register_fake
def _trace(query: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape)


def _attend(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The heads, and each one's logsumexp, `[B, G, M]`."""
    rows, length, groups, _ = keys.shape
    splits = max(min(WANTED_PARTS // (rows * groups), length // SHORTEST_PART, MOST_SPLITS), 1)
    inputs = library().Inputs(aligned(query.transpose(1, 2)), keys, values, bias, scale=scale)
    heads, context = _operator(splits).apply(inputs, needs_gradient=True)
    return heads.transpose(1, 2), context.lse


@cache
def _operator(splits: int) -> Any:
    """xformers splits nothing under a tensor bias unless it is told to. The self-test covers that it may."""
    return type("SplitKeys", (library().triton_splitk.FwOp,), {"SPLIT_K": splits})
