"""Softmax attention and its other normalisers, in plain products that materialise the weights."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from attention.operations.edits import Site
from attention.operations.mask import Mask
from attention.precision import at_least_fp32, without_autocast

Parts = tuple[Tensor, ...]
"""Keys or values split along their last axis. Each part is `[B, S, G, D]`, with its own head count G."""

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
"""`f(score, batch, head, query, key)`, as in FlexAttention. `query` and `key` index the S keys."""


class Forgetting:
    """The `score_mod` that adds the `log_forget`, `[B, S, H]`, of each token after the key up to the query.

    A backend may know it by its class, and have a kernel for it.
    """

    def __init__(self, log_forget: Tensor) -> None:
        self.log_forget, self._sums = log_forget, at_least_fp32(log_forget).cumsum(dim=1)
        self._key_sums = (
            self._sums.clone()
        )  # FlexAttention has no gradient for a tensor that is indexed twice.

    def __call__(self, score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score + (self._sums[batch, query, head] - self._key_sums[batch, key, head])


@dataclass(frozen=True, eq=False)
class LogitChange:
    """How an attention gets from its scaled logits to its weights, beyond a plain softmax.

    Attributes:
        sinks: `[H]`: one more logit in each softmax, with no value behind it.
        weigh: `Attention.weigh`, which takes the place of the softmax.
    """

    score_mod: ScoreMod | None = None
    sinks: Tensor | None = None
    weigh: Callable[[Tensor, Tensor], Tensor] | None = None


def reference(
    query: Tensor,
    keys: Parts,
    values: Parts,
    mask: Mask,
    scale: float,
    change: LogitChange = LogitChange(),
    edit: Callable[[Site, Tensor], Tensor] = lambda site, t: t,
) -> Tensor:
    """It runs on any device and in any dtype, and copies neither shared heads nor separate parts."""
    length = keys[0].shape[1]
    bias, logits = mask.bias(query, length), products(query, keys, scale)
    if change.score_mod is None:
        logits = logits + bias
    else:  # Not a sum: a hidden pair's score may be infinite.
        logits = modify(logits, change.score_mod, length - query.shape[1], 0)
        logits = logits.masked_fill(bias.isinf(), -torch.inf)
    logits = edit("logits", logits)
    weights = weighed(logits, bias.isinf(), change.weigh) if change.weigh else softmax(logits, change.sinks)
    return mix(edit("used_weights", edit("weights", weights)), values)


def products(query: Tensor, keys: Parts, scale: float) -> Tensor:
    """The scaled product of each query with each key, `[B, H, T, S]`."""
    pieces = (query * scale).transpose(1, 2).split([part.shape[-1] for part in keys], dim=-1)
    first, *others = (
        _grouped_product(piece, part.permute(0, 2, 3, 1)) for piece, part in zip(pieces, keys, strict=True)
    )
    return sum(others, first)


def modify(scores: Tensor, score_mod: ScoreMod, first_query: int, first_key: int) -> Tensor:
    """Apply `score_mod`, in fp32, to a block of scores that starts at these indices."""
    rows, heads, queries, keys = (torch.arange(size, device=scores.device) for size in scores.shape)
    indices = (
        rows[:, None, None, None],
        heads[:, None, None],
        first_query + queries[:, None],
        first_key + keys,
    )
    with without_autocast(scores):
        return score_mod(at_least_fp32(scores), *indices).expand_as(scores)


def softmax(logits: Tensor, sinks: Tensor | None = None) -> Tensor:
    """The attention weights. With sinks they add up to less than 1."""
    dtype = torch.promote_types(logits.dtype, torch.float32)
    if sinks is None:
        return logits.softmax(dim=-1, dtype=dtype).to(logits.dtype)
    column = sinks.to(dtype)[:, None, None].expand(*logits.shape[:3], 1)
    return torch.cat([logits.to(dtype), column], dim=-1).softmax(dim=-1)[..., :-1].to(logits.dtype)


def weighed(logits: Tensor, hidden: Tensor, weigh: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The weights of another normaliser, in fp32."""
    logits = at_least_fp32(logits)
    with without_autocast(logits):  # Not -inf, which would give a learned factor on it the gradient NaN.
        weights = weigh(logits.masked_fill(hidden, torch.finfo(logits.dtype).min), ~hidden)
    if weights.shape != logits.shape:
        raise ValueError(f"`weigh` gave {list(weights.shape)} for the logits {list(logits.shape)}.")
    return weights.masked_fill(hidden, 0)


def mix(weights: Tensor, values: Parts) -> Tensor:
    """Apply the attention weights `[B, H, T, S]` to the values, giving `[B, T, H, Dv]`."""
    weights = weights.to(values[0].dtype)
    mixed = [_grouped_product(weights, part.transpose(1, 2)).transpose(1, 2) for part in values]
    return torch.cat(mixed, dim=-1)


def _grouped_product(left: Tensor, right: Tensor) -> Tensor:
    """`[B, H, T, X]` times `[B, G, X, Y]`: a group's heads become more rows, so `right` is not repeated."""
    batch, heads, length, inner = left.shape
    groups = right.shape[1]
    rows = left.reshape(batch, groups, heads // groups * length, inner)
    return (rows @ right).view(batch, heads, length, right.shape[-1])
