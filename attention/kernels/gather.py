"""A selection on any device. One query gathers its keys, and many go through masked products."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from attention.kernels.blocked import FEWEST_QUERIES, Blocked, block_weights, in_blocks
from attention.kernels.fused import join
from attention.kernels.interface import Backend
from attention.kernels.sdpa import CPU_PAIRS, GPU_PAIRS, SDPA
from attention.operations import softmax
from attention.operations.mask import Mask
from attention.operations.selection import Blocks, Chosen, for_heads
from attention.operations.softmax import LogitChange, Parts


class Gather(Backend):
    """Gathering for each of many queries would move more bytes than the products that it saves."""

    tasks = ("selection",)

    def selected(
        self,
        query: Tensor,
        keys: Parts,
        values: Parts,
        mask: Mask,
        scale: float,
        change: LogitChange | None,
        chosen: Chosen,
    ) -> Tensor:
        (rows, count, heads, size), length = query.shape, keys[0].shape[1]
        if count == 1 and len(mask.rules) == 0 and length == chosen.keys:
            return _step(query, keys, values, mask, scale, change or LogitChange(), chosen)
        mask, value_size = chosen.narrow(mask), sum([part.shape[-1] for part in values])
        if change is not None:
            return Blocked().modified(query, keys, values, mask, scale, change)
        groups, size = math.lcm(*[part.shape[2] for part in (*keys, *values)]), max(size, value_size)
        whole_keys, whole_values = join(keys, groups, size), join(values, groups, size)

        def attend(block: Tensor, part: slice, seen: slice) -> Tensor:
            visible = ~mask.hidden(query, length, part, seen)
            return SDPA().biased(block, whole_keys[:, seen], whole_values[:, seen], visible, scale)

        pairs = rows * (1 if chosen.starts.shape[1] == 1 else heads) * length
        most = max((CPU_PAIRS if query.is_cpu else GPU_PAIRS) // pairs, FEWEST_QUERIES)
        padded = join((query,), heads, size)
        if count <= most:
            return attend(padded, slice(0, count), slice(0, length))[..., :value_size]
        return in_blocks(attend, padded, length, mask, most)[..., :value_size]


def _step(
    query: Tensor, keys: Parts, values: Parts, mask: Mask, scale: float, change: LogitChange, chosen: Chosen
) -> Tensor:
    heads, length = query.shape[2], chosen.keys
    if change.weigh is not None:  # It takes its keys in order.
        chosen = replace(chosen, starts=chosen.starts.sort(dim=-1).values)
    index, real = chosen.tokens()
    if not mask.is_plain(length):
        real = real & (mask.bias(query, length).expand(*index.shape[:3], -1).gather(-1, index) == 0)
    if (score_mod := change.score_mod) is not None:
        places = index[:, :, 0].repeat_interleave(heads // index.shape[1], dim=1)
        change = replace(change, score_mod=lambda s, b, h, q, k: score_mod(s, b, h, q, places[b, h, k]))
    few_keys = tuple(_taken(part, index[:, :, 0]) for part in keys)
    same = len(keys) == len(values) == 1 and keys[0] is values[0]
    few_values = few_keys if same else tuple(_taken(part, index[:, :, 0]) for part in values)
    weights = block_weights(query, few_keys, ~for_heads(real, heads), scale, change, length - 1, 0)
    return softmax.mix(weights, few_values)


def _taken(t: Tensor, index: Tensor) -> Tensor:
    """`[B, S, G, D]` at the indices `[B, G', K]`, with a head for each pair of G and G' that is in use."""
    heads = math.lcm(t.shape[2], index.shape[1])
    wanted = for_heads(index, heads).expand(len(t), heads, -1).reshape(len(t), t.shape[2], -1)
    if t.is_cpu and not torch.compiler.is_compiling():  # It copies whole rows, several times as fast.
        pairs = zip([one for row in t for one in row.unbind(1)], wanted.flatten(0, 1), strict=True)
        found = torch.cat([one.index_select(0, places) for one, places in pairs])
    else:
        found = t.transpose(1, 2).gather(2, wanted[..., None].expand(-1, -1, -1, t.shape[3]))
    return found.reshape(len(t), heads, -1, t.shape[3]).transpose(1, 2)


def over_blocks(
    query: Tensor, keys: Parts, values: Parts, blocks: Blocks, mask: Mask, scale: float
) -> Tensor:
    """Softmax attention over the finished blocks of each query's document. Zero where there is none."""

    def attend(block: Tensor, rows: slice, seen: slice) -> Tensor:
        ages, visible = blocks.ages(rows)
        visible = visible & ~blocks.knocked_out(query, rows, ages) if len(mask.rules) > 0 else visible
        hidden = ~visible & visible.any(dim=-1, keepdim=True)
        return softmax.mix(block_weights(block, keys, hidden, scale, LogitChange(), 0, 0) * visible, values)

    most = Gather().queries_at_once(query, keys[0].shape[1])
    if query.shape[1] <= most or query.is_meta:
        return attend(query, slice(None), slice(None))
    return in_blocks(attend, query, query.shape[1], mask, most)
