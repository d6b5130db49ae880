"""Native sparse attention (Yuan et al., arXiv 2502.11089), in the form of flash-linear-attention.

head = g_1 softmax(the blocks' means) + g_2 softmax(the blocks with the most of those weights)
     + g_3 softmax(a window), where g = sigmoid(W_gate x)
"""

from typing import Any

import torch
from torch import Tensor, nn

from attention.cache import Memory
from attention.errors import require
from attention.kernels import Kernel
from attention.operations.softmax import products
from attention.plugins.registry import register
from attention.sparse.selection import Selection
from attention.spec import LayerSpec
from attention.tokens import Tokens
from attention.variants.gqa import GroupedQueryAttention


@register("nsa")
class NativeSparseAttention(GroupedQueryAttention):
    """A gated sum of attention over pooled blocks, selected blocks and a window.

    Args:
        top_k: The most keys in the selected blocks, which include the first and the two newest.
        block_size: The tokens in a block.
        local: The keys in the window.
    """

    keys_in_any_order = True

    def __init__(
        self, spec: LayerSpec, top_k: int = 64, block_size: int = 8, local: int = 16, **gqa: Any
    ) -> None:
        super().__init__(spec, **gqa)
        require(local > 0, f"`model.attention.local` must be positive, not {local}.")
        self.local = local
        self.selection = Selection(top_k, block_size, block_size, block_size + 1, groups=self.kv_heads)
        self.gate = nn.Linear(spec.width, 3 * spec.heads, bias=False)

    def select(self, x: Tensor, query: Tensor, pooled: Memory, tokens: Tokens) -> Tensor:
        return products(query, (pooled["k"],), self.scale or self.spec.head_dim**-0.5)

    def attend(self, query: Tensor, memory: Memory, tokens: Tokens, kernel: Kernel) -> Tensor:
        compressed = kernel.over_blocks(query, kernel.pooled["k"], kernel.pooled["v"])
        selected = kernel(query, memory["k"], memory["v"])
        near = kernel.dense(query, memory["k"], memory["v"], window=self.local)
        return torch.cat([compressed, selected, near], dim=-1)

    def output(self, heads: Tensor, x: Tensor) -> Tensor:
        gates = self.gate(x).sigmoid().unflatten(-1, (-1, 3, 1))
        return super().output((gates * torch.unflatten(heads, -1, (3, -1))).sum(dim=-2), x)
