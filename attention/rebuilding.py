"""A decoding step for attentions that rebuild their keys, in which the whole keys never exist."""

from collections.abc import Callable

import torch
from torch import Tensor

from attention.cache import Memory, length_of
from attention.kernels import Kernel, Parts
from attention.kernels.kernel import as_parts, serving
from attention.operations import softmax
from attention.precision import at_least_fp32, compute_dtype
from attention.tokens import Tokens

Expand = Callable[[Memory, Tokens], tuple[Tensor | Parts, Tensor | Parts]]


def decode_in_blocks(query: Tensor, memory: Memory, tokens: Tokens, kernel: Kernel, expand: Expand) -> Tensor:
    """`kernel(query, *expand(memory, tokens))`, for an `expand` that takes each token by itself.

    Each block of the cache gets a softmax of its own, and then counts by its share of the whole one.
    """
    length = length_of(memory)
    plain = query.shape[1] == 1 and kernel.change is None and kernel.edits is None and kernel.chosen is None
    size = serving(kernel.backend, "softmax").keys_at_once(query, length) if plain else length
    if size >= length:
        return kernel(query, *expand(memory, tokens))
    dtype = compute_dtype(query)
    query, hidden = (
        query.to(dtype),
        None if kernel.mask.is_plain(length) else kernel.mask.hidden(query, length),
    )

    def attend(start: int) -> tuple[Tensor, Tensor]:
        block = slice(start, start + size)
        keys, values = expand(
            {name: t[:, block] for name, t in memory.items()}, tokens.between(start, start + size)
        )
        logits = at_least_fp32(softmax.products(query, as_parts(keys, dtype), kernel.scale))
        if hidden is not None:  # Not -inf, which gives NaN in a block that is hidden whole.
            logits = logits.masked_fill(hidden[..., block], torch.finfo(logits.dtype).min)
        return softmax.mix(logits.softmax(dim=-1), as_parts(values, dtype)), logits.logsumexp(dim=-1).mT

    heads, totals = map(torch.stack, zip(*map(attend, range(0, length, size)), strict=True))
    return (heads * totals.softmax(dim=0)[..., None]).sum(dim=0).to(dtype)
