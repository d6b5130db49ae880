"""The KV cache: it stores whatever `Attention.memory` returns for each token, or a recurrent state."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from attention.errors import ConfigError, require
from attention.rotary import Rotary
from attention.tokens import Tokens

Memory = dict[str, Tensor]
"""What an attention caches: named tensors, each `[B, T, ...]`, such as keys and values or a latent."""

STEPS_AHEAD = 32


class Slot:
    """Tensors with an entry for each token. It is allocated in full on first use, when the shapes are known.

    It is a ring: token n is stored at n modulo the capacity, over the token that has left the window.

    Args:
        capacity: The longest that the sequence may become, in tokens.
        window: Keep only this many of the newest tokens.

    Attributes:
        count: The tokens that it has been given, whether it still holds them or not.
        wraps: Whether the sequence may outgrow it.
    """

    def __init__(self, capacity: int, window: int | None = None) -> None:
        self.capacity = min(capacity, window or capacity)
        self.wraps = self.capacity < capacity
        self.count = 0
        self.storage: Memory = {}
        # The places that the latest `append` wrote over, and what they held.
        self._evicted: dict[str, tuple[Tensor, Tensor]] = {}
        self._zeroed = 0

    @property
    def length(self) -> int:
        """The tokens that it holds."""
        return min(self.count, self.capacity)

    def append(self, memory: Memory) -> Memory:
        """Store the new tokens' memory, and return the cached memory, oldest first, followed by it."""
        if not self.storage:
            self.storage = {name: self._allocate(new) for name, new in memory.items()}
        start, held = self.count, self.length
        self.count = end = start + length_of(memory)
        history = {}
        for name, new in memory.items():
            stored = self.storage[name]
            if end <= self.capacity:
                stored[:, start:end] = new
                history[name] = stored[:, :end]
            else:
                oldest = (start - held) % self.capacity
                history[name] = torch.cat([stored[:, oldest:held], stored[:, :oldest], new], dim=1)
                places = torch.arange(max(start, end - self.capacity), end, device=new.device) % self.capacity
                self._evicted[name] = places, stored[:, places]
                stored[:, places] = history[name][:, -len(places) :].to(stored.dtype)
        return history

    def zero_until(self, end: int) -> None:
        """Fill the unused places before `end`. A mask would not hide a NaN that they happened to hold."""
        if end > (start := max(self._zeroed, self.length)):
            for stored in self.storage.values():
                stored[:, start:end] = 0
            self._zeroed = end

    def mark(self) -> Callable[[], None]:
        """Returns a function that takes back the next `append`, or the part of it that ran."""
        count, self._evicted = self.count, {}

        def undo() -> None:
            for name, (places, evicted) in self._evicted.items():
                self.storage[name][:, places] = evicted
            self.count, self._evicted, self._zeroed = count, {}, 0
            if not count:
                self.storage = {}

        return undo

    def select(self, rows: Tensor) -> None:
        self._zeroed = 0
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
        # Stored as [B, heads, T, D], so that each head's cache is one matrix that a kernel reads in place.
        return like.new_empty(like.shape[0], *like.shape[2:-1], self.capacity, like.shape[-1]).movedim(-2, 1)


class LayerSlot(Slot):
    """The cache of one layer: its memory, and what it keeps for each sequence.

    Attributes:
        state: A recurrent layer's, `[B, H, Dk, Dv]`. A pass replaces it, so that it can be undone.
        inputs: What `look_back` keeps: the inputs, their ids and positions, and the first layer's memory.
    """

    def __init__(self, capacity: int, window: int | None = None) -> None:
        super().__init__(capacity, window)
        self.state: Tensor | None = None
        # Made on first use, when the layer says how many to keep.
        self.inputs: list[Slot] = []

    def look_back(
        self, x: Tensor, tokens: Tokens, count: int, append: Callable[[Slot, Memory], Memory] = Slot.append
    ) -> tuple[Tensor, Tokens]:
        """Keep the newest `count` inputs, and return these ones behind those that were kept before."""
        if not self.inputs:
            self.inputs = [Slot(count + 1, window=count) for _ in range(3)]
        inputs, places, first = self.inputs
        x = append(inputs, {"x": x})["x"]
        placed = append(places, {"ids": tokens.ids, "positions": tokens.positions})
        memory = tokens.first and append(first, tokens.first)
        return x, Tokens(placed["ids"], placed["positions"], tokens.rotary, memory)

    @property
    def per_sequence(self) -> list[Tensor]:
        """The state and the kept inputs, without their ids and positions."""
        kept = [stored for slot in self.inputs[::2] for stored in slot.storage.values()]
        return kept if self.state is None else [self.state, *kept]

    def mark(self) -> Callable[[], None]:
        state, inputs = self.state, self.inputs
        steps = [super().mark(), *(slot.mark() for slot in inputs)]

        def undo() -> None:
            self.state, self.inputs = state, inputs
            for step in steps:
                step()

        return undo

    def select(self, rows: Tensor) -> None:
        super().select(rows)
        self.state = None if self.state is None else self.state[rows]
        for slot in self.inputs:
            slot.select(rows)

    def move(self, sources: Tensor, targets: Tensor, count: int) -> None:
        super().move(sources, targets, count)
        if self.state is not None:
            self.state = self.state[:count].index_copy(0, targets, self.state[sources])
        for slot in self.inputs:
            slot.move(sources, targets, count)

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(t.untyped_storage().nbytes() for t in self.per_sequence)


class Cache:
    """The KV cache of a batch of sequences, with one slot for each layer.

    Args:
        capacity: The longest that a sequence may become, in tokens.
        windows: For each layer, how many of the newest tokens it must keep. None means all.
        owner: Identifies the decoder that fills it.
    """

    def __init__(self, capacity: int, windows: Sequence[int | None], owner: Hashable = None) -> None:
        self.capacity, self._owner = capacity, owner
        self._windows = tuple(windows)
        self.reset()

    def reset(self) -> None:
        """Empty the cache for a new batch."""
        self.length = 0
        self.has_boundaries = False
        self.slots = [LayerSlot(self.capacity, window) for window in self._windows]
        self.tokens = Slot(self.capacity, max(slot.capacity for slot in self.slots))
        # What `step` has prepared, and from which length on. Any other change to the tokens drops it.
        self._ahead: tuple[Tokens, int] | None = None

    def claim(self, owner: Hashable, windows: Sequence[int | None], rows: int) -> None:
        """Raise unless this decoder, whose layers need these windows, can append a batch of so many rows."""
        if owner != self._owner:
            needed = [min(self.capacity, window or self.capacity) for window in windows]
            fits = len(needed) == len(self.slots) and all(
                slot.capacity >= tokens for slot, tokens in zip(self.slots, needed, strict=True)
            )
            require(
                fits and (self._owner is None or not self.length),
                "The cache is that of another decoder. Make one with this decoder's new_cache.",
            )
            self._owner = owner
        if self.length and rows != (held := len(self.tokens.storage["ids"])):
            raise ConfigError(f"The cache holds {held} sequences, and the batch has {rows}.")

    def mark(self) -> Callable[[], None]:
        """Returns a function that takes back the next forward pass, or the part of it that ran."""
        before = self.length, self.has_boundaries
        steps = [slot.mark() for slot in (self.tokens, *self.slots)]

        def undo() -> None:
            self.length, self.has_boundaries = before
            self._ahead = None
            for step in steps:
                step()

        return undo

    @contextmanager
    def undoing_failure(self) -> Iterator[None]:
        """Leave the cache as it was if the forward pass in the `with` block raises."""
        undo = self.mark()
        try:
            yield
        except BaseException:
            undo()
            raise

    @property
    def is_complete(self) -> bool:
        """Whether no layer's window has dropped a token yet."""
        return all(slot.length == self.length for slot in self.slots if slot.storage)

    def next_position(self) -> Tensor | int:
        """The position of each row's next token, `[B, 1]`, or 0 if the cache is empty."""
        if not self.length:
            return 0
        return self.tokens.storage["positions"][:, (self.length - 1) % self.tokens.capacity, None] + 1

    def advance(self, tokens: Tokens) -> Tokens:
        """Store the new tokens' ids and positions, and return the cached tokens followed by them."""
        self.lengthen(tokens.ids.shape[1])
        self._ahead = None
        history = self.tokens.append({"ids": tokens.ids, "positions": tokens.positions})
        return Tokens(history["ids"], history["positions"], tokens.rotary)

    def step(self, ids: Tensor, rotary: Rotary) -> tuple[Tokens, Tokens]:
        """`advance` by one token, `[B, 1]`, and also return it. Many such steps share RoPE's tables."""
        if self._ahead is None or self.length >= self._ahead[1] + STEPS_AHEAD:
            positions = (
                torch.arange(STEPS_AHEAD, device=ids.device).expand(len(ids), -1) + self.next_position()
            )
            self._ahead = Tokens(ids.expand_as(positions), positions, rotary), self.length
        ahead, start = self._ahead
        tokens = ahead.column(self.length - start, ids)
        history = self.advance(tokens)
        self._ahead = ahead, start
        return tokens, history

    def lengthen(self, tokens: int) -> None:
        length = self.length + tokens
        if length > self.capacity:
            raise ValueError(f"The cache was made for {self.capacity} tokens and cannot hold {length}.")
        self.length = length

    def select(self, rows: Tensor) -> None:
        """Keep only the sequences with these indices."""
        require(torch.as_tensor(rows).ndim == 1, "The rows to keep must be a vector of indices.")
        self._ahead = None
        for slot in (self.tokens, *self.slots):
            slot.select(rows)

    def compact(self, rows: Sequence[int]) -> list[int]:
        """Keep only these sequences, without freeing memory, and return their new order.

        The last rows move into the gaps, so that few rows are copied.
        """
        staying, last = set(rows), sorted(rows)
        order = [row if row in staying else last.pop() for row in range(len(rows))]
        gaps = [place for place, row in enumerate(order) if place != row]
        device = self.tokens.storage["ids"].device
        sources, targets = torch.tensor([[order[gap] for gap in gaps], gaps], dtype=torch.long, device=device)
        self._ahead = None
        for slot in (self.tokens, *self.slots):
            slot.move(sources, targets, len(rows))
        return order

    @property
    def values_per_token(self) -> int:
        """The values stored for one token, summed over the layers. It is 0 until the cache is used."""
        return sum(stored[0, 0].numel() for slot in self.slots for stored in slot.storage.values())

    @property
    def state_values(self) -> int:
        """The values stored for one sequence whatever its length: recurrent states, and kept inputs."""
        return sum(t[0].numel() for slot in self.slots for t in slot.per_sequence)

    @property
    def nbytes(self) -> int:
        """Allocated bytes, without the ids and positions."""
        return sum(slot.nbytes for slot in self.slots)


def length_of(memory: Memory) -> int:
    return next(iter(memory.values())).shape[1]
