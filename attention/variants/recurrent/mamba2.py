"""Mamba-2 (Dao and Gu, arXiv 2405.21060), written as the attention that it is dual to.

q, k, v = silu(conv(W x)), which the paper calls C, B and X. All heads share q and k
S <- exp(-A dt) S + k (dt v)^T
head = S^T q + D v
output = W_out RMSNorm(heads * silu(W_gate x))
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from attention.cache import Memory
from attention.convolution import ShortConv
from attention.errors import require
from attention.norm import RMSNorm
from attention.plugins.registry import register
from attention.spec import LayerSpec
from attention.tokens import Tokens
from attention.variants.recurrent.decay import Decay
from attention.variants.recurrent.sizes import Sized


@register("mamba2")
class Mamba2(Sized):
    """A state-space layer in which each token sets one time step for each head.

    Args:
        state_size: The size of the queries and keys, the paper's N. It is another name for key_dim.
        conv_size: The tokens that the short convolutions span.
    """

    scale = 1.0

    def __init__(
        self, spec: LayerSpec, state_size: int | None = None, conv_size: int = 4, **sizes: Any
    ) -> None:
        super().__init__(spec, **sizes)
        self.state_size = self.key_dim = size = self.key_dim if state_size is None else state_size
        require(size > 0, f"`model.attention.state_size` must be positive, not {size}.")
        require(
            sizes.get("key_dim") in (None, size),
            "`model.attention.state_size` and `model.attention.key_dim` name one size. Give one of them.",
        )
        heads, inner, self.lookback = self.spec.heads, self.value_width, conv_size - 1
        self.to_query = nn.Linear(spec.width, size, bias=False)
        self.to_key = nn.Linear(spec.width, size, bias=False)
        self.to_value = nn.Linear(spec.width, inner, bias=False)
        self.query_conv = ShortConv(size, conv_size, bias=True)
        self.key_conv = ShortConv(size, conv_size, bias=True)
        self.value_conv = ShortConv(inner, conv_size, bias=True)
        self.to_step = nn.Linear(spec.width, heads, bias=False)
        self.decay = Decay(heads)
        self.skip = nn.Parameter(torch.ones(heads))
        self.gate = nn.Linear(spec.width, inner, bias=False)
        self.norm = RMSNorm(inner, spec.norm_eps)

    def query(self, x: Tensor, tokens: Tokens) -> Tensor:
        shared = functional.silu(self.query_conv(self.to_query(x), tokens))
        return shared[:, :, None].expand(-1, -1, self.spec.heads, -1)

    def memory(self, x: Tensor, tokens: Tokens) -> Memory:
        keys = functional.silu(self.key_conv(self.to_key(x), tokens))[:, :, None]
        values = self.split_heads(functional.silu(self.value_conv(self.to_value(x), tokens)))
        log_decay, dt = self.decay(self.to_step(x)[..., None])
        return {"k": keys, "v": dt * values, "log_decay": log_decay, "skip": self.skip[:, None] * values}

    def output(self, heads: Tensor, x: Tensor) -> Tensor:
        gated = self.norm(heads.flatten(2) * functional.silu(self.gate(x)))
        return super().output(self.split_heads(gated), x)
