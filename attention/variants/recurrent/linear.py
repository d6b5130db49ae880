"""Linear attention (Katharopoulos et al., arXiv 2006.16236), with the feature map phi = elu + 1.

head_i = sum_j (phi(q_i) . phi(k_j)) v_j / sum_j phi(q_i) . phi(k_j), over j <= i
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from attention.cache import Memory
from attention.plugins.registry import register
from attention.spec import LayerSpec
from attention.tokens import Tokens
from attention.variants.recurrent.sizes import Sized

EPS = 1e-6


@register("linear")
class LinearAttention(Sized):
    """Sums keys times values, with no decay and no sense of position."""

    heads_in_fp32 = True

    def __init__(self, spec: LayerSpec, **sizes: Any) -> None:
        super().__init__(spec, **sizes)
        self.to_query = nn.Linear(spec.width, self.key_width, bias=False)
        self.to_key = nn.Linear(spec.width, self.key_width, bias=False)
        self.to_value = nn.Linear(spec.width, self.value_width, bias=False)

    def query(self, x: Tensor, tokens: Tokens) -> Tensor:
        return functional.elu(self.split_keys(self.to_query(x))) + 1

    def memory(self, x: Tensor, tokens: Tokens) -> Memory:
        # A last channel of ones makes the recurrence sum the denominator too.
        values = functional.pad(self.split_heads(self.to_value(x)), (0, 1), value=1.0)
        return {"k": functional.elu(self.split_keys(self.to_key(x))) + 1, "v": values}

    def output(self, heads: Tensor, x: Tensor) -> Tensor:
        return super().output((heads[..., :-1] / (heads[..., -1:] + EPS)).to(x.dtype), x)
