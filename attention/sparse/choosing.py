"""Scores the blocks, chooses the best, and gives the indexer's loss, for some queries at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from attention.cache import Memory
from attention.kernels import Kernel, LogitChange
from attention.kernels.blocked import block_weights
from attention.kernels.kernel import as_parts, serving
from attention.operations.mask import ALL
from attention.operations.selection import NO_BLOCK, Blocks, Chosen, for_heads
from attention.precision import at_least_fp32, compute_dtype
from attention.sparse.selection import Selection
from attention.tokens import Tokens

# A rank holds a score's leading bits, and below them the block's age.
AGE_BITS, SCORE_BITS = 27, 35
UNSEEN = -(2**63)


@dataclass(frozen=True, eq=False)
class Choosing:
    """One layer's choice in one pass. Its tensors have no gradient but the indexer's.

    Attributes:
        of_tokens: The blocks are the tokens of the memory, in its order.
        dense: Every block is chosen.
        keys: The attention's own, if the indexer is to learn its weights.
    """

    selection: Selection
    select: Callable[[Tensor, Tensor, Memory, Tokens], Tensor]
    x: Tensor
    query: Tensor
    tokens: Tokens
    kernel: Kernel
    blocks: Blocks
    own: Tensor
    length: int
    of_tokens: bool
    dense: bool
    keys: Tensor | None

    def run(self) -> tuple[Tensor, Tensor]:
        """`Chosen.starts`, and each query's loss, `[B, T]`."""
        count = self.query.shape[1]
        size = serving(self.kernel.backend, "selection").queries_at_once(self.query, self.length)
        if count <= size:
            return self._part(slice(0, count))
        parts = [
            checkpoint(self._part, rows, use_reentrant=False) if torch.is_grad_enabled() else self._part(rows)
            for rows in [slice(start, min(start + size, count)) for start in range(0, count, size)]
        ]
        most = max([starts.shape[-1] for starts, _ in parts])
        padded = [functional.pad(starts, (0, most - starts.shape[-1]), value=NO_BLOCK) for starts, _ in parts]
        return torch.cat(padded, dim=2), torch.cat([loss for _, loss in parts], dim=1)

    def _part(self, rows: slice) -> tuple[Tensor, Tensor]:
        selection, size, own = self.selection, self.blocks.size, self.own[:, None, rows, None]
        tokens = self.kernel.mask.columns_for(rows, self.query.shape[1], self.length)
        columns = tokens if self.of_tokens else ALL
        ages, visible = self.blocks.ages(rows, columns)
        rules, scored = self.kernel.mask.rules, visible
        for rule in rules if self.of_tokens else ():
            scored = visible = visible & ~rule(self.query, self.length, rows, columns).all(1, keepdim=True)
        if len(rules) > 0 and not self.of_tokens:  # Such a block comes last, whatever it holds.
            scored = visible & ~self.blocks.knocked_out(self.query, rows, ages).any(1, keepdim=True)
        scores = self._scores(rows, columns, scored)
        position = self.blocks.positions[:, None, rows, None]
        in_own = position % size + 1 if size > 1 else position * 0
        visible = visible & (ages >= in_own) if size > 1 else visible

        if self.dense:
            picks = torch.arange(scores.shape[-1], device=scores.device).expand_as(scores)
            real = visible.expand_as(scores)
        else:
            ranks = _as_integers(scores.detach())
            if selection.keep_first or selection.keep_recent:
                is_first = position - ages - (size - 1) < selection.keep_first
                ranks = ranks.masked_fill(is_first | (ages < selection.keep_recent), 2**SCORE_BITS)
            ranks = torch.add(-ages, ranks, alpha=2**AGE_BITS).where(visible, UNSEEN)
            most = min((selection.top_k - (size > 1)) // size, scores.shape[-1])
            ranks, picks = ranks.topk(most, sorted=selection.top_k % size > 0)
            room = torch.arange(most, device=scores.device) < (selection.top_k - in_own) // size
            real = (ranks > UNSEEN) & room

        if self.of_tokens:
            starts = picks + columns.start
            starts = starts.where(starts <= own, starts - self.length)
        else:
            starts = own - ages.expand_as(scores).gather(-1, picks) - (size - 1)
        starts = starts.where(real, NO_BLOCK)
        if size > 1:
            starts = torch.cat([starts, (own + 1 - in_own).expand(*starts.shape[:3], 1)], dim=-1)
        chosen = Chosen(starts.int(), size, self.own[:, rows], self.length)
        if self.keys is None:
            return chosen.starts, scores.new_zeros(scores.shape[::2])
        with torch.no_grad():
            shares = self._shares(chosen, rows, tokens)[..., : picks.shape[-1]]
        kept = chosen.starts[..., :0].clone() if self.dense else chosen.starts
        return kept, _divergence(shares, scores.gather(-1, picks), real)

    def _scores(self, rows: slice, columns: slice, visible: Tensor) -> Tensor:
        query, whole = self.query[:, rows], rows.stop - rows.start == self.query.shape[1]
        pooled = {name: t[:, columns] for name, t in self.blocks.pooled.items()}
        tokens = self.tokens if whole else self.tokens.between(rows.start, rows.stop)
        scores, (batch, count, heads) = self.select(self.x[:, rows], query, pooled, tokens), query.shape[:3]
        fits = scores.ndim == 4 and (len(scores), *scores.shape[2:]) == (batch, count, visible.shape[-1])
        if not fits or heads % scores.shape[1]:
            raise ValueError(
                f"`select` gave {list(scores.shape)}, and should give [B={batch}, 1 or G or H={heads}, "
                f"T={count}, N={visible.shape[-1]}]."
            )
        scores = at_least_fp32(scores)
        if self.selection.groups is not None:
            shares = scores.where(visible, torch.finfo(scores.dtype).min).log_softmax(dim=-1)
            scores = torch.unflatten(shares, 1, (self.selection.groups, -1)).logsumexp(dim=2)
        return scores.where(visible, torch.finfo(scores.dtype).min) if len(self.kernel.mask.rules) else scores

    def _shares(self, chosen: Chosen, rows: slice, columns: slice) -> Tensor:
        """The attention's weight on each chosen block, averaged over the heads that chose it."""
        assert self.keys is not None
        kernel, dtype, groups = self.kernel, compute_dtype(self.query), chosen.starts.shape[1]
        hidden = kernel.mask.hidden(self.query, self.length, rows, columns)
        if not self.dense:
            hidden = hidden | chosen.hidden(self.query.shape[2], ALL, columns)
        keys = tuple(part[:, columns] for part in as_parts(self.keys, dtype))
        first = self.length - self.query.shape[1] + rows.start, columns.start
        change = kernel.change or LogitChange()
        weights = block_weights(self.query[:, rows].to(dtype), keys, hidden, kernel.scale, change, *first)
        weights = torch.unflatten(weights, 1, (groups, -1)).mean(dim=2).clamp(min=0)
        index, real = chosen.tokens()
        found = weights.gather(-1, (index - columns.start).clamp(0, weights.shape[-1] - 1))
        real = real & (index >= columns.start)
        return torch.unflatten(found * for_heads(real, groups), -1, (-1, chosen.size)).sum(dim=-1)


def _as_integers(scores: Tensor) -> Tensor:
    """In the same order. fp64 is rounded to about fp32, so that its noise does not decide a tie."""
    wide = scores.itemsize == 8
    bits = scores.view(torch.int64 if wide else torch.int32)
    size = bits & torch.iinfo(bits.dtype).max
    size = (size + 2 ** (62 - SCORE_BITS)) >> (63 - SCORE_BITS) if wide else size
    return size.where(bits >= 0, -size).long()


def _divergence(shares: Tensor, scores: Tensor, real: Tensor) -> Tensor:
    """KL(shares, softmax(scores)) over the real blocks, as the mean of the groups."""
    shares = shares / shares.sum(dim=-1, keepdim=True).clamp(min=torch.finfo(shares.dtype).tiny)
    predicted = scores.masked_fill(~real, torch.finfo(scores.dtype).min).log_softmax(dim=-1)
    return (torch.xlogy(shares, shares) - shares * predicted.where(real, 0)).sum(dim=-1).mean(dim=1)
