"""Pools each block as it is finished, and caches the result.

Finished blocks end at least `size` tokens apart, wherever documents start. So the one that ends at the time t
has the place t // size to itself, and no shape depends on the documents.
"""

from collections.abc import Callable
from math import ceil

import torch
from torch import Tensor

from attention.cache import Memory, Slot, length_of
from attention.cache.ring import allocate
from attention.cache.store import BLOCK_TIMES
from attention.context import Context
from attention.operations.selection import NEVER, Blocks

Pool = Callable[[Memory], Memory]


def means(blocks: Memory) -> Memory:
    return {name: t.mean(dim=2) for name, t in blocks.items() if t.is_floating_point()}


def own_keys(context: Context, keys: int) -> Tensor:
    """The index of each query's own key, `[B or 1, T]`. Only a lone query's need not be among the last."""
    times, ids = context.kernel.mask.times, context.tokens.ids
    if times is None or ids.shape[1] > 1:
        return torch.arange(keys - ids.shape[1], keys, device=ids.device)[None]
    return (times[1] == times[0]).int().argmax(dim=-1, keepdim=True)


def blocks_of(memory: Memory, context: Context, own: Tensor, size: int, pool: Pool | None) -> Blocks:
    """Without a `pool`, each token is its own block, and nothing more is cached."""
    mask, slot, positions = context.kernel.mask, context.slot, context.tokens.positions
    now = mask.times[0] if mask.times else own if slot is None else slot.step.times[None]
    if pool is None:
        index = torch.arange(1 - length_of(memory), 1, device=own.device)
        times = mask.times[1] if mask.times else now[:, -1:] + index
        return Blocks(memory, 1, times, now, positions, own, length_of(memory), mask)
    length = positions.shape[1]
    first = 0 if slot is None or length == 1 else (slot.step.span - length) % size
    places = now[0, 0] // size + torch.arange(ceil((first + length) / size), device=own.device)
    pooled, times = _finished(memory, positions, now[0, 0], own, places, size, pool)
    if slot is not None:
        pooled = _cached(slot, pooled | {BLOCK_TIMES: times}, places, size)
        times = pooled.pop(BLOCK_TIMES)
    return Blocks(pooled, size, times, now, positions, own, length_of(memory), mask)


def _finished(
    memory: Memory, positions: Tensor, start: Tensor, own: Tensor, places: Tensor, size: int, pool: Pool
) -> tuple[Memory, Tensor]:
    """For each of these places, the block that one of the new tokens finishes, and its time."""
    within = torch.arange(size, device=own.device)
    new = places[:, None] * size + within - start
    is_end = positions[:, new.clamp(0, positions.shape[1] - 1)] % size == size - 1
    is_end &= (new >= 0) & (new < positions.shape[1]) & (start + new >= size - 1)
    found, ends = is_end.any(dim=-1), (is_end * new).sum(dim=-1)
    index = ((own[:, :1] + ends)[..., None] + within + 1 - size) % length_of(memory)
    rows = torch.arange(len(positions), device=own.device)[:, None, None]
    pooled = pool({name: t[rows, index] for name, t in memory.items()})
    if not isinstance(pooled, dict) or any(t.shape[:2] != found.shape for t in pooled.values()):
        raise ValueError(f"`pool` must give a dict of [B, N, ...], which is {list(found.shape)} here.")
    return {name: t.where(_along(found, t), 0) for name, t in pooled.items()}, (start + ends).where(
        found, NEVER
    )


def _cached(slot: Slot, new: Memory, places: Tensor, size: int) -> Memory:
    """A block from this pass's time on is left over from a pass that was undone, so it is overwritten."""
    held, step = slot.store.blocks, slot.step
    if not held:
        held.update({name: allocate(t, ceil(step.capacity / size)) for name, t in new.items()})
        held[BLOCK_TIMES].fill_(NEVER)
    stays = held[BLOCK_TIMES][:, places] < step.times[0]
    for name, t in new.items():
        held[name].index_copy_(
            1, places, held[name][:, places].where(_along(stays, t), t.to(held[name].dtype))
        )
    found = {name: t[:, : -(-step.span // size)] for name, t in held.items()}
    return {name: t.clone() for name, t in found.items()} if torch.is_grad_enabled() else found


def _along(chosen: Tensor, t: Tensor) -> Tensor:
    return chosen.view(*chosen.shape, *[1] * (t.ndim - 2))
