"""Quest (Tang et al., arXiv 2406.10774).

score = sum over channels of max(q min, q max), which no logit in the block can exceed
"""

from torch import Tensor

from attention.cache import Memory
from attention.operations.softmax import products
from attention.plugins.registry import register
from attention.tokens import Tokens
from attention.variants.sparse.moba import MixtureOfBlockAttention


@register("quest")
class Quest(MixtureOfBlockAttention):
    """Each head attends to the blocks that could hold its largest logits, going by their keys' extremes."""

    def pool(self, blocks: Memory) -> Memory:
        return {"min": blocks["k"].amin(dim=2), "max": blocks["k"].amax(dim=2)}

    def select(self, x: Tensor, query: Tensor, pooled: Memory, tokens: Tokens) -> Tensor:
        highest = products(query.clamp(min=0), (pooled["max"],), 1.0)
        return highest + products(query.clamp(max=0), (pooled["min"],), 1.0)
