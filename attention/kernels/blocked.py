"""`score_mod`, sinks and other normalisers on any device, a block of queries at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from attention.kernels.interface import Backend
from attention.operations import softmax
from attention.operations.mask import Mask
from attention.operations.softmax import LogitChange, Parts
from attention.precision import at_least_fp32, negligible

# The logits of one block. A CPU is fastest while they stay in its cache, and a GPU with few, large steps.
CPU_BLOCK_VALUES, GPU_BLOCK_VALUES = 2**19, 2**26
FEWEST_QUERIES = 32


class Blocked(Backend):
    """Plain products on each block."""

    tasks = ("score_mod", "weigh")

    def modified(
        self, query: Tensor, keys: Parts, values: Parts, mask: Mask, scale: float, change: LogitChange
    ) -> Tensor:
        batch, length, heads, _ = query.shape
        key_length = keys[0].shape[1]
        block_values = CPU_BLOCK_VALUES if query.is_cpu else GPU_BLOCK_VALUES
        # With few queries the size is left free of the keys' length, or each length would compile again.
        few = length <= FEWEST_QUERIES
        size = FEWEST_QUERIES if few else max(block_values // (batch * heads * key_length), FEWEST_QUERIES)
        if length > size:
            keys, values = _by_head(keys), _by_head(values)

        def attend(block: Tensor, rows: slice, seen: slice) -> Tensor:
            hidden, first = mask.hidden(query, key_length, rows, seen), key_length - length + rows.start
            visible = tuple(part[:, seen] for part in keys)
            weights = block_weights(block, visible, hidden, scale, change, first, seen.start)
            return softmax.mix(weights, tuple(part[:, seen] for part in values))

        return in_blocks(attend, query, key_length, mask, size)


def block_weights(
    query: Tensor,
    keys: Parts,
    hidden: Tensor,
    scale: float,
    change: LogitChange,
    first_query: int,
    first_key: int,
) -> Tensor:
    """The attention weights, in fp32, of the queries and keys that start at these indices."""
    scores = softmax.products(query, keys, scale)
    if change.score_mod is not None:
        scores = softmax.modify(scores, change.score_mod, first_query, first_key)
    if change.weigh is not None:
        return softmax.weighed(scores, hidden, change.weigh)
    weights = softmax.softmax(at_least_fp32(scores).masked_fill(hidden, -torch.inf), change.sinks)
    return functional.threshold(weights, negligible(weights.dtype), 0.0)


def in_blocks(
    attend: Callable[[Tensor, slice, slice], Tensor], query: Tensor, keys: int, mask: Mask, size: int
) -> Tensor:
    """Call `attend` with so many queries at a time, their rows of the mask, and the keys that they may see.

    The backward pass computes each block again, so memory grows with the context and not with its square.
    """
    outputs = []
    for number, block in enumerate(query.split(size, dim=1)):
        rows = slice(number * size, number * size + block.shape[1])
        given = block, rows, mask.columns_for(rows, query.shape[1], keys)
        again = torch.is_grad_enabled()
        outputs.append(checkpoint(attend, *given, use_reentrant=False) if again else attend(*given))
    return torch.cat(outputs, dim=1)


def _by_head(parts: Parts) -> Parts:
    """Store each head as one matrix, so that no block's product has to copy its keys."""
    return tuple(part.transpose(1, 2).contiguous().transpose(1, 2) for part in parts)
