"""The stores of all layers, and what is done to them all at once."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from attention.cache.ring import Memory, Ring
from attention.cache.store import Store
from attention.errors import ConfigError, require


class Cache:
    """The KV cache of a batch of sequences, with one store for each layer.

    Args:
        capacity: The longest that a sequence may become, in tokens.
        windows: Those of the stores.
        owner: Identifies the decoder that fills it.
        chunk: A longer prompt is read in parts of at most so many tokens. By default it goes by the device.
        policy: Gives the stores to use in place of the plain ones.

    Attributes:
        length: The tokens that it has been given, whether it still holds them or not.
        has_boundaries: Whether any pass has come with positions, which may start documents.
        following: The `position` of each row's next token, `[B, 1]`.
    """

    def __init__(
        self,
        capacity: int,
        windows: Sequence[int | None],
        owner: Hashable = None,
        chunk: int | None = None,
        policy: Callable[[list[Store]], list[Store]] | None = None,
    ) -> None:
        require(chunk is None or chunk > 0, f"A chunk must have at least one token, not {chunk}.")
        self.capacity, self.chunk, self._owner, self._windows = capacity, chunk, owner, list(windows)
        self.policy = policy
        self.reset()

    def reset(self) -> None:
        """Empty the cache for a new batch."""
        self.length, self.has_boundaries = 0, False
        self.following: Memory = {}
        tokens = {w: Ring(self.capacity if w is None else min(w, self.capacity)) for w in self._windows}
        plain = [Store(window, tokens[window]) for window in self._windows]
        self.stores = plain if self.policy is None else self.policy(plain)

    def extend(self, owner: Hashable, windows: Sequence[int | None], rows: int, tokens: int) -> None:
        """Count so many more tokens, or raise if this decoder, with these windows, cannot add them."""
        if owner != self._owner:
            require(
                list(windows) == self._windows and not self.length,
                "The cache is that of another decoder. Make one with this decoder's new_cache.",
            )
            self._owner = owner
        if self.length and rows != (held := len(self.following["position"])):
            raise ConfigError(f"The cache holds {held} sequences, and the batch has {rows}.")
        if (length := self.length + tokens) > self.capacity:
            raise ValueError(f"The cache was made for {self.capacity} tokens and cannot hold {length}.")
        self.length = length

    def mark(self, tokens: int | None = None) -> Callable[[], None]:
        """Returns a function that takes back the passes that follow, which add up to so many tokens."""
        if not self.length:
            return self.reset
        before = self.length, self.has_boundaries
        end = self.capacity if tokens is None else self.length + tokens
        rings = [ring.mark(self.length, end) for ring in self._rings]
        others = [(held, dict(held)) for held in self._per_sequence]

        def undo() -> None:
            self.length, self.has_boundaries = before
            for take_back in rings:
                take_back()
            for held, earlier in others:
                held.clear()
                held.update(earlier)

        return undo

    @contextmanager
    def undoing_failure(self, tokens: int) -> Iterator[None]:
        """Leave the cache as it was if the `with` block, which adds so many tokens, raises."""
        undo = self.mark(tokens)
        try:
            yield
        except BaseException:
            undo()
            raise

    def select(self, rows: Tensor) -> None:
        """Keep only the sequences with these indices."""
        require(torch.as_tensor(rows).ndim == 1, "The rows to keep must be a vector of indices.")
        for held in self.holdings:
            for name, t in held.items():
                held[name] = t[rows]

    def compact(self, rows: Sequence[int]) -> list[int]:
        """Keep only these sequences, without freeing memory, and return their new order.

        The last rows move into the gaps, so that few rows are copied.
        """
        staying, last = set(rows), sorted(rows)
        order = [row if row in staying else last.pop() for row in range(len(rows))]
        moves = [(place, row) for place, row in enumerate(order) if place != row]
        for held in self.holdings:
            for name, t in held.items():
                for place, row in moves:
                    t[place] = t[row]
                held[name] = t[: len(rows)]
        return order

    @property
    def holdings(self) -> list[Memory]:
        """All of its tensors, each `[B, ...]`."""
        return [*(ring.tensors for ring in self._rings), *self._per_sequence]

    @property
    def _rings(self) -> list[Ring]:
        return list(dict.fromkeys(ring for store in self.stores for ring in (store.tokens, store.entries)))

    @property
    def _per_sequence(self) -> list[Memory]:
        return [self.following, *(held for store in self.stores for held in store.replaced)]

    @property
    def values_per_token(self) -> int:
        """The values stored for one token, summed over the layers. It is 0 until the cache is used."""
        return round(self.values_per_sequence / self.capacity)

    @property
    def values_per_sequence(self) -> int:
        """The same for `capacity` tokens, if all are kept. Pooled blocks make it no multiple of that."""
        own = sum(t[0, 0].numel() for store in self.stores for t in store.entries.tensors.values())
        return own * self.capacity + sum(t[0].numel() for store in self.stores for t in store.pooled)

    @property
    def state_values(self) -> int:
        """The values stored for one sequence whatever its length: recurrent states, and kept inputs."""
        return sum(t[0].numel() for store in self.stores for t in store.per_sequence)

    @property
    def nbytes(self) -> int:
        """Allocated bytes. Ids and positions count only where a policy keeps them for each layer."""
        return sum(store.nbytes for store in self.stores)
