"""Sigmoid attention (Ramapuram et al., arXiv 2409.04431).

weight_ij = sigmoid(logit_ij - log length)
"""

import math

from torch import Tensor

from attention.errors import require
from attention.plugins.registry import register
from attention.spec import LayerSpec
from attention.variants.gqa import GroupedQueryAttention


@register("sigmoid")
class SigmoidAttention(GroupedQueryAttention):
    """Each key is weighed by itself, so the keys do not compete.

    Args:
        kv_heads: Key and value heads. By default one for each query head.
        qk_norm: Apply RMSNorm to each head's queries and keys.
        length: The weights of so many keys start at a sum of about 1. Give it the training context.
    """

    keys_in_any_order = True

    def __init__(
        self, spec: LayerSpec, kv_heads: int | None = None, qk_norm: bool = False, length: int = 128
    ) -> None:
        super().__init__(spec, spec.heads if kv_heads is None else kv_heads, qk_norm)
        require(length > 0, f"`model.attention.length` must be positive, not {length}.")
        self.bias = -math.log(length)

    def weigh(self, logits: Tensor, visible: Tensor) -> Tensor:
        return (logits + self.bias).sigmoid()
