"""What the stores of all policies share. They replace their tensors at each pass, and so free memory."""

from collections.abc import Hashable
from typing import Protocol

from torch import Tensor

from attention.cache.quantization import PARTS
from attention.cache.ring import Memory, Ring
from attention.cache.store import Store
from attention.spec import LayerSpec


class Layer(Protocol):
    """What a store asks of its attention."""

    spec: LayerSpec
    summed_memory: tuple[str, ...]


class PolicyStore(Store):
    """`held` has all of its tensors, each `[B, ...]`. Those of the memory's entries are under "FORM/NAME"."""

    def __init__(self, window: int | None, layer: Layer, kind: Hashable) -> None:
        super().__init__(window, Ring(0), kind)
        self.layer = layer
        self.held: Memory = {}

    @property
    def replaced(self) -> list[Memory]:
        return [*super().replaced, self.held]

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(t.untyped_storage().nbytes() for t in self.held.values())

    def is_rounded(self, name: str, t: Tensor) -> bool:
        """Integers, and gates or other entries narrower than a head, would save little and lose much."""
        wide = t.is_floating_point() and t[0, 0].numel() >= self.layer.spec.head_dim
        return wide and name not in self.layer.summed_memory

    def parts(self, name: str) -> Memory:
        return {part: self.held[f"{part}/{name}"] for part in PARTS}
