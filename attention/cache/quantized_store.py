"""A store that keeps every token, and rounds the older ones in blocks."""

from collections.abc import Hashable

import torch
from torch import Tensor

from attention.cache.policy_store import Layer, PolicyStore
from attention.cache.quantization import GROUP, Quantization
from attention.cache.ring import Memory, Step, length_of
from attention.cache.store import Keys
from attention.tokens import Tokens


class QuantizedStore(PolicyStore):
    """A block ends where the first pass did, so that padding on the left changes no row's blocks."""

    def __init__(self, window: int | None, layer: Layer, kind: Hashable, rounding: Quantization) -> None:
        super().__init__(window, layer, kind)
        self.rounding = rounding

    def keys_for(self, tokens: Tokens, step: Step) -> Keys:
        new = {"ids": tokens.ids, "positions": tokens.positions}
        known = {name: self._joined(name, t.int()).long() for name, t in new.items()}
        return Keys(Tokens(known["ids"], known["positions"], tokens.rotary), self.kind)

    def append(self, memory: Memory, keys: Keys) -> Memory:
        found, count = {}, keys.tokens.ids.shape[1]
        for name, new in memory.items():
            if f"exact/{name}" not in self.held and self.is_rounded(name, new):
                padding = new[:, :1].expand(-1, -length_of(memory) % GROUP, *new.shape[2:])
                new = torch.cat([padding, new], dim=1)
            recent = self._joined(f"exact/{name}", new)
            whole = (
                torch.cat([self._decoded(name, new), recent], dim=1)
                if f"codes/{name}" in self.held
                else recent
            )
            found[name] = whole[:, -count:]
            if self.is_rounded(name, new):
                self._round(name, keys.tokens.positions[:, -1])
        self._forget(memory)
        return found

    def _joined(self, key: str, new: Tensor) -> Tensor:
        self.held[key] = torch.cat([self.held.get(key, new[:, :0]), new], dim=1)
        return self.held[key]

    def _round(self, name: str, position: Tensor) -> None:
        recent = self.held[f"exact/{name}"]
        if (count := (recent.shape[1] - self.rounding.exact) // GROUP * GROUP) <= 0:
            return
        blocks = torch.unflatten(recent[:, :count].flatten(2), 1, (-1, GROUP))
        # Padding and earlier documents must not widen a block's range. Its last token stands in for them.
        ages = recent.shape[1] - 1 - torch.arange(count, device=recent.device).view(-1, GROUP, 1)
        blocks = blocks.where(ages <= position[:, None, None, None], blocks[:, :, -1:])
        for part, t in self.rounding.encode(blocks if _is_value(name) else blocks.mT).items():
            self._joined(f"{part}/{name}", t)
        self.held[f"exact/{name}"] = recent[:, count:].clone()

    def _decoded(self, name: str, like: Tensor) -> Tensor:
        size = like[0, 0].numel() if _is_value(name) else GROUP
        blocks = self.rounding.decode(self.parts(name), size, like.dtype)
        return (blocks if _is_value(name) else blocks.mT).reshape(len(like), -1, *like.shape[2:])

    def _forget(self, memory: Memory) -> None:
        """What has left the window."""
        if self.window is None:
            return
        for key, t in self.held.items():
            form, _, name = key.partition("/")
            if form == "exact" and self.is_rounded(name, memory[name]):
                continue
            kept = -(-self.window // GROUP) if name and form != "exact" else self.window
            self.held[key] = t[:, -kept:].clone() if t.shape[1] > kept else t


def _is_value(name: str) -> bool:
    """Keys and latents have outliers in a few channels, so there each channel gets its own range."""
    return name == "v" or name.startswith("value")
