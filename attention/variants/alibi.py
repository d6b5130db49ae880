"""Attention with linear biases (Press et al., arXiv 2108.12409), with the slopes that BLOOM uses.

logit_ij = q_i . k_j / sqrt(d) - slope_h (i - j), without RoPE
slope_h = 2^(-8 h / n) for the heads h = 1 to n, where n is the largest power of two within the head count
"""

import torch
from torch import Tensor

from attention.cache import Memory
from attention.kernels import ScoreMod
from attention.plugins.registry import register
from attention.spec import LayerSpec
from attention.tokens import Tokens
from attention.variants.gqa import GroupedQueryAttention


@register("alibi")
class Alibi(GroupedQueryAttention):
    """Each head lowers a logit in proportion to the distance.

    Args:
        kv_heads: Key and value heads. By default one for each query head.
        qk_norm: Apply RMSNorm to each head's queries and keys.
    """

    takes_gaps = True

    def __init__(self, spec: LayerSpec, kv_heads: int | None = None, qk_norm: bool = False) -> None:
        super().__init__(spec, spec.heads if kv_heads is None else kv_heads, qk_norm, rope_fraction=0)

    def score_mod(self, memory: Memory, tokens: Tokens) -> ScoreMod:
        n, positions = 2 ** (self.spec.heads.bit_length() - 1), tokens.positions

        def biased(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            h = head.to(score.dtype) + 1
            h = torch.where(h <= n, h, h - n - 0.5)  # Further heads take the slopes in between.
            return score - torch.exp2(-8 * h / n) * (positions[batch, query] - positions[batch, key])

        return biased
