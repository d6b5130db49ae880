"""Kimi Delta Attention (Kimi Linear, arXiv 2510.26692): the delta rule with a decay for each channel.

S <- diag(exp(-A softplus(W_up W_down x + dt_bias))) S, and then DeltaNet's update
output = W_out (RMSNorm(head) * sigmoid(W_up W_down x))
"""

from typing import Any

from torch import Tensor, nn

from attention.cache import Memory
from attention.plugins.registry import register
from attention.spec import LayerSpec
from attention.tokens import Tokens
from attention.variants.recurrent.decay import Decay
from attention.variants.recurrent.deltanet import DeltaNet


def low_rank(spec: LayerSpec, size: int) -> nn.Sequential:
    """A projection to all heads of this size, through the size of one."""
    down = nn.Linear(spec.width, size, bias=False)
    return nn.Sequential(down, nn.Linear(size, spec.heads * size, bias=False))


@register("kda")
class KimiDeltaAttention(DeltaNet):
    """DeltaNet in which each token first decays each channel of the state.

    Args:
        conv_size: The tokens that the short convolutions span.
    """

    def __init__(self, spec: LayerSpec, conv_size: int = 4, **sizes: Any) -> None:
        super().__init__(spec, conv_size, **sizes)
        self.to_step = low_rank(self.spec, self.key_dim)
        self.decay = Decay(self.spec.heads, self.key_dim)
        self.gate = self.gate and low_rank(self.spec, self.spec.head_dim)

    def memory(self, x: Tensor, tokens: Tokens) -> Memory:
        log_decay, _ = self.decay(self.split_keys(self.to_step(x)))
        return super().memory(x, tokens) | {"log_decay": log_decay}

    def output_gate(self, x: Tensor) -> Tensor:
        assert self.gate is not None
        gate: Tensor = self.gate(x)
        return gate.sigmoid()
