"""The sizes of a recurrent layer's state, which its authors choose apart from the network's heads."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from attention.errors import require
from attention.recurrent import Recurrent
from attention.spec import LayerSpec


class Sized(Recurrent):
    """Its `spec` has its own number of heads, and the size of a value as `head_dim`.

    Args:
        heads: Number of heads. By default the shape's.
        key_dim: Size of one head's queries and keys. By default it follows from expand_k.
        value_dim: Size of one head's values. By default it follows from expand_v.
        expand_k: The keys of all heads together, as a multiple of the shape's heads x head_dim.
        expand_v: The same for the values.
    """

    def __init__(
        self,
        spec: LayerSpec,
        heads: int | None = None,
        key_dim: int | None = None,
        value_dim: int | None = None,
        expand_k: float = 1.0,
        expand_v: float = 1.0,
    ) -> None:
        given = {"heads": heads, "key_dim": key_dim, "value_dim": value_dim}
        for name, size in (given | {"expand_k": expand_k, "expand_v": expand_v}).items():
            require(
                size is None or 0 < size < math.inf, f"`model.attention.{name}` must be positive, not {size}."
            )
        heads = heads or spec.heads
        share = spec.heads * spec.head_dim / heads
        super().__init__(replace(spec, heads=heads, head_dim=value_dim or math.ceil(expand_v * share)))
        self.heads, self.value_dim = heads, self.spec.head_dim
        self.key_dim = key_dim or math.ceil(expand_k * share)
        self.key_width, self.value_width = heads * self.key_dim, heads * self.value_dim

    def split_keys(self, t: Tensor) -> Tensor:
        """Reshape `[..., n * key_dim]` to `[..., n, key_dim]`."""
        return torch.unflatten(t, -1, (-1, self.key_dim))
