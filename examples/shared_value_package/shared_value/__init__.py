"""A plugin in a package. Its entry point names it, so it needs no `@register`."""

from torch import Tensor, nn

from attention import Attention, LayerSpec, Memory, Tokens


class SharedValueAttention(Attention):
    """A key head for each query head, and few value heads.

    Args:
        value_heads: Value heads, which must divide the query heads.
    """

    def __init__(self, spec: LayerSpec, value_heads: int = 1) -> None:
        super().__init__(spec)
        self.to_query = nn.Linear(spec.width, spec.heads * spec.head_dim, bias=False)
        if spec.owns_memory:  # This lets a layer group share its cache.
            self.to_key = nn.Linear(spec.width, spec.heads * spec.head_dim, bias=False)
            self.to_value = nn.Linear(spec.width, value_heads * spec.head_dim, bias=False)

    def query(self, x: Tensor, tokens: Tokens) -> Tensor:
        return tokens.rotate(self.split_heads(self.to_query(x)))

    def memory(self, x: Tensor, tokens: Tokens) -> Memory:
        return {"k": tokens.rotate(self.split_heads(self.to_key(x))), "v": self.split_heads(self.to_value(x))}
