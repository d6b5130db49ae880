"""Stick-breaking attention (Tan et al., arXiv 2410.17980), without RoPE and without a remainder.

weight_ij = sigmoid(logit_ij) prod_{j < r < i} (1 - sigmoid(logit_ir)), for j < i
"""

from torch import Tensor
from torch.nn.functional import logsigmoid

from attention.plugins.registry import register
from attention.spec import LayerSpec
from attention.variants.gqa import GroupedQueryAttention


@register("stick_breaking")
class StickBreaking(GroupedQueryAttention):
    """From the newest to the oldest, each earlier key takes a share of the weight that is left.

    Args:
        kv_heads: Key and value heads. By default one for each query head.
        qk_norm: Apply RMSNorm to each head's queries and keys.
    """

    def __init__(self, spec: LayerSpec, kv_heads: int | None = None, qk_norm: bool = False) -> None:
        super().__init__(spec, spec.heads if kv_heads is None else kv_heads, qk_norm, rope_fraction=0)

    def weigh(self, logits: Tensor, visible: Tensor) -> Tensor:
        earlier = visible & (_from_here_on(visible) > 1)  # The last visible key is the query's own.
        # The sum includes the key's own term, and logit + logsigmoid(-logit) is logsigmoid(logit).
        left = _from_here_on(logsigmoid(-logits).where(earlier, 0))
        return (logits + left).where(earlier, 0).exp() * earlier


def _from_here_on(t: Tensor) -> Tensor:
    return t.flip(-1).cumsum(dim=-1).flip(-1)
