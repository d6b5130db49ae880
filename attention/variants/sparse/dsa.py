"""DeepSeek sparse attention (DeepSeek-V3.2, arXiv 2512.02556), on GQA and on MLA.

k = RoPE(LayerNorm(W_k x)), one index key for each token, which is cached
score = sum over the index heads j of w_j relu(RoPE(q_j) . k / sqrt(d)), with q_j and w_j linear in x
"""

from typing import Any

import torch
from torch import Tensor, nn

from attention.base import Attention
from attention.cache import Memory
from attention.errors import require
from attention.plugins.registry import register
from attention.sparse.selection import Selection
from attention.spec import LayerSpec
from attention.teacher import Teacher
from attention.tokens import Tokens
from attention.variants.gqa import GroupedQueryAttention
from attention.variants.mla import MultiHeadLatentAttention
from attention.variants.sparse.closed_form import start_indexer


class Indexed(Attention):
    """Puts an indexer beside the attention that follows it among a class's parents.

    Args:
        top_k: The keys that a query sees.
        index_heads: The indexer's heads.
        index_dim: Their size, of which RoPE rotates half. By default half of head_dim, and at least 8.
        keep_first: So many of the first tokens are always among the top_k.
        keep_recent: And so many of the newest.
        warmup_steps: Training steps with dense attention, from which the indexer learns.
        reuse: Have no indexer, and take the selection of the nearest earlier layer with one.
    """

    def __init__(
        self,
        spec: LayerSpec,
        top_k: int = 64,
        index_heads: int = 4,
        index_dim: int | None = None,
        keep_first: int = 0,
        keep_recent: int = 0,
        warmup_steps: int = 0,
        reuse: bool = False,
        **base: Any,
    ) -> None:
        super().__init__(spec, **base)
        self.selection = Selection(top_k, 1, keep_first, keep_recent, None, warmup_steps, reuse)
        self.index_dim = size = max(spec.head_dim // 8 * 4, 8) if index_dim is None else index_dim
        require(index_heads > 0, f"`model.attention.index_heads` must be positive, not {index_heads}.")
        require(
            size > 0 and size % 4 == 0, f"`model.attention.index_dim` must be a multiple of 4, not {size}."
        )
        if not reuse:
            self.index_query = nn.Linear(base.get("q_rank") or spec.width, index_heads * size, bias=False)
            self.index_weight = nn.Linear(spec.width, index_heads)
        if spec.owns_memory and not reuse:
            self.index_key = nn.Sequential(nn.Linear(spec.width, size), nn.LayerNorm(size, 1e-6))

    def memory(self, x: Tensor, tokens: Tokens) -> Memory:
        own = {} if self.selection.reuse else {"index": tokens.rotate(self.index_key(x.detach()), 0.5)}
        return super().memory(x, tokens) | own

    def select(self, x: Tensor, query: Tensor, pooled: Memory, tokens: Tokens) -> Tensor:
        queries = torch.unflatten(self.index_query(self.index_input(x)), -1, (-1, self.index_dim))
        products = torch.einsum("btjd,bsd->btjs", tokens.rotate(queries, 0.5), pooled["index"]).relu()
        weights = self.index_weight(x) * (queries.shape[2] * self.index_dim) ** -0.5
        return torch.einsum("btj,btjs->bts", weights, products)[:, None]

    def index_input(self, x: Tensor) -> Tensor:
        return x


@register("dsa")
class SparseAttention(Indexed, GroupedQueryAttention):
    """GQA over the keys that a small learned indexer picks for each query."""

    bilinear_forms = GroupedQueryAttention.bilinear_forms

    def start_from(self, teacher: Teacher) -> bool:
        if not self.selection.reuse:
            start_indexer(teacher, self.index_query, self.index_key, self.index_weight)
        return GroupedQueryAttention.start_from(self, teacher)


@register("dsa_mla")
class SparseLatentAttention(Indexed, MultiHeadLatentAttention):
    """MLA over the keys that a small learned indexer picks for each query, as in DeepSeek-V3.2."""

    bilinear_forms = MultiHeadLatentAttention.bilinear_forms

    def index_input(self, x: Tensor) -> Tensor:
        latent: Tensor = self.query_norm(self.query_down(x))
        return latent.detach()

    def start_from(self, teacher: Teacher) -> bool:
        started = MultiHeadLatentAttention.start_from(self, teacher)
        if started and not self.selection.reuse:
            start_indexer(teacher, self.index_query, self.index_key, self.index_weight)
        return started
