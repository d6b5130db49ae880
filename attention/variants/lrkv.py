"""Low-rank key-value attention (O'Neill, Clancy, Matskevichus and Reid, arXiv 2601.11471).

For keys and for values, W_h = W_shared + U_h B_h^T. The cache holds x W_shared and each x U_h.

RoPE does not commute with B_h, so rotating each factor would make logits depend on absolute position.
Both forms here stay relative:
    full:      RoPE(q) . RoPE(k_shared + r_h B_h^T)
    factored:  RoPE(q) . RoPE(k_shared) + RoPE(q B_h) . RoPE(r_h)
"""

import warnings
from typing import Literal

import torch
from torch import Tensor, nn

from attention.base import Attention
from attention.cache import Memory
from attention.errors import require
from attention.initialization import placeholder
from attention.kernels import Kernel, Parts
from attention.norm import RMSNorm
from attention.plugins.registry import register
from attention.rebuilding import decode_in_blocks
from attention.spec import LayerSpec
from attention.teacher import Teacher
from attention.tokens import Tokens, rotated_channels


@register("lrkv")
class LowRankKeyValueAttention(Attention):
    """One shared key and value head, with a low-rank correction for each query head.

    Args:
        rank: Rank of each correction; 0 gives MQA. By default about 3/8 of head_dim.
        rope: `full` rebuilds the keys and rotates them. `factored` rotates the two terms of the logit
            separately: a different model, whose keys need no rebuilding.
        qk_norm: Apply RMSNorm to each head's queries and keys.
        rope_fraction: The share of each head that RoPE rotates. 0 means no positions at all (NoPE).
    """

    keys_in_any_order = True
    matrix_stacks = ("key_basis", "value_basis")

    def __init__(
        self,
        spec: LayerSpec,
        rank: int | None = None,
        rope: Literal["full", "factored"] = "full",
        qk_norm: bool = False,
        rope_fraction: float = 1.0,
    ) -> None:
        super().__init__(spec)
        self.rank = max(3 * spec.head_dim // 16, 1) * 2 if rank is None else rank
        self.factored = rope == "factored"
        self.scale, self._rope_fraction = spec.head_dim**-0.5, rope_fraction
        if rope_fraction != 1:
            rotated_channels(spec.head_dim, rope_fraction)
        require(rope in ("full", "factored"), f"`model.attention.rope` is full or factored, not {rope!r}.")
        require(self.rank >= 0, f"`model.attention.rank` must not be negative, and is {rank}.")
        if self.factored:
            require(rope_fraction in (0, 1), "`model.attention.rope=factored` rotates all channels or none.")
            require(self.rank % 2 == 0, f"`model.attention.rope=factored` needs an even rank, not {rank}.")
            require(not qk_norm, "`model.attention.qk_norm` needs whole keys: `model.attention.rope=full`.")

        self.to_query = nn.Linear(spec.width, spec.heads * spec.head_dim, bias=False)
        self.query_norm = RMSNorm(spec.head_dim, spec.norm_eps) if qk_norm else nn.Identity()
        self.key_norm = RMSNorm(spec.head_dim, spec.norm_eps) if qk_norm else nn.Identity()
        self.key_basis = placeholder(spec.heads, spec.head_dim, self.rank)
        self.value_basis = placeholder(spec.heads, spec.head_dim, self.rank)
        if spec.owns_memory:
            self.to_key = nn.Linear(spec.width, spec.head_dim, bias=False)
            self.to_value = nn.Linear(spec.width, spec.head_dim, bias=False)
            with warnings.catch_warnings(action="ignore"):  # torch warns of rank 0's empty matrices
                self.to_key_residual = nn.Linear(spec.width, spec.heads * self.rank, bias=False)
                self.to_value_residual = nn.Linear(spec.width, spec.heads * self.rank, bias=False)

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        super().initialize(name, tensor, generator)
        if name in self.matrix_stacks and name not in self.set_by_constructor:
            tensor.mul_(0.1)  # The correction starts at a tenth of the shared part's norm.

    def query(self, x: Tensor, tokens: Tokens) -> Tensor:
        query = self.query_norm(self.split_heads(self.to_query(x)))
        if not self.factored:
            return tokens.rotate(query, self._rope_fraction)
        reduced = torch.einsum("bthd,hdr->bthr", query, self.key_basis)
        return torch.cat(
            [tokens.rotate(query, self._rope_fraction), tokens.rotate(reduced, self._rope_fraction)], dim=-1
        )

    def memory(self, x: Tensor, tokens: Tokens) -> Memory:
        per_head = (self.spec.heads, self.rank)
        key, key_residual = self.split_heads(self.to_key(x)), self.to_key_residual(x).unflatten(-1, per_head)
        if self.factored:
            key, key_residual = (
                tokens.rotate(key, self._rope_fraction),
                tokens.rotate(key_residual, self._rope_fraction),
            )
        return {
            "key": key,
            "key_residual": key_residual,
            "value": self.split_heads(self.to_value(x)),
            "value_residual": self.to_value_residual(x).unflatten(-1, per_head),
        }

    def expand(self, memory: Memory, tokens: Tokens) -> tuple[Tensor, Tensor]:
        values = _multiply_out(memory["value"], memory["value_residual"], self.value_basis)
        if not self.factored:
            return self._whole_keys(memory, tokens), values
        shared = memory["key"].expand(-1, -1, self.spec.heads, -1)
        return torch.cat([shared, memory["key_residual"]], dim=-1), values

    def decode(self, query: Tensor, memory: Memory, tokens: Tokens, kernel: Kernel) -> Tensor:
        """Attend over the factors, and multiply out only the result: a V_shared + (a R_h) B_h^T."""
        mixed = decode_in_blocks(query, memory, tokens, kernel, self._factors)
        shared, residual = mixed.split([self.spec.head_dim, self.rank], dim=-1)
        return _multiply_out(shared, residual, self.value_basis)

    def bilinear_forms(self) -> tuple[Tensor, Tensor] | None:
        if not self.spec.owns_memory:
            return None
        residual = self.to_key_residual.weight.T.unflatten(-1, (self.spec.heads, self.rank))
        keys = _multiply_out(self.split_heads(self.to_key.weight.T), residual, self.key_basis)
        return self.split_heads(self.to_query.weight.T).transpose(0, 1), keys.transpose(0, 1)

    def start_from(self, teacher: Teacher) -> bool:
        """The heads' mean is shared, and each head's remainder keeps its principal components."""
        if isinstance(self.key_norm, nn.Identity):
            teacher = teacher.without_norms()
            teacher.write(self.to_query, teacher.query * teacher.scale * self.spec.head_dim**0.5)
        else:  # The norm would undo a factor on the queries, so its gain takes the teacher's scale.
            self.query_norm.get_parameter("weight").data.mul_(teacher.scale * self.spec.head_dim**0.5)
        teacher = teacher.for_each_query_head()
        parts = (
            (teacher.key, teacher.key_metric(), self.to_key, self.to_key_residual, self.key_basis),
            (teacher.value, teacher.value_metric(), self.to_value, self.to_value_residual, self.value_basis),
        )
        for heads, metric, to_shared, to_residual, basis in parts:
            teacher.write(to_shared, heads.mean(dim=0))
            # The factored form turns its correction at other frequencies than the teacher's.
            if self.rank and not (self.factored and basis is self.key_basis):
                up, down = teacher.factorize(heads - heads.mean(dim=0), metric, self.rank)
                teacher.write(to_residual, down)
                basis.data.copy_(up)
        return True

    def _factors(self, memory: Memory, tokens: Tokens) -> tuple[Tensor | Parts, Parts]:
        keys = (memory["key"], memory["key_residual"]) if self.factored else self._whole_keys(memory, tokens)
        return keys, (memory["value"], memory["value_residual"])

    def _whole_keys(self, memory: Memory, tokens: Tokens) -> Tensor:
        keys = _multiply_out(memory["key"], memory["key_residual"], self.key_basis)
        return tokens.rotate(self.key_norm(keys), self._rope_fraction)


def _multiply_out(shared: Tensor, residual: Tensor, basis: Tensor) -> Tensor:
    return shared + torch.einsum("...hr,hdr->...hd", residual, basis)
