"""Embedding-gated MLA (Cai and Hou, arXiv 2509.16686). It changes one line of MLA:

[k_content ; v] = LayerNorm((W_up c) * (W_gate E[token id]))

The gate has no sigmoid and the norm spans all heads: both are attnlab's reading of the method.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from attention.cache import Memory
from attention.errors import require
from attention.initialization import attention_rule
from attention.kernels import Kernel
from attention.plugins.registry import register
from attention.rebuilding import decode_in_blocks
from attention.spec import LayerSpec
from attention.tokens import Tokens
from attention.variants.mla import MultiHeadLatentAttention


@register("eg_mla")
class EmbeddingGatedAttention(MultiHeadLatentAttention):
    """MLA whose keys and values are gated by an embedding of their token.

    Args:
        kv_rank: Size of the latent. By default a quarter of the width.
        rope_dim: Size of the rotary key. By default half of head_dim.
        q_rank: Pass the queries through a bottleneck of this size.
        gate_dim: Size of the gate's embedding. By default kv_rank.
    """

    keys_in_any_order = True

    def __init__(
        self,
        spec: LayerSpec,
        kv_rank: int | None = None,
        rope_dim: int | None = None,
        q_rank: int | None = None,
        gate_dim: int | None = None,
    ) -> None:
        super().__init__(spec, kv_rank, rope_dim, q_rank)
        self.gate_dim = gate_dim = self.kv_rank if gate_dim is None else gate_dim
        require(gate_dim > 0, f"`model.attention.gate_dim` must be positive, not {gate_dim}.")
        self.gate = nn.Embedding(spec.vocab_size, gate_dim)
        self.gate_up = nn.Linear(gate_dim, self.up.out_features, bias=False)
        self.gate_norm = nn.LayerNorm(self.up.out_features, spec.norm_eps)

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        """The output keeps its drawn size: from a zero one, a large gate ends 0.1 nats worse."""
        if name not in self.set_by_constructor:
            attention_rule(self, replace(self.spec, init="fan_in"), name, tensor, generator)

    # The gate differs for each cached token, so W_up cannot be absorbed and decoding calls this too.
    def expand(self, memory: Memory, tokens: Tokens) -> tuple[Tensor, Tensor]:
        latent, rotary_key = memory["latent"].split([self.kv_rank, self.rope_dim], dim=-1)
        gated = self.gate_norm(self.up(latent) * self.gate_up(self.gate(tokens.ids)))
        content, values = self.keys_and_values(gated)
        return self.with_rotary_key(content, rotary_key), values

    def decode(self, query: Tensor, memory: Memory, tokens: Tokens, kernel: Kernel) -> Tensor:
        return decode_in_blocks(query, memory, tokens, kernel, self.expand)
