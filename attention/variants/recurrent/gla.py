"""Gated linear attention (Yang et al., arXiv 2312.06635).

log_decay = logsigmoid(W_up W_down x + b) / temperature, for each channel of the keys
output = W_out (RMSNorm(head) * silu(W_gate x))
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from attention.cache import Memory
from attention.errors import require
from attention.norm import RMSNorm
from attention.plugins.registry import register
from attention.precision import at_least_fp32
from attention.spec import LayerSpec
from attention.tokens import Tokens
from attention.variants.recurrent.sizes import Sized


@register("gla")
class GatedLinearAttention(Sized):
    """Linear attention in which each token decays each channel of the state.

    Args:
        gate_rank: The bottleneck of the decay's projection.
        temperature: Divides the log decay, so that the state is forgotten slowly.
    """

    def __init__(self, spec: LayerSpec, gate_rank: int = 16, temperature: float = 16.0, **sizes: Any) -> None:
        super().__init__(spec, **sizes)
        require(gate_rank > 0, f"`model.attention.gate_rank` must be positive, not {gate_rank}.")
        require(temperature > 0, f"`model.attention.temperature` must be positive, not {temperature}.")
        self.temperature = temperature
        self.to_query = nn.Linear(spec.width, self.key_width, bias=False)
        self.to_key = nn.Linear(spec.width, self.key_width, bias=False)
        self.to_value = nn.Linear(spec.width, self.value_width, bias=False)
        self.decay_down = nn.Linear(spec.width, gate_rank, bias=False)
        self.decay_up = nn.Linear(gate_rank, self.key_width)
        self.head_norm = RMSNorm(self.spec.head_dim, spec.norm_eps)
        self.gate = nn.Linear(spec.width, self.value_width, bias=False)

    def query(self, x: Tensor, tokens: Tokens) -> Tensor:
        return self.split_keys(self.to_query(x))

    def memory(self, x: Tensor, tokens: Tokens) -> Memory:
        decay = at_least_fp32(self.split_keys(self.decay_up(self.decay_down(x))))
        return {
            "k": self.split_keys(self.to_key(x)),
            "v": self.split_heads(self.to_value(x)),
            "log_decay": functional.logsigmoid(decay) / self.temperature,
        }

    def output(self, heads: Tensor, x: Tensor) -> Tensor:
        return super().output(self.head_norm(heads) * functional.silu(self.split_heads(self.gate(x))), x)
