"""Gated attention (Qiu et al., arXiv 2505.06708), in the form that Qwen3-Next uses.

output = W_out (heads * sigmoid(W_gate x))
"""

from torch import Tensor, nn

from attention.plugins.registry import register
from attention.spec import LayerSpec
from attention.variants.gqa import GroupedQueryAttention


@register("gated")
class GatedAttention(GroupedQueryAttention):
    """Each channel of each head is gated by the query token's input.

    Args:
        kv_heads: Key and value heads. By default one for each query head.
        qk_norm: Apply RMSNorm to each head's queries and keys.
        rope_fraction: The share of each head that RoPE rotates.
    """

    def __init__(
        self, spec: LayerSpec, kv_heads: int | None = None, qk_norm: bool = False, rope_fraction: float = 1.0
    ) -> None:
        super().__init__(
            spec, spec.heads if kv_heads is None else kv_heads, qk_norm, rope_fraction=rope_fraction
        )
        self.gate = nn.Linear(spec.width, spec.heads * spec.head_dim, bias=False)

    def output(self, heads: Tensor, x: Tensor) -> Tensor:
        return super().output(heads * self.split_heads(self.gate(x)).sigmoid(), x)
