"""RWKV-7's time mixing (Peng et al., arXiv 2503.14456), without its residual from the first layer's values.

Each projection reads its own mixture of x and the x before it.
kappa = the unit vector of k * xi, eta = sigmoid(W x), and the written key is k * (1 + (eta - 1) alpha)
S <- diag(exp(-exp(-1/2) sigmoid(W x))) S - (kappa * eta) (kappa^T S) + k v^T
output = W_out (gate * (GroupNorm(head) + (q . rho * k) v))
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from attention.cache import Memory
from attention.plugins.registry import register
from attention.precision import at_least_fp32
from attention.spec import LayerSpec
from attention.tokens import Tokens
from attention.variants.recurrent.deltanet import unit_length
from attention.variants.recurrent.sizes import Sized

READERS = ("query", "key", "value", "decay", "rate", "gate")
EPS_PER_CHANNEL = 1e-5
# Small, as its authors have it. Where q . k is far above the norm's eps, the norm magnifies its rounding.
FIRST_KEY_SCALE = 0.1


@register("rwkv7")
class RWKV7(Sized):
    """A delta rule that erases under another key than it writes under, with a decay for each channel."""

    scale, lookback = 1.0, 1

    def __init__(self, spec: LayerSpec, **sizes: Any) -> None:
        super().__init__(spec, **sizes)
        width, keys, values, rank = spec.width, self.key_width, self.value_width, self.key_dim

        def low_rank(size: int, between: nn.Module) -> nn.Sequential:
            return nn.Sequential(
                nn.Linear(width, rank, bias=False), between, nn.Linear(rank, size, bias=False)
            )

        self.mixes = nn.Parameter(torch.linspace(1, 0, width).repeat(len(READERS)))
        self.to_query, self.to_key = nn.Linear(width, keys, bias=False), nn.Linear(width, keys, bias=False)
        self.to_value = nn.Linear(width, values, bias=False)
        self.to_decay, self.to_rate = low_rank(keys, nn.Tanh()), low_rank(keys, nn.Identity())
        self.gate = low_rank(values, nn.Sigmoid())
        self.decay_bias = nn.Parameter(torch.linspace(-6, -1, keys))
        self.xi, self.alpha, self.rho = (nn.Parameter(torch.full((keys,), one)) for one in (0.85, 1.0, -0.04))
        self.head_gain, self.head_bias = nn.Parameter(torch.ones(values)), nn.Parameter(torch.zeros(values))

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        super().initialize(name, tensor, generator)
        if name == "to_key.weight" and name not in self.set_by_constructor:
            tensor.mul_(FIRST_KEY_SCALE)

    def mixed(self, reader: str, x: Tensor, tokens: Tokens) -> Tensor:
        return x + (tokens.shift(x) - x) * self.mixes.view(len(READERS), -1)[READERS.index(reader)]

    def query(self, x: Tensor, tokens: Tokens) -> Tensor:
        return self.split_keys(self.to_query(self.mixed("query", x, tokens)))

    def memory(self, x: Tensor, tokens: Tokens) -> Memory:
        of_key, of_value, of_decay, of_rate, of_gate = (self.mixed(one, x, tokens) for one in READERS[1:])
        key, values, eta = (
            self.to_key(of_key),
            self.split_heads(self.to_value(of_value)),
            self.to_rate(of_rate).sigmoid(),
        )
        kappa, key = unit_length(self.split_keys(key * self.xi)), key * (1 + (eta - 1) * self.alpha)
        decay = functional.sigmoid(at_least_fp32(self.to_decay(of_decay)) + self.decay_bias)
        bonus = (self.query(x, tokens) * self.split_keys(self.rho * key)).sum(dim=-1, keepdim=True) * values
        return {
            "k": self.split_keys(key),
            "v": values,
            "log_decay": -math.exp(-0.5) * self.split_keys(decay),
            "a": -kappa,
            "b": kappa * self.split_keys(eta),
            "extra": torch.cat([bonus, self.split_heads(self.gate(of_gate))], dim=-1),
        }

    def output(self, heads: Tensor, x: Tensor) -> Tensor:
        heads, bonus, gate = heads.chunk(3, dim=-1)
        normed = functional.layer_norm(heads, heads.shape[-1:], eps=EPS_PER_CHANNEL * self.value_dim)
        normed = normed * self.split_heads(self.head_gain) + self.split_heads(self.head_bias)
        return super().output(gate * (normed + bonus), x)
