"""Shares work on whole matrices among the ranks, so that each matrix is worked on by one of them."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor

from lightning_modules.distributed.shards import local


def by_owners(function: Callable[[Tensor], Tensor], matrices: Sequence[Tensor], first: int) -> list[Tensor]:
    """This rank's part of `function` of each matrix. Every rank must call it.

    Args:
        function: Takes a stack of whole matrices, and keeps its shape.
        matrices: Of one shape. Either FSDP's shards, or equal on all ranks.
        first: The owner of the first. The next rank owns the next, and so on around.
    """
    like = matrices[0]
    group = like.device_mesh.get_group() if isinstance(like, DTensor) else None
    rank, ranks = distributed.get_rank(group), distributed.get_world_size(group)
    places = [((first + number) % ranks, number // ranks) for number in range(len(matrices))]
    own = [matrix for matrix, (owner, _) in zip(matrices, places, strict=True) if owner == rank]
    slots = math.ceil(len(matrices) / ranks)
    if group is None:
        results = like.new_zeros(ranks, slots, *like.shape)
        mine = torch.zeros_like(results[0])
        if own:
            mine[: len(own)] = function(torch.stack(own))
        distributed.all_gather(list(results.unbind()), mine)
        return [results[place] for place in places]

    # FSDP cuts the rows into equal shards, of which the last may be short or empty.
    rows, shard = like.shape[0], len(local(like))
    sent = local(like).new_zeros(ranks, slots, math.ceil(rows / ranks), *like.shape[1:])
    for matrix, place in zip(matrices, places, strict=True):
        sent[place][:shard] = local(matrix)
    whole = _exchange(sent, group).transpose(0, 1).flatten(1, 2)
    if own:
        whole[: len(own), :rows] = function(whole[: len(own), :rows])
    results = _exchange(torch.unflatten(whole, 1, (ranks, -1)).transpose(0, 1).contiguous(), group)
    return [results[place][:shard] for place in places]


def _exchange(parts: Tensor, group: distributed.ProcessGroup) -> Tensor:
    """Part n goes to rank n, and part n of the result came from it."""
    received = torch.empty_like(parts)
    distributed.all_to_all_single(received, parts, group=group)
    return received
