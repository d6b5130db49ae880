"""What an attention is told about its place in the network."""

from dataclasses import dataclass
from typing import Literal

Init = Literal["zero_output", "fan_in"]


@dataclass(frozen=True)
class LayerSpec:
    """The shape of one layer.

    Attributes:
        width: Size of the residual stream.
        heads: Number of query heads.
        head_dim: Size of one head.
        layer: Index of this layer, from 0.
        layers: Depth of the network.
        vocab_size: Rows of an embedding table.
        owns_memory: False if the layer shares an earlier layer's KV cache. It must then build no
            parameters that only `memory` uses.
        norm_eps: The epsilon of the network's norms.
        init: The rule for the first weights.
    """

    width: int
    heads: int
    head_dim: int
    layer: int = 0
    layers: int = 1
    vocab_size: int = 256
    owns_memory: bool = True
    norm_eps: float = 1e-6
    init: Init = "zero_output"
