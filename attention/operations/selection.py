"""Attention over chosen keys. Its reference is the softmax's, under a mask that hides all others."""

from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from attention.operations.mask import ALL, Mask

NO_BLOCK, NEVER = -(2**30), 2**40


@dataclass(frozen=True, eq=False)
class Blocks:
    """What a layer chooses from: N summaries of `size` tokens, or the tokens themselves.

    Attributes:
        pooled: Each `[B, N, ...]`.
        times: `[B or 1, N]`: how many tokens came before each block's last, or `NEVER` in an empty place.
        now: `[B or 1, T]`: the same for the queries.
        positions: `[B, T]`: the queries' in their documents.
        own: As in `Chosen`, and so is `keys`.
    """

    pooled: dict[str, Tensor]
    size: int
    times: Tensor
    now: Tensor
    positions: Tensor
    own: Tensor
    keys: int
    mask: Mask

    def ages(self, rows: slice, columns: slice = ALL) -> tuple[Tensor, Tensor]:
        """How long ago each block ended, and whether the query may see it. Both `[B or 1, 1, T, N]`."""
        ages = self.now[:, None, rows, None] - self.times[:, None, None, columns]
        oldest = self.positions[:, None, rows, None] - (self.size - 1)
        oldest = oldest.clamp(max=self.mask.window - 1) if self.mask.window else oldest
        return ages, (ages >= 0) & (ages <= oldest)

    def knocked_out(self, query: Tensor, rows: slice, ages: Tensor) -> Tensor:
        """`[B, 1 or H, T, N]`: the summary has a token that a rule of the mask hides from the query."""
        hidden = reduce(torch.logical_or, [rule(query, self.keys, rows, ALL) for rule in self.mask.rules])
        counts = functional.pad(hidden.cumsum(dim=-1), (1, 0)).expand(len(query), -1, -1, -1)
        ends = (self.own[:, None, rows, None] - ages + 1).expand(*counts.shape[:3], -1)
        through, before = (counts.gather(-1, one.clamp(0, self.keys)) for one in (ends, ends - self.size))
        return through > before


@dataclass(frozen=True, eq=False)
class Chosen:
    """The keys of each query, in memory that grows with the queries and not with the pairs.

    Attributes:
        starts: `[B, G, T, K]`: the index of each chosen block's first key, or `NO_BLOCK`. In a ring, an index
            below zero counts from the end.
        own: `[B or 1, T]`: the index of each query's own key.
        keys: How many there are.
    """

    starts: Tensor
    size: int
    own: Tensor
    keys: int

    def tokens(self, rows: slice = ALL) -> tuple[Tensor, Tensor]:
        """The index of each chosen key, and whether it is one. Both `[B, G, T, K * size]`."""
        index, own = self.starts[:, :, rows].long(), self.own[:, None, rows, None]
        if self.size > 1:
            index = (index[..., None] + torch.arange(self.size, device=index.device)).flatten(-2)
        real = (index <= own) & (index > own - self.keys)
        return index.where(real, own) % self.keys, real

    def hidden(self, heads: int, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        """The pairs that are not chosen, `[B, 1 or H, T, S]`."""
        index, real = self.tokens(rows)
        hidden = real.new_ones(*index.shape[:3], self.keys + 1).scatter(
            -1, index.where(real, self.keys), False
        )
        return for_heads(hidden[..., :-1][..., columns], heads)

    def narrow(self, mask: Mask) -> Mask:
        def rule(query: Tensor, keys: int, rows: slice, columns: slice) -> Tensor:
            if keys != self.keys:
                raise ValueError(f"A selection is of all {self.keys} keys, and the kernel got {keys}.")
            hidden = self.hidden(query.shape[2], rows, columns)
            if len(mask.rules) == 0:
                return hidden
            # A query whose chosen keys are all knocked out is left with its own.
            is_own = torch.arange(keys, device=query.device)[columns] == self.own[:, None, rows, None]
            return hidden & ~(is_own & (hidden | mask.hidden(query, keys, rows, columns)).all(-1, True))

        return replace(mask, rules=(*mask.rules, rule))


def for_heads(t: Tensor, heads: int) -> Tensor:
    """`[B, G, ...]` so that it broadcasts over these many heads."""
    return t if t.shape[1] in (1, heads) else t.repeat_interleave(heads // t.shape[1], dim=1)
