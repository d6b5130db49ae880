"""Gated DeltaNet-2, as flash-linear-attention has it: erasing and writing have gates of their own.

S <- E S, where E = diag(exp(log_decay)) is KDA's decay for each channel
S <- S + k (w * v - S^T (e * k))^T, where e and w are sigmoids of x, for each channel of k and of v
"""

from typing import Any

from torch import Tensor, nn

from attention.cache import Memory
from attention.kernels.fused import repeat_heads
from attention.plugins.registry import register
from attention.spec import LayerSpec
from attention.tokens import Tokens
from attention.variants.recurrent.kda import KimiDeltaAttention


@register("gated_deltanet2")
class GatedDeltaNet2(KimiDeltaAttention):
    """KDA with a gate for each channel of what a token erases, and of what it writes."""

    def __init__(self, spec: LayerSpec, **kda: Any) -> None:
        super().__init__(spec, **kda)
        self.to_beta = nn.Linear(spec.width, self.spec.heads * self.key_dim, bias=False)
        self.to_write = nn.Linear(spec.width, self.value_width, bias=False)

    def memory(self, x: Tensor, tokens: Tokens) -> Memory:
        own = super().memory(x, tokens)
        erased = self.split_keys(own.pop("beta")) * repeat_heads(own["k"], self.spec.heads)
        written = self.split_heads(self.to_write(x).sigmoid()) * own["v"]
        return own | {"v": written, "a": -own["log_decay"].exp() * erased, "b": own["k"]}
