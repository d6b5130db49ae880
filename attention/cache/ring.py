"""Tensors with a place for each token. A prompt, an eager step and a compiled one all write them alike."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Memory = dict[str, Tensor]
"""What an attention caches: named tensors, each `[B, T, ...]`, such as keys and values or a latent."""


@dataclass(frozen=True, eq=False)
class Step:
    """The tokens that one pass adds to a cache.

    Attributes:
        times: `[T]`, the number of tokens before each.
        span: How many tokens to read, these included, where there is room for so many.
        static: `span` may exceed the tokens that there are, and tensors change only in place. So all steps
            with one span are one graph.
        in_order: The keys must come oldest first, even if that takes a copy.
        capacity: The cache's.
    """

    times: Tensor
    span: int
    static: bool
    in_order: bool
    capacity: int


@dataclass(frozen=True, eq=False)
class Places:
    """Where one step writes and reads.

    Attributes:
        times: `[S]`, those of the tokens that it then has. None if they are the newest ones, in order.
        overwrites: The write takes the place of tokens that are still needed, so it reads those first.
    """

    write: Tensor
    read: slice | Tensor
    times: Tensor | None = None
    overwrites: bool = False


class Ring:
    """Token n is stored at n modulo `room`, over the one that has left the window."""

    def __init__(self, room: int) -> None:
        self.room = room
        # Allocated on first use, when the shapes are known.
        self.tensors: Memory = {}

    def places(self, step: Step) -> Places:
        room, new, device = self.room, len(step.times), step.times.device
        write, wraps = (step.times[-room:] if new > 1 else step.times) % room, step.span > room
        if not (wraps or step.static):  # It has all tokens, in order.
            return Places(write, slice(step.span))
        if new == 1 and not step.in_order:  # As it is stored.
            places = torch.arange(min(step.span, room), device=device)
            # A place that is still empty gets the time at which it will be filled.
            times = torch.maximum(step.times - (step.times - places) % room, places)
            return Places(write, slice(len(places)), times)
        # A copy, oldest first. In a static step, copies of the first token pad it, and lie in the future.
        times = step.times[0] + torch.arange(-min(step.span - new, room), new, device=device)
        read = times.clamp(min=0) % room
        padded = times.where(times >= 0, step.times[-1] + 1) if step.static else None
        return Places(write, read[:-new] if wraps else read, padded, overwrites=wraps)

    def append(self, memory: Memory, places: Places) -> Memory:
        """Store the new tokens' memory, and return it together with what was held."""
        if not self.tensors:
            self.tensors.update({name: allocate(new, self.room) for name, new in memory.items()})
        found = {}
        for name, new in memory.items():
            stored = self.tensors[name]
            if places.overwrites:
                found[name] = torch.cat([stored[:, places.read], new], dim=1)
                stored.index_copy_(1, places.write, new[:, -len(places.write) :].to(stored.dtype))
            else:
                found[name] = stored.index_copy_(1, places.write, new.to(stored.dtype))[:, places.read]
        return found

    def mark(self, length: int, end: int) -> Callable[[], None]:
        """Returns a function that takes it back from any length up to `end` to this one."""
        lost = {name: t[:, :length].clone() for name, t in self.tensors.items()} if end > self.room else {}

        def undo() -> None:
            for name, stored in self.tensors.items():
                stored[:, length:] = 0
                if lost:
                    stored[:, :length] = lost[name]

        return undo


def allocate(like: Tensor, room: int) -> Tensor:
    """With zeros, since a mask would not hide a NaN that an empty place happened to hold."""
    if like.ndim == 2:
        return like.new_zeros(like.shape[0], room)
    # Stored as [B, heads, T, D], so that each head's cache is one matrix that a kernel reads in place.
    return like.new_zeros(like.shape[0], *like.shape[2:-1], room, like.shape[-1]).movedim(-2, 1)


def length_of(memory: Memory) -> int:
    return next(iter(memory.values())).shape[1]
