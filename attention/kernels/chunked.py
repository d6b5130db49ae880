"""A recurrence as matrix products inside chunks of tokens, with the state carried between the chunks.

This is the form of Yang et al. (arXiv 2312.06635, and 2406.06484 for the delta rule). In a chunk that starts
from the state S, let g_i be the sum of the log decays up to token i. Then:

    <a, b>_ij = a_i . exp(g_i - g_j) b_j
    u_i = beta_i (v_i - S^T exp(g_i) k_i - sum_{j < i} <k, k>_ij u_j)      a triangular system
    o_i = S^T exp(g_i) q_i + sum_{j <= i} <q, k>_ij u_j
    S  <- exp(g_last) S + sum_j exp(g_last - g_j) k_j u_j^T

The general form writes v_i under k_i, and under b_i what a_i reads from the state before it:

    u_i = S^T exp(g_{i-1}) a_i + sum_{j < i} (<a, b>_{i-1,j} u_j + <a, k>_{i-1,j} v_j)
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from attention.kernels.interface import Backend
from attention.operations.mask import Mask
from attention.operations.recurrence import Updates, reference
from attention.precision import negligible, without_autocast

# Tokens in a chunk: powers of two. A decay for each channel costs one product for each halving.
CHUNK, CHUNK_PER_CHANNEL = 64, 32
FEWEST_TOKENS = 2
# A log decay that leaves nothing of the state, even in fp64. Unlike -inf, its sums can be subtracted.
FORGET = -1000.0


class Chunked(Backend):
    """Runs on any device, in fp32. A decoding step, with its sub-steps, takes the reference."""

    tasks = ("recurrence",)

    def recurrent(
        self, query: Tensor, updates: Updates, mask: Mask, scale: float, state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        rows, length, heads, key_size = query.shape
        if length <= FEWEST_TOKENS:
            return reference(query, updates, mask, scale, state)
        log_decay = _with_resets(updates, mask)
        size = min(CHUNK if log_decay.shape[-1] == 1 else CHUNK_PER_CHANNEL, 2 ** (length - 1).bit_length())
        dtype = torch.promote_types(query.dtype, torch.float32)
        q, k, v = (_in_chunks(t.to(dtype), size) for t in (query * scale, updates.keys, updates.values))
        # In fp64, since the difference of two large sums would lose a weak decay that follows a strong one.
        g = _in_chunks(log_decay.double(), size).cumsum(dim=-2)
        if state is None:
            state = q.new_zeros(rows, heads, key_size, v.shape[-1])

        with without_autocast(query):
            since_start, until_end = _exp(g, dtype), _exp(g[..., -1:, :] - g, dtype)
            if updates.a is not None and updates.b is not None:
                a = updates.a if mask.positions is None else updates.a * (mask.positions > 0)[..., None, None]
                a, b = (_in_chunks(t.to(dtype), size) for t in (a, updates.b))
                query_key, u, predicting = _general(q, k, v, a, b, g)
                k, until_end = torch.cat([b, k], dim=-2), torch.cat([until_end] * 2, dim=-2)
            elif updates.beta is None:
                (query_key,) = _decayed_products([q], k, g)
                u, predicting = v, None
            else:
                beta = _in_chunks(updates.beta.to(dtype), size)
                query_key, key_key = _decayed_products([q, k], k, g)
                solved = _solution(beta * key_key) * beta.mT
                u, predicting = solved @ v, solved @ (k * since_start)
            states, u, state = _scan(state, since_start[..., -1, :, None], k * until_end, u, predicting)
            outputs = (q * since_start) @ states + query_key @ u
        return outputs.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length], state


def _general(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, g: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For the writes under b and then those under k: the queries' products, the values and predictors."""

    def later(t: Tensor) -> Tensor:
        return functional.pad(t[..., :-1, :], (0, 0, 1, 0))

    following = functional.pad(a[..., 1:, :], (0, 0, 0, 1))
    (query_b, a_b), (query_k, a_k) = (_decayed_products([q, following], one, g) for one in (b, k))
    solved = _solution(-later(a_b))
    u, predicting = solved @ (later(a_k) @ v), -solved @ (a * _exp(later(g), a.dtype))
    return (
        torch.cat([query_b, query_k], dim=-1),
        torch.cat([u, v], dim=-2),
        functional.pad(predicting, (0, 0, 0, k.shape[-2])),
    )


def _with_resets(updates: Updates, mask: Mask) -> Tensor:
    """The log decay, which forgets everything at the start of a document."""
    log_decay = updates.log_decay
    if log_decay is None:
        log_decay = updates.keys.new_zeros(*updates.keys.shape[:2], 1, 1)
    if mask.positions is not None:
        log_decay = log_decay.masked_fill(mask.positions[:, :, None, None] == 0, FORGET)
    return log_decay.clamp(min=FORGET)


def _in_chunks(t: Tensor, size: int) -> Tensor:
    """`[B, T, H, D]` to `[chunks, B, H, size, D]`. The padding is zero, which leaves the state as it is."""
    if padding := -t.shape[1] % size:
        t = functional.pad(t, (0, 0, 0, 0, 0, padding))
    return torch.unflatten(t, 1, (-1, size)).permute(1, 0, 3, 2, 4).contiguous()


def _exp(t: Tensor, dtype: torch.dtype) -> Tensor:
    """The exponential in this dtype, and exactly zero where it is negligible."""
    least = negligible(dtype)
    return functional.threshold(t.to(dtype).clamp(min=math.log(least) - 1).exp(), least, 0.0)


def _decayed_products(lefts: list[Tensor], k: Tensor, g: Tensor) -> list[Tensor]:
    """<left, k>_ij for j <= i, and zero elsewhere. No exponent is positive, so nothing can overflow."""
    index = torch.arange(k.shape[-2], device=k.device)
    if g.shape[-1] == 1:
        decay = _exp((g - g.mT).to(k.dtype).masked_fill(index[:, None] < index, FORGET), k.dtype)
        return [(left @ k.mT) * decay for left in lefts]

    # Each pair lies in the two halves of exactly one block of 2, 4, 8... tokens. Its decay is then the
    # product of one factor up to the middle of that block and one from there on.
    totals = [torch.diag_embed((left * k).sum(dim=-1)) for left in lefts]
    for half in (2**level for level in range(len(index).bit_length() - 1)):
        blocks, which = torch.unflatten(g, -2, (-1, 2 * half)), index // half
        in_second = which[:, None] % 2 == 1
        from_middle = (blocks - blocks[..., half - 1 : half, :]).flatten(-3, -2).to(k.dtype)
        factor = _exp(from_middle * torch.where(in_second, 1, -1), k.dtype)
        pairs, right = (in_second & (which[:, None] == which + 1)).to(k.dtype), (k * factor).mT
        totals = [
            torch.addcmul(total, (left * factor) @ right, pairs)
            for total, left in zip(totals, lefts, strict=True)
        ]
    return totals


def _solution(system: Tensor) -> Tensor:
    """The inverse of the identity plus what `system` has below its diagonal."""
    identity = torch.eye(system.shape[-1], dtype=system.dtype, device=system.device)
    inverse: Tensor = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
    return inverse


def _scan(
    state: Tensor, decays: Tensor, keys: Tensor, values: Tensor, predicting: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Go through the chunks. Returns the state before each, the updates u, and the last state."""
    states, updates = [], []
    # `unbind`, since each indexed chunk would get a gradient as large as the whole tensor.
    predictors = [None] * len(keys) if predicting is None else predicting.unbind()
    for decay, key, u, predictor in zip(
        decays.unbind(), keys.unbind(), values.unbind(), predictors, strict=True
    ):
        states.append(state)
        updates.append(u if predictor is None else u - predictor @ state)
        state = torch.addcmul(key.mT @ updates[-1], decay, state)
    return torch.stack(states), torch.stack(updates), state
