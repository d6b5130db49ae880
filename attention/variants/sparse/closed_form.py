"""Starts an indexer so that its score is the mean of a teacher's logits over the heads, at a low rank."""

import torch
from torch import Tensor, nn

from attention.teacher import Teacher, as_pairs
from attention.variants.conversion import mean_turn

# Two channels of the key hold a constant so much larger than the rest that its norm hardly varies.
BALLAST = 8.0


@torch.no_grad()
def start_indexer(teacher: Teacher, query: nn.Linear, key: nn.Sequential, weight: nn.Linear) -> None:
    """Two index heads give relu(z) - relu(-z). The others keep their drawn queries, and start unweighted."""
    (linear, norm), heads = key, weight.out_features
    assert isinstance(linear, nn.Linear)
    assert isinstance(norm, nn.LayerNorm)
    size = linear.out_features
    queries, keys = _mean_logit(teacher.without_norms(), size // 4, size // 2 - 2)

    # LayerNorm then subtracts nothing, and divides by about the same number for every token.
    balance, constant = -keys.sum(dim=0) / 2, torch.zeros_like(keys[0])
    constant[-1] = BALLAST * (teacher.energy(keys).sum() / 2 + teacher.energy(balance)).sqrt()
    keys = torch.cat([keys, torch.stack([balance + constant, balance - constant])])
    deviation = teacher.energy(keys).mean().sqrt()
    teacher.write(linear, keys)
    norm.weight.fill_(deviation)
    norm.bias.zero_()

    queries, signs = nn.functional.pad(queries, (0, 0, 0, 2)), keys.new_tensor([1, -1])[:heads]
    unit = teacher.energy(queries).mean().sqrt()
    drawn = nn.functional.pad(query.weight.to(keys), (0, 1)).view(heads, size, -1)
    drawn[:2], drawn[:, -2:] = signs[:, None, None] * queries / unit, 0
    teacher.write(query, drawn)
    weight.weight.zero_()
    weight.bias.zero_()[:2] = signs * unit * (heads * size) ** 0.5


def _mean_logit(teacher: Teacher, pairs: int, plain: int) -> tuple[Tensor, Tensor]:
    """Projections for a query and a key, with so many pairs of channels under RoPE and so many without.

    Each of the teacher's pairs joins the index pair of the nearest frequency, as far as the two turn alike
    over the usual distances. What that leaves goes to the plain channels.
    """
    theirs, groups = len(teacher.frequencies), len(teacher.key)
    summed = teacher.query.unflatten(0, (groups, -1)).sum(dim=1) * teacher.scale / len(teacher.query)
    queries, keys = as_pairs(summed, theirs), as_pairs(teacher.key, theirs)
    nearest = (torch.arange(theirs) * pairs / max(theirs, 1) + 0.49).long().clamp(max=pairs - 1)
    whitening = torch.linalg.cholesky(teacher.moments)
    rotated = queries.new_zeros(2, pairs, queries.shape[-1])
    # The logit is the real part of the sum of (turn x query) conj(key).
    rest = [((queries * mean_turn(teacher.frequencies)[:, None]).flatten(0, 1), keys.flatten(0, 1))]
    for pair in nearest.unique().tolist():
        frequency, joining = teacher.frequencies[pair * theirs // pairs], nearest == pair
        turned = queries[:, joining] * mean_turn(teacher.frequencies[joining] - frequency)[:, None]
        one = _low_rank(turned.flatten(0, 1), keys[:, joining].flatten(0, 1), whitening, 1)
        rotated[:, pair] = torch.cat(one)
        rest.append((-one[0] * mean_turn(frequency[None]), one[1]))
    left, right = (
        torch.cat([t.real, t.imag, whole[:, 2 * theirs :].flatten(0, 1)])
        for t, whole in zip(map(torch.cat, zip(*rest, strict=True)), (summed, teacher.key), strict=True)
    )
    right[:, -1] -= right @ teacher.moments[:, -1]  # The mean key adds the same to each of a query's scores.
    found = _low_rank(left, right, whitening, plain)
    query, key = (torch.cat([t.real, t.imag, own]) for t, own in zip(rotated, found, strict=True))
    return query, key


def _low_rank(queries: Tensor, keys: Tensor, whitening: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """So many rows in place of each one's n, with nearly the same sum of query conj(key) on the text."""
    left, right = (torch.linalg.qr((t @ whitening.to(t)).mH).R for t in (queries, keys))
    u, values, vh = torch.linalg.svd(left @ right.mH, full_matrices=False)
    roots = values[:rank].clamp(min=1e-12 * float(values[0]) + 1e-300).sqrt()[:, None]
    found = vh[:rank] @ right @ queries / roots, u[:, :rank].mH @ left @ keys / roots
    return tuple(nn.functional.pad(t, (0, 0, 0, rank - len(t))) for t in found)  # type: ignore[return-value]
