"""The KV cache: whatever `Attention.memory` returns, kept over time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attention.tokens import Tokens

Memory = dict[str, Tensor]
"""What tokens leave behind: named tensors, each `[B, T, ...]`."""


class Slot:
    """The history of one block, preallocated from the first memory that it sees.

    Args:
        capacity: Tokens that the sequence may reach.
        window: Keep only this many of the newest tokens.
    """

    def __init__(self, capacity: int, window: int | None = None) -> None:
        self.capacity = min(capacity, window or capacity)
        self.length = 0
        self.storage: Memory = {}

    def append(self, memory: Memory) -> Memory:
        """Store new tokens, and return the retained history that ends with them."""
        if not self.storage:
            self.storage = {name: self._allocate(new) for name, new in memory.items()}
        start, end = self.length, self.length + length_of(memory)
        self.length = min(end, self.capacity)
        history = {}
        for name, new in memory.items():
            stored = self.storage[name]
            if end <= self.capacity:
                stored[:, start:end] = new
                history[name] = stored[:, :end]
            else:
                history[name] = torch.cat([stored[:, :start], new], dim=1)
                stored.copy_(history[name][:, -self.capacity :])
        return history

    def select(self, rows: Tensor) -> None:
        for name, stored in self.storage.items():
            kept = stored[rows, : self.length]
            self.storage[name] = self._allocate(kept)
            self.storage[name][:, : self.length] = kept

    def move(self, sources: Tensor, targets: Tensor, count: int) -> None:
        for name, stored in self.storage.items():
            stored[targets, : self.length] = stored[sources, : self.length]
            self.storage[name] = stored[:count]

    @property
    def nbytes(self) -> int:
        return sum(stored.untyped_storage().nbytes() for stored in self.storage.values())

    def _allocate(self, like: Tensor) -> Tensor:
        if like.ndim == 2:
            return like.new_empty(like.shape[0], self.capacity)
        # In storage, time lies next to the last axis: a head's history is then one matrix, read in place.
        return like.new_empty(like.shape[0], *like.shape[2:-1], self.capacity, like.shape[-1]).movedim(-2, 1)


class Cache:
    """The history of a batch of sequences, with a slot for each block.

    Args:
        capacity: Tokens that a sequence may reach.
        windows: For each block, how many tokens it must keep; None for all.
    """

    def __init__(self, capacity: int, windows: Sequence[int | None]) -> None:
        self.capacity = capacity
        self._windows = tuple(windows)
        self.reset()

    def reset(self) -> None:
        """Forget everything, for a new batch."""
        self.length = 0
        self.has_boundaries = False
        self.slots = [Slot(self.capacity, window) for window in self._windows]
        self._tokens = Slot(max(slot.capacity for slot in self.slots))

    def next_position(self) -> Tensor | int:
        """Where each row continues: `[B, 1]`, or 0 in an empty cache."""
        if not self.length:
            return 0
        return self._tokens.storage["positions"][:, self._tokens.length - 1, None] + 1

    def advance(self, tokens: Tokens) -> Tokens:
        """Record new tokens, and return the retained history that ends with them."""
        length = self.length + tokens.ids.shape[1]
        if length > self.capacity:
            raise ValueError(f"The cache was made for {self.capacity} tokens and cannot hold {length}.")
        self.length = length
        history = self._tokens.append({"ids": tokens.ids, "positions": tokens.positions})
        return Tokens(history["ids"], history["positions"], tokens.rotary)

    def select(self, rows: Tensor) -> None:
        """Keep only the sequences with these indices."""
        for slot in (self._tokens, *self.slots):
            slot.select(rows)

    def compact(self, rows: Sequence[int]) -> list[int]:
        """Keep only these sequences, without freeing memory, and return their new order.

        The last ones fill the gaps, so that few are copied.
        """
        staying, last = set(rows), sorted(rows)
        order = [row if row in staying else last.pop() for row in range(len(rows))]
        gaps = [place for place, row in enumerate(order) if place != row]
        device = self._tokens.storage["ids"].device
        sources, targets = torch.tensor([[order[gap] for gap in gaps], gaps], dtype=torch.long, device=device)
        for slot in (self._tokens, *self.slots):
            slot.move(sources, targets, len(rows))
        return order

    @property
    def nbytes(self) -> int:
        """Allocated bytes, without the ids and positions."""
        return sum(slot.nbytes for slot in self.slots)


def length_of(memory: Memory) -> int:
    return next(iter(memory.values())).shape[1]
