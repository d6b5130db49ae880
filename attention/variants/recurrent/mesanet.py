"""MesaNet (von Oswald et al., arXiv 2506.05233), with an exact solution in place of conjugate gradients.

K <- gamma K + beta k k^T,  V <- gamma V + beta k v^T
head = V^T (K + diag(lambda))^-1 q, the prediction of a ridge regression of the values on the keys so far
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from attention.cache import Memory
from attention.convolution import ShortConv
from attention.norm import RMSNorm
from attention.plugins.registry import register
from attention.precision import at_least_fp32
from attention.scan import Scan
from attention.spec import LayerSpec
from attention.tokens import Tokens
from attention.variants.recurrent.deltanet import unit_length

LEAST_RIDGE, FIRST_FORGET_LOGIT = 0.25, 3.0


@register("mesanet")
class MesaNet(Scan):
    """Each head fits its keys to its values by least squares, and predicts from the query.

    Args:
        conv_size: The tokens that the short convolutions span.
    """

    def __init__(self, spec: LayerSpec, conv_size: int = 4) -> None:
        super().__init__(spec)
        inner, self.lookback = spec.heads * spec.head_dim, conv_size - 1
        self.to_query, self.to_key, self.to_value = (
            nn.Linear(spec.width, inner, bias=False) for _ in range(3)
        )
        self.query_conv, self.key_conv = ShortConv(inner, conv_size), ShortConv(inner, conv_size)
        self.to_gates = nn.Linear(spec.width, 2 * spec.heads)
        self.ridge = nn.Parameter(torch.zeros(inner))
        self.head_norm = RMSNorm(spec.head_dim, spec.norm_eps)

    def query(self, x: Tensor, tokens: Tokens) -> Tensor:
        return unit_length(self.split_heads(functional.silu(self.query_conv(self.to_query(x), tokens))))

    def memory(self, x: Tensor, tokens: Tokens) -> Memory:
        keys = unit_length(self.split_heads(functional.silu(self.key_conv(self.to_key(x), tokens))))
        forget, beta = at_least_fp32(self.to_gates(x)).chunk(2, dim=-1)
        gates = {"log_gamma": functional.logsigmoid(forget + FIRST_FORGET_LOGIT), "beta": beta.sigmoid()}
        return {"k": keys, "kv": torch.cat([keys, self.split_heads(self.to_value(x))], dim=-1)} | gates

    def start(self, rows: int) -> Memory:
        return {"KV": self.ridge.new_zeros(rows, self.spec.heads, self.spec.head_dim, 2 * self.spec.head_dim)}

    def step(self, state: Memory, query: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        written = (memory["beta"][..., None] * memory["k"])[..., None] * memory["kv"][..., None, :]
        sums = memory["log_gamma"].exp()[..., None, None] * state["KV"] + written
        return self.predicted(sums, query), {"KV": sums}

    def chunk(self, state: Memory, query: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        since = memory["log_gamma"].cumsum(dim=1).mT
        shares = (since[..., None] - since[..., None, :]).tril().exp().tril() * memory["beta"].mT[:, :, None]
        written = torch.einsum(
            "bhts,bshij->bthij", shares, memory["k"][..., None] * memory["kv"][..., None, :]
        )
        sums = written + since.mT.exp()[..., None, None] * state["KV"][:, None]
        return self.predicted(sums, query), {"KV": sums[:, -1].clone()}

    def predicted(self, sums: Tensor, query: Tensor) -> Tensor:
        keys, values = sums.chunk(2, dim=-1)
        ridge = torch.diag_embed(self.split_heads(functional.softplus(self.ridge) + LEAST_RIDGE))
        solved: Tensor = torch.linalg.solve_ex(keys + ridge, query[..., None]).result
        return (solved * values).sum(dim=-2)

    def output(self, heads: Tensor, x: Tensor) -> Tensor:
        return super().output(self.head_norm(heads), x)
