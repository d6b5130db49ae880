"""What a layer is given beside its input."""

from dataclasses import dataclass

from torch import Tensor

from attention.cache import Slot
from attention.kernels import Kernel
from attention.tokens import Tokens


@dataclass(frozen=True)
class Context:
    """What the decoder gives an attention layer for one forward pass.

    Attributes:
        tokens: The tokens of this pass.
        history: The cached tokens and those of this pass, as the memory has them.
        kernel: Computes attention under this layer's masks.
        slot: This layer's part of the KV cache, if there is one.
        beside: In a parallel layer, those of its further attentions.
        recording: This pass computes a training loss, so loss terms and logged values count.
        dense: A layer that selects its keys attends to all of them, as in its warm-up.
        selected: An earlier layer's selection, for one that reuses it. None if that saw all keys.
    """

    tokens: Tokens
    history: Tokens
    kernel: Kernel
    slot: Slot | None = None
    recording: bool = False
    beside: tuple[Slot, ...] = ()
    dense: bool = False
    selected: Tensor | None = None
