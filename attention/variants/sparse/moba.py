"""Mixture of block attention (Lu et al., arXiv 2502.13189).

score = q . the mean of a block's keys, for each head
"""

from typing import Any

from torch import Tensor

from attention.cache import Memory
from attention.operations.softmax import products
from attention.plugins.registry import register
from attention.sparse.selection import Selection
from attention.spec import LayerSpec
from attention.tokens import Tokens
from attention.variants.gqa import GroupedQueryAttention


@register("moba")
class MixtureOfBlockAttention(GroupedQueryAttention):
    """Each head attends to the blocks whose mean key suits its query. It has no weights beyond GQA's.

    Args:
        top_k: The most keys that a query sees.
        block_size: The tokens in a block.
        keep_first: The blocks with so many of the first tokens are always seen.
        keep_recent: And those with so many of the newest.
    """

    def __init__(
        self,
        spec: LayerSpec,
        top_k: int = 64,
        block_size: int = 16,
        keep_first: int = 0,
        keep_recent: int = 0,
        **gqa: Any,
    ) -> None:
        super().__init__(spec, **gqa)
        self.selection = Selection(top_k, block_size, keep_first, keep_recent)

    def pool(self, blocks: Memory) -> Memory:
        return {"k": blocks["k"].mean(dim=2)}

    def select(self, x: Tensor, query: Tensor, pooled: Memory, tokens: Tokens) -> Tensor:
        return products(query, (pooled["k"],), 1.0)
