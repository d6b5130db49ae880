"""Closed forms that merge a teacher's key and value heads. The variants' `start_from` methods use them."""

import torch
from torch import Tensor

from attention.teacher import Teacher, as_channels, as_pairs, principal_directions

# Attention is taken to fall as 1 / distance, up to this many tokens.
TYPICAL_DISTANCE = 256


def merged_values(teacher: Teacher, groups: int) -> tuple[Tensor, Tensor]:
    """One value head for each group, and the output projection that reads each head's values from it."""
    teacher = teacher.for_each_query_head()
    up, down = _merged(teacher, teacher.value, teacher.value_metric(), groups)
    return down, teacher.out @ up


def merged_keys(teacher: Teacher, groups: int) -> tuple[Tensor, Tensor]:
    """One key head for each group, and the queries to go with it.

    RoPE commutes only with a complex factor on each pair of channels. So each head's pair becomes a multiple
    of its group's, and the head's query takes on that factor. Channels without RoPE merge as values do.
    """
    teacher, pairs = teacher.for_each_query_head(), len(teacher.frequencies)
    metric, rest = teacher.key_metric(), slice(2 * pairs, None)
    weights = metric.diagonal(dim1=1, dim2=2)[:, :pairs]
    by_group = (t.unflatten(0, (groups, -1)).transpose(1, 2) for t in (as_pairs(teacher.key, pairs), weights))
    factors, shared = common_pair(teacher, *by_group)
    factors = factors.transpose(1, 2).flatten(0, 1)
    keys, queries = (
        [as_channels(shared)],
        [as_channels(as_pairs(teacher.query, pairs) * factors.conj()[..., None])],
    )
    if 2 * pairs < teacher.key.shape[1]:
        up, down = _merged(teacher, teacher.key[:, rest], metric[:, rest, rest], groups)
        keys.append(down)
        queries.append(up.mT @ teacher.query[:, rest])
    return torch.cat(keys, dim=1), torch.cat(queries, dim=1)


def common_pair(teacher: Teacher, keys: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """For complex keys `[..., n, width + 1]`, factors `[..., n]` and one key whose multiples are nearest."""
    weighted = keys * weights[..., None]
    direction = principal_directions(weighted @ teacher.moments.to(keys) @ weighted.mH, 1)
    factors = direction[..., 0] / weights
    size = factors.abs().square().mean(dim=-1, keepdim=True).sqrt()
    return factors / size, (direction.mH @ weighted)[..., 0, :] * size


def _merged(teacher: Teacher, heads: Tensor, metric: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Maps `[H, D, D]` from each group's head `[groups, D, width + 1]` back to its members."""
    count, size, columns = heads.shape
    metrics = torch.stack([torch.block_diag(*group) for group in metric.unflatten(0, (groups, -1))])
    up, down = teacher.factorize(heads.reshape(groups, -1, columns), metrics, size)
    return up.reshape(count, size, size), down


def shared_rotary_key(teacher: Teacher, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """TransMLA's split (Meng et al., arXiv 2502.07864) of the keys into a rotary key of this size and a rest.

    Each of the teacher's pairs joins the rotary pair of the nearest frequency, which becomes their first
    principal component. Returns the rotary key, each head's rotary query, and the keys' rest without RoPE.
    """
    pairs, own, group = len(teacher.frequencies), size // 2, len(teacher.query) // len(teacher.key)
    keys, queries = as_pairs(teacher.key, pairs), as_pairs(teacher.query, pairs)
    weights = teacher.key_metric().diagonal(dim1=1, dim2=2)[:, :pairs]
    nearest = (torch.arange(pairs) * own / max(pairs, 1) + 0.49).long().clamp(max=own - 1)
    key, query = keys.new_zeros(1, own, keys.shape[-1]), keys.new_zeros(len(queries), own, keys.shape[-1])
    for pair in nearest.unique().tolist():
        joining = nearest == pair
        factors, key[0, pair] = common_pair(
            teacher, keys[:, joining].flatten(0, 1), weights[:, joining].flatten()
        )
        factors = factors.view(len(keys), -1, 1)
        query[:, pair] = (queries[:, joining] * factors.repeat_interleave(group, dim=0).conj()).sum(dim=1)
        keys[:, joining] -= factors * key[0, pair]
    # Without RoPE, the rest is best turned by RoPE's mean turn, in which fast pairs cancel out.
    turn = mean_turn(-teacher.frequencies)
    rest = torch.cat([as_channels(keys * turn[:, None]), teacher.key[:, 2 * pairs :]], dim=1)
    return as_channels(key)[0], as_channels(query), rest


def mean_turn(frequencies: Tensor) -> Tensor:
    """The mean of exp(i frequency distance) over the distances that attention falls on."""
    distances = torch.arange(TYPICAL_DISTANCE).to(frequencies)[:, None]
    share = 1 / (1 + distances)
    return (share * torch.exp(1j * distances * frequencies)).sum(dim=0) / share.sum()
