"""Softpick (Zuhri et al., arXiv 2504.20966), a rectified softmax whose weights need not add up to 1.

weight_ij = relu(exp(logit_ij) - 1) / (sum_j |exp(logit_ij) - 1| + eps)

Both sides are divided by exp of the row's largest logit, before eps is added.
"""

from torch import Tensor

from attention.plugins.registry import register
from attention.spec import LayerSpec
from attention.variants.gqa import GroupedQueryAttention

EPS = 1e-6


@register("softpick")
class Softpick(GroupedQueryAttention):
    """A key with a negative logit gets no weight, so a head needs no sink in order to attend to nothing.

    Args:
        kv_heads: Key and value heads. By default one for each query head.
        qk_norm: Apply RMSNorm to each head's queries and keys.
    """

    keys_in_any_order = True

    def __init__(self, spec: LayerSpec, kv_heads: int | None = None, qk_norm: bool = False) -> None:
        super().__init__(spec, spec.heads if kv_heads is None else kv_heads, qk_norm)

    def weigh(self, logits: Tensor, visible: Tensor) -> Tensor:
        # Below zero all weights are zero anyway, and exp(-largest) could overflow.
        largest = logits.amax(dim=-1, keepdim=True).clamp(min=0)
        excess = (logits.where(visible, 0) - largest).exp() - (-largest).exp()
        return excess.relu() / (excess.abs().sum(dim=-1, keepdim=True) + EPS)
