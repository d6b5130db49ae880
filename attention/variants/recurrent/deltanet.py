"""DeltaNet (Yang et al., arXiv 2406.06484) and Gated DeltaNet (arXiv 2412.06464), as Qwen3-Next has it.

q, k, v = silu(conv(W x)), with q and k then scaled to unit length
S <- S + beta k (v - S^T k)^T, where beta = sigmoid(w_h . x)
output = W_out (RMSNorm(head) * silu(W_gate x))
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from attention.cache import Memory
from attention.convolution import ShortConv
from attention.norm import RMSNorm
from attention.plugins.registry import register
from attention.precision import at_least_fp32
from attention.spec import LayerSpec
from attention.tokens import Tokens
from attention.variants.recurrent.decay import Decay
from attention.variants.recurrent.sizes import Sized

EPS = 1e-6


def unit_length(t: Tensor) -> Tensor:
    """In fp32: a key that rounding left longer than 1 could make the state grow without bound."""
    t = at_least_fp32(t)
    return t * (t.square().sum(dim=-1, keepdim=True) + EPS).rsqrt()


@register("deltanet")
class DeltaNet(Sized):
    """Each token replaces a part of what the state holds for its key.

    Args:
        conv_size: The tokens that the short convolutions span.
        output_gate: Gate the heads' outputs. DeltaNet's paper does not, and Gated DeltaNet's does.
    """

    def __init__(self, spec: LayerSpec, conv_size: int = 4, output_gate: bool = True, **sizes: Any) -> None:
        super().__init__(spec, **sizes)
        self.lookback = conv_size - 1
        self.to_query = nn.Linear(spec.width, self.key_width, bias=False)
        self.to_key = nn.Linear(spec.width, self.key_width, bias=False)
        self.to_value = nn.Linear(spec.width, self.value_width, bias=False)
        self.query_conv = ShortConv(self.key_width, conv_size)
        self.key_conv = ShortConv(self.key_width, conv_size)
        self.value_conv = ShortConv(self.value_width, conv_size)
        self.to_beta = nn.Linear(spec.width, self.spec.heads, bias=False)
        self.head_norm = RMSNorm(self.spec.head_dim, spec.norm_eps)
        self.gate: nn.Module | None = (
            nn.Linear(spec.width, self.value_width, bias=False) if output_gate else None
        )

    def query(self, x: Tensor, tokens: Tokens) -> Tensor:
        return unit_length(self.split_keys(functional.silu(self.query_conv(self.to_query(x), tokens))))

    def memory(self, x: Tensor, tokens: Tokens) -> Memory:
        keys = self.split_keys(functional.silu(self.key_conv(self.to_key(x), tokens)))
        values = self.split_heads(functional.silu(self.value_conv(self.to_value(x), tokens)))
        return {"k": unit_length(keys), "v": values, "beta": self.to_beta(x).sigmoid()}

    def output(self, heads: Tensor, x: Tensor) -> Tensor:
        heads = self.head_norm(heads)
        return super().output(
            heads if self.gate is None else heads * self.split_heads(self.output_gate(x)), x
        )

    def output_gate(self, x: Tensor) -> Tensor:
        assert self.gate is not None
        return functional.silu(self.gate(x))


@register("gated_deltanet")
class GatedDeltaNet(DeltaNet):
    """DeltaNet in which each token first decays each head's state, as in Mamba-2.

    Args:
        conv_size: The tokens that the short convolutions span.
    """

    def __init__(self, spec: LayerSpec, conv_size: int = 4, **sizes: Any) -> None:
        super().__init__(spec, conv_size, **sizes)
        self.to_step = nn.Linear(spec.width, self.spec.heads, bias=False)
        self.decay = Decay(self.spec.heads)

    def memory(self, x: Tensor, tokens: Tokens) -> Memory:
        log_decay, _ = self.decay(self.to_step(x)[..., None])
        return super().memory(x, tokens) | {"log_decay": log_decay}
