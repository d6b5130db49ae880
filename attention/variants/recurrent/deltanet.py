"""DeltaNet (Yang et al., arXiv 2406.06484) and Gated DeltaNet (arXiv 2412.06464), as Qwen3-Next has it.

q, k, v = silu(conv(W x)), with q and k then scaled to unit length
S <- S + beta k (v - S^T k)^T, where beta = sigmoid(w_h . x)
output = W_out (RMSNorm(head) * silu(W_gate x))
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from attention.cache import Memory
from attention.convolution import ShortConv
from attention.errors import require
from attention.kernels.fused import repeat_heads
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


def _convolved(convolution: ShortConv | None, t: Tensor, tokens: Tokens) -> Tensor:
    return t if convolution is None else functional.silu(convolution(t, tokens))


@register("deltanet")
class DeltaNet(Sized):
    """Each token replaces a part of what the state holds for its key.

    Args:
        conv_size: The tokens that the short convolutions span. With 0 there are none, and no SiLU.
        output_gate: Gate the heads' outputs. DeltaNet's paper does not, and Gated DeltaNet's does.
        max_beta: Multiplies the sigmoid. Up to 2 lets the state change its sign, as parity needs.
        key_heads: Heads of queries and keys, which neighbouring heads of values share. By default one each.
    """

    _steps: tuple[int, ...] = ()

    def __init__(
        self,
        spec: LayerSpec,
        conv_size: int = 4,
        output_gate: bool = True,
        max_beta: float = 1.0,
        key_heads: int | None = None,
        **sizes: Any,
    ) -> None:
        super().__init__(spec, **sizes)
        require(0 < max_beta <= 2, f"`model.attention.max_beta` is above 0 and at most 2, not {max_beta}.")
        require(
            key_heads is None or (key_heads > 0 and self.heads % key_heads == 0),
            f"`model.attention.key_heads` must divide the {self.heads} heads, and {key_heads} does not.",
        )
        self.lookback, self._max_beta, steps = max(conv_size - 1, 0), max_beta, math.prod(self._steps)
        self.key_heads = key_heads or self.heads
        keys = self.key_heads * self.key_dim
        widths = keys, steps * keys, steps * self.value_width
        self.to_query, self.to_key, self.to_value = (nn.Linear(spec.width, one, bias=False) for one in widths)
        self.query_conv, self.key_conv, self.value_conv = (
            ShortConv(one, conv_size) if conv_size else None for one in widths
        )
        self.to_beta = nn.Linear(spec.width, steps * self.spec.heads, bias=False)
        self.head_norm = RMSNorm(self.spec.head_dim, spec.norm_eps)
        self.gate: nn.Module | None = (
            nn.Linear(spec.width, self.value_width, bias=False) if output_gate else None
        )

    def query(self, x: Tensor, tokens: Tokens) -> Tensor:
        queries = self.split_keys(_convolved(self.query_conv, self.to_query(x), tokens))
        return repeat_heads(unit_length(queries), self.heads)

    def memory(self, x: Tensor, tokens: Tokens) -> Memory:
        keys = _convolved(self.key_conv, self.to_key(x), tokens)
        values = _convolved(self.value_conv, self.to_value(x), tokens)
        beta = self._max_beta * self.to_beta(x).sigmoid()
        keys, values, beta = (torch.unflatten(t, -1, (*self._steps, -1)) for t in (keys, values, beta))
        return {"k": unit_length(self.split_keys(keys)), "v": self.split_heads(values), "beta": beta}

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
