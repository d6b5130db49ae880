"""Describes which keys each query may attend to. Each backend translates it to its own kind of mask."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from attention.errors import require
from attention.memo import Memo, remember

Rule = Callable[[Tensor, int, slice, slice], Tensor]
"""Takes the arguments of `Mask.hidden`, and gives further masked pairs."""

ALL = slice(None)


@dataclass(frozen=True, eq=False)
class Mask:
    """A causal mask. The T queries are the last of the S keys, except that a lone one may be any of them.

    A token at position p of its document sees itself and the p tokens before it. That one rule also
    covers padding, where each token is a document of its own: no row is ever empty, so none gives NaN.

    Attributes:
        positions: Each query's position in its document, `[B, T]`. None if each row is one document.
        window: The sliding window: the most keys that a query sees, itself included.
        host_positions: A CPU copy of `positions`, to find the documents without a device sync.
        times: How many tokens of its sequence came before each query, `[B or 1, T]`, and each key,
            `[B or 1, S]` or for each KV head `[B, G, S]`. An empty place of a cache lies in the future.
            None if that is a key's index.
        fixed_shapes: Later passes will have the same shapes, so it pays to plan or build a kernel for them.
    """

    positions: Tensor | None = None
    window: int | None = None
    host_positions: Tensor | None = None
    times: tuple[Tensor, Tensor] | None = None
    rules: tuple[Rule, ...] = ()
    fixed_shapes: bool = False
    memo: Memo = field(default_factory=dict, init=False, repr=False)

    @property
    def blocked(self) -> tuple[object, ...]:
        """Empty if `positions`, `window` and the keys' order say which pairs are masked."""
        return self.rules if self.times is None else (*self.rules, self.times)

    @property
    def nearest_positions(self) -> Tensor | None:
        """The positions, from the CPU copy if there is one, which avoids a device sync."""
        return self.positions if self.host_positions is None else self.host_positions

    def is_plain(self, keys: int) -> bool:
        """Whether this is an ordinary causal mask over that many keys."""
        # Not `not self.blocked`, which torch.compile cannot trace.
        return self.positions is None and len(self.blocked) == 0 and (self.window or keys) >= keys

    def within(self, window: int) -> "Mask":
        require(type(window) is int and window > 0, f"A window is a number of keys from 1, not {window!r}.")
        narrowest = min(window, self.window or window)
        return remember(self.memo, ("within", window), lambda: replace(self, window=narrowest))

    def hidden(self, query: Tensor, keys: int, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        """Which pairs are masked, `[B or 1, 1 or H, T, S]`, or these rows and columns of that."""
        index = torch.arange(keys, device=query.device)[None]
        of_queries, of_keys = self.times or (index[:, keys - query.shape[1] :], index)
        by_head = of_keys.ndim == 3
        of_keys = (
            of_keys.repeat_interleave(query.shape[2] // of_keys.shape[1], 1) if by_head else of_keys[:, None]
        )
        # A layer may pass only its newest keys.
        now, then = of_queries[:, None, rows, None], of_keys[:, :, None, -keys:][..., columns]
        hidden = then > now
        if self.window is not None:
            hidden = hidden | (then <= now - self.window)
        if self.positions is not None:
            hidden = hidden | (then < now - self.positions[:, None, rows, None])
        for rule in self.rules:
            hidden = hidden | rule(query, keys, rows, columns)
        return hidden

    def bias(self, query: Tensor, keys: int) -> Tensor:
        """The dense additive mask, `[B or 1, 1 or H, T, S]` in the query's dtype: 0 or -inf."""

        def build() -> Tensor:
            hidden = self.hidden(query, keys)
            return query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)

        return remember(self.memo, (query.shape[1:3], keys, query.dtype), build)

    def columns_for(self, rows: slice, queries: int, keys: int) -> slice:
        """The keys outside of which these rows see nothing."""
        cached, by_index = keys - queries, self.window is not None and self.times is None
        first = max(cached + rows.start + 1 - (self.window or 0), 0) if by_index else 0
        return slice(first, cached + rows.stop)

    def document_lengths(self, rows: int, length: int) -> list[int]:
        """The length of each document in the flattened batch. A row always starts a new document."""
        positions = self.nearest_positions
        if positions is None:
            return [length] * rows
        is_start = positions.cpu().expand(rows, length) == 0
        is_start[:, 0] = True
        starts = is_start.flatten().nonzero()[:, 0]
        return starts.diff(append=torch.tensor([rows * length])).tolist()
