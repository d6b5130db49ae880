"""What one layer keeps between passes, and how one pass sees that."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from attention.cache.ring import Memory, Places, Ring, Step
from attention.kernels import Kernel
from attention.tokens import Tokens

_TOKENS, _FIRST = ("ids", "positions"), "first/"
BLOCK_TIMES = "/times"


@dataclass(frozen=True, eq=False)
class Keys:
    """The tokens that a layer attends to in one pass. Layers that keep the same tokens share this.

    Attributes:
        kind: Is equal for exactly those layers.
        times: As in `Mask`.
        by_head: Their positions, `[B, S, G]`, where each KV head may hold other tokens.
    """

    tokens: Tokens
    kind: Hashable = None
    times: tuple[Tensor, Tensor] | None = None
    places: Places | None = None
    by_head: Tensor | None = None

    @property
    def positions_by_head(self) -> Tensor:
        return self.tokens.positions[..., None] if self.by_head is None else self.by_head.long()


@dataclass(frozen=True, eq=False)
class Attended:
    """What a layer has just done, for a policy to judge its tokens by.

    Attributes:
        expanded: Gives the keys and values.
        attend: Attends again, from other queries or through another kernel.
    """

    query: Tensor
    memory: Memory
    kernel: Kernel
    expanded: Callable[[], tuple[Tensor, Tensor]]
    attend: Callable[[Tensor, Kernel], Tensor]


class Store:
    """The cache of one layer. This one keeps the newest tokens as they are, and a policy's are subclasses.

    Args:
        window: How many of the newest tokens it keeps. None means all, and a recurrent layer has 0.
        tokens: The id and position of the token in each place, which stores with the same window share.
        kind: Is equal for stores that keep the same tokens. By default the window.

    Attributes:
        entries: The memory of those tokens. It stays empty in a layer that reads an earlier layer's.
        state: What it keeps for each sequence whatever its length, each `[B, ...]`.
        inputs: The newest inputs, for `lookback`.
        blocks: What a selection has pooled, each `[B, N, ...]`.
    """

    def __init__(self, window: int | None, tokens: Ring, kind: Hashable = None) -> None:
        self.kind = kind or window
        self.window, self.tokens, self.entries = window, tokens, Ring(tokens.room)
        self.state: Memory = {}
        self.inputs: Memory = {}
        self.blocks: Memory = {}

    def open(self, tokens: Tokens, step: Step, shared: dict[Hashable, Keys]) -> "Slot":
        """Take in the step's tokens, unless a store of the same kind has put them into `shared`."""
        if self.kind not in shared:
            shared[self.kind] = self.keys_for(tokens, step) if self.window != 0 else Keys(tokens, 0)
        return Slot(self, shared[self.kind], step)

    def keys_for(self, tokens: Tokens, step: Step) -> Keys:
        places = self.tokens.places(step)
        held = self.tokens.append({"ids": tokens.ids, "positions": tokens.positions}, places)
        times = None if places.times is None else (step.times[None], places.times[None])
        return Keys(Tokens(held["ids"], held["positions"], tokens.rotary), self.kind, times, places)

    def append(self, memory: Memory, keys: Keys) -> Memory:
        assert keys.places is not None
        return self.entries.append(memory, keys.places)

    def settle(self, attended: Attended, step: Step) -> None:
        """After the layer has attended, drop what is not to be kept. A ring has already written over that."""

    @property
    def replaced(self) -> list[Memory]:
        """The dicts in which nothing but their earlier tensors is needed to undo a pass."""
        return [self.state, self.inputs, self.blocks]

    @property
    def pooled(self) -> list[Tensor]:
        return [t for name, t in self.blocks.items() if name != BLOCK_TIMES]

    @property
    def per_sequence(self) -> list[Tensor]:
        """The state and the kept inputs, without their ids and positions."""
        return [*self.state.values(), *(t for name, t in self.inputs.items() if name not in _TOKENS)]

    @property
    def tensors(self) -> list[Tensor]:
        """All but the ids, positions and times."""
        return [*self.entries.tensors.values(), *self.pooled, *self.per_sequence]

    @property
    def nbytes(self) -> int:
        return sum(t.untyped_storage().nbytes() for t in self.tensors)


@dataclass(eq=False)
class Slot:
    """A layer's store during one pass.

    Attributes:
        newest: The new tokens' memory, which need not come last in what `append` returns.
    """

    store: Store
    keys: Keys
    step: Step
    newest: Memory | None = None

    def append(self, memory: Memory) -> Memory:
        """Store the new tokens' memory, and return that of all of `keys`."""
        self.newest = memory
        return self.store.append(memory, self.keys)

    def look_back(self, x: Tensor, tokens: Tokens, count: int) -> tuple[Tensor, Tokens]:
        """Keep the newest `count` inputs, and return these ones behind those that were kept before."""
        first, kept = tokens.first or {}, self.store.inputs
        given = {"x": x, "ids": tokens.ids, "positions": tokens.positions}
        given |= {_FIRST + name: t for name, t in first.items()}
        if kept:
            given = {name: torch.cat([kept[name], t], dim=1) for name, t in given.items()}
        keep(kept, {name: t[:, -count:].clone() for name, t in given.items()}, self.step)
        memory = tokens.first and {name: given[_FIRST + name] for name in first}
        return given["x"], Tokens(given["ids"], given["positions"], tokens.rotary, memory)


def keep(held: Memory, new: Memory, step: Step) -> None:
    """An ordinary step replaces the tensors, so that it can be undone and differentiated."""
    for name, t in new.items():
        if step.static and held[name].shape == t.shape:
            held[name].copy_(t)
        else:
            held[name] = t
