"""The Forgetting Transformer's attention (FoX: Lin et al., arXiv 2503.02130), without its "Pro" block.

logit_ij = q_i . k_j / sqrt(d) + c_i - c_j, without RoPE
c_i = the sum over t <= i of logsigmoid(w_h . x_t + b_h)
"""

from torch import Tensor, nn
from torch.nn import functional

from attention.cache import Memory
from attention.kernels import ScoreMod
from attention.operations.softmax import Forgetting
from attention.plugins.registry import register
from attention.spec import LayerSpec
from attention.tokens import Tokens
from attention.variants.gqa import GroupedQueryAttention


@register("forgetting")
class ForgettingAttention(GroupedQueryAttention):
    """Each token has a forget gate for each head, which weakens all that came before it.

    Args:
        kv_heads: Key and value heads. By default one for each query head.
        qk_norm: Apply RMSNorm to each head's queries and keys.
    """

    takes_gaps, summed_memory = True, ("log_forget",)

    def __init__(self, spec: LayerSpec, kv_heads: int | None = None, qk_norm: bool = False) -> None:
        super().__init__(spec, spec.heads if kv_heads is None else kv_heads, qk_norm, rope_fraction=0)
        if spec.owns_memory:
            self.to_forget = nn.Linear(spec.width, spec.heads)

    def memory(self, x: Tensor, tokens: Tokens) -> Memory:
        # The terms and not their sum, whose small differences a 16-bit cache would lose.
        return super().memory(x, tokens) | {"log_forget": functional.logsigmoid(self.to_forget(x))}

    def score_mod(self, memory: Memory, tokens: Tokens) -> ScoreMod:
        return Forgetting(memory["log_forget"])

    def bilinear_forms(self) -> tuple[Tensor, Tensor] | None:
        """The gate only adds a bias, so the parent's forms still hold."""
        return super().bilinear_forms()
