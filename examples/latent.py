"""A plugin in one file: `lightning check examples/latent.py`."""

from torch import Tensor, nn

from attention import Attention, LayerSpec, Memory, Tokens, register


@register("latent")
class LatentAttention(Attention):
    """Keys and values rebuilt from one small vector per token.

    Args:
        rank: Values cached per token and layer.
    """

    def __init__(self, spec: LayerSpec, rank: int = 32) -> None:
        super().__init__(spec)
        inner = spec.heads * spec.head_dim
        self.to_query = nn.Linear(spec.width, inner, bias=False)
        self.down = nn.Linear(spec.width, rank, bias=False)
        self.up = nn.Linear(rank, 2 * inner, bias=False)

    def query(self, x: Tensor, tokens: Tokens) -> Tensor:
        return tokens.rotate(self.split_heads(self.to_query(x)))

    def memory(self, x: Tensor, tokens: Tokens) -> Memory:
        return {"latent": self.down(x)}

    def expand(self, memory: Memory, tokens: Tokens) -> tuple[Tensor, Tensor]:
        keys, values = self.up(memory["latent"]).chunk(2, dim=-1)
        return tokens.rotate(self.split_heads(keys)), self.split_heads(values)
