"""Tensor product attention (Zhang et al., arXiv 2501.06425), in its variant TPA-KVonly.

The queries stay whole. For a token's keys and for its values:

K = (1/R) A(x) B(x), with A of H x R and B of R x head_dim, both linear in x

The cache holds the factors. RoPE acts on the last axis, so rotating the key's B rotates the key.
"""

from torch import Tensor, nn

from attention.base import Attention
from attention.cache import Memory
from attention.errors import require
from attention.kernels import Kernel
from attention.plugins.registry import register
from attention.rebuilding import decode_in_blocks
from attention.spec import LayerSpec
from attention.tokens import Tokens


@register("tpa")
class TensorProductAttention(Attention):
    """A token's key heads, and its value heads, are mixtures of a few vectors.

    Args:
        rank: The rank of the factorisation of a token's keys, and of its values.
    """

    keys_in_any_order = True

    def __init__(self, spec: LayerSpec, rank: int = 2) -> None:
        super().__init__(spec)
        require(rank > 0, f"`model.attention.rank` must be positive, not {rank}.")
        self.rank = rank
        self.to_query = nn.Linear(spec.width, spec.heads * spec.head_dim, bias=False)
        if spec.owns_memory:
            self.to_key_mixture = nn.Linear(spec.width, spec.heads * rank, bias=False)
            self.to_key_vectors = nn.Linear(spec.width, rank * spec.head_dim, bias=False)
            self.to_value_mixture = nn.Linear(spec.width, spec.heads * rank, bias=False)
            self.to_value_vectors = nn.Linear(spec.width, rank * spec.head_dim, bias=False)

    def query(self, x: Tensor, tokens: Tokens) -> Tensor:
        return tokens.rotate(self.split_heads(self.to_query(x)))

    def memory(self, x: Tensor, tokens: Tokens) -> Memory:
        per_head = (self.spec.heads, self.rank)
        return {
            "key_mixture": self.to_key_mixture(x).unflatten(-1, per_head),
            "key_vectors": tokens.rotate(self.split_heads(self.to_key_vectors(x))),
            "value_mixture": self.to_value_mixture(x).unflatten(-1, per_head),
            "value_vectors": self.split_heads(self.to_value_vectors(x)),
        }

    def expand(self, memory: Memory, tokens: Tokens) -> tuple[Tensor, Tensor]:
        keys = memory["key_mixture"] @ memory["key_vectors"] / self.rank
        values = memory["value_mixture"] @ memory["value_vectors"] / self.rank
        return keys, values

    def decode(self, query: Tensor, memory: Memory, tokens: Tokens, kernel: Kernel) -> Tensor:
        return decode_in_blocks(query, memory, tokens, kernel, self.expand)
