"""Grouped-query attention (Ainslie et al., arXiv 2305.13245), and its two extremes.

Those are multi-head (Vaswani et al., arXiv 1706.03762) and multi-query attention (Shazeer, arXiv 1911.02150).
"""

import math
from typing import cast

import torch
from torch import Tensor, nn

from attention.base import Attention, selection_of
from attention.cache import Memory
from attention.errors import require
from attention.kernels import ScoreMod, Task
from attention.norm import RMSNorm
from attention.plugins.registry import register
from attention.rotary import Rotary
from attention.spec import LayerSpec
from attention.teacher import Teacher
from attention.tokens import Tokens, rotated_channels
from attention.variants.conversion import merged_keys, merged_values

LLAMA_NAMES = {
    "to_query": "q_proj",
    "to_key": "k_proj",
    "to_value": "v_proj",
    "out": "o_proj",
    "query_norm": "q_norm",
    "key_norm": "k_norm",
}


def resolve_kv_heads(kv_heads: int | None, heads: int) -> int:
    if kv_heads is None:
        return max((n for n in range(1, heads) if heads % n == 0), default=1)
    divides = kv_heads > 0 and heads % kv_heads == 0
    require(divides, f"`model.attention.kv_heads` must divide the {heads} heads, and {kv_heads} does not.")
    return kv_heads


@register("gqa")
class GroupedQueryAttention(Attention):
    """Each group of query heads shares one key and value head.

    Args:
        kv_heads: Key and value heads. By default the largest divisor of the heads that is at most half.
        qk_norm: Apply RMSNorm to each head's queries and keys.
        qkv_bias: Give the query, key and value projections a bias.
        softcap: Replace each logit by softcap x tanh(logit / softcap), as Gemma 2 does.
        sinks: Give each head's softmax a learned logit with no value behind it, as gpt-oss does.
        rope_fraction: The share of each head that RoPE rotates. 0 means no positions at all (NoPE).
        logit_scale: Multiplies the logits, in place of 1 / sqrt(head_dim).
        norm_across_heads: With qk_norm, normalise all heads as one vector, as OLMo 2 does.
    """

    keys_in_any_order = takes_gaps = True
    # Private, since a plugin that subclasses this may use the plain names for its own purposes.
    _softcap: float | None = None
    _has_sinks = False
    _rope_fraction = 1.0
    _norm_across_heads = False

    def __init__(
        self,
        spec: LayerSpec,
        kv_heads: int | None = None,
        qk_norm: bool = False,
        qkv_bias: bool = False,
        softcap: float | None = None,
        sinks: bool = False,
        rope_fraction: float = 1.0,
        logit_scale: float | None = None,
        norm_across_heads: bool = False,
    ) -> None:
        super().__init__(spec)
        require(
            softcap is None or 0 < softcap < math.inf,
            f"`model.attention.softcap` must be positive, or null for no cap, not {softcap}.",
        )
        require(
            logit_scale is None or 0 < logit_scale < math.inf,
            f"`model.attention.logit_scale` must be positive, not {logit_scale}.",
        )
        require(qk_norm or not norm_across_heads, "`model.attention.norm_across_heads` needs qk_norm.")
        if logit_scale is not None:
            self.scale = logit_scale
        if rope_fraction != 1:
            rotated_channels(spec.head_dim, rope_fraction)
        self._softcap, self._has_sinks, self._rope_fraction = softcap, sinks, rope_fraction
        self._norm_across_heads = norm_across_heads

        def norm(heads: int) -> nn.Module:
            size = spec.head_dim * (heads if norm_across_heads else 1)
            return RMSNorm(size, spec.norm_eps) if qk_norm else nn.Identity()

        if sinks:
            self.sinks = nn.Parameter(torch.zeros(spec.heads))
        self.kv_heads = kv_heads = resolve_kv_heads(kv_heads, spec.heads)
        self.to_query = nn.Linear(spec.width, spec.heads * spec.head_dim, bias=qkv_bias)
        self.query_norm = norm(spec.heads)
        if spec.owns_memory:
            self.to_key = nn.Linear(spec.width, kv_heads * spec.head_dim, bias=qkv_bias)
            self.to_value = nn.Linear(spec.width, kv_heads * spec.head_dim, bias=qkv_bias)
            self.key_norm = norm(kv_heads)

    def query(self, x: Tensor, tokens: Tokens) -> Tensor:
        return tokens.rotate(self._normed(self.query_norm, self.to_query(x)), self._rope_fraction)

    def memory(self, x: Tensor, tokens: Tokens) -> Memory:
        keys = tokens.rotate(self._normed(self.key_norm, self.to_key(x)), self._rope_fraction)
        return {"k": keys, "v": self.split_heads(self.to_value(x))}

    def _normed(self, norm: nn.Module, t: Tensor) -> Tensor:
        """Split into heads, before or after the norm."""
        return (
            self.split_heads(norm(t)) if self._norm_across_heads else cast(Tensor, norm(self.split_heads(t)))
        )

    def score_mod(self, memory: Memory, tokens: Tokens) -> ScoreMod | None:
        if (cap := self._softcap) is None:
            return None
        return lambda score, batch, head, query, key: cap * torch.tanh(score / cap)

    def sink_logits(self) -> Tensor | None:
        return self.sinks if self._has_sinks else None

    def kernel_task(self) -> Task:
        if selection_of(self):
            return "selection"
        return "softmax" if self._softcap is None and not self._has_sinks else "score_mod"

    def bilinear_forms(self) -> tuple[Tensor, Tensor] | None:
        if not self.spec.owns_memory:
            return None
        queries = self.split_heads(self.to_query.weight.T).transpose(0, 1)
        keys = self.split_heads(self.to_key.weight.T).transpose(0, 1)
        return queries, keys.repeat_interleave(len(queries) // len(keys), dim=0)

    def as_teacher(self, moments: Tensor, rotary: Rotary) -> Teacher | None:
        def heads(linear: nn.Linear) -> Tensor:
            bias = torch.zeros_like(linear.weight[:, 0]) if linear.bias is None else linear.bias
            return torch.cat([linear.weight, bias[:, None]], dim=1).to(moments).view(-1, size, len(moments))

        def gain(norm: nn.Module, projection: Tensor) -> Tensor:
            """What the norm does to a vector whose channels have their usual sizes."""
            usual = (projection @ moments * projection).sum(dim=-1).sqrt().clamp(min=1e-6)
            return self._normed(norm, usual.flatten().to(self.out.weight)).to(usual) / usual

        if not self.spec.owns_memory:
            return None
        size = self.spec.head_dim
        query, key, value = map(heads, (self.to_query, self.to_key, self.to_value))
        out = self.split_heads(self.out.weight.to(moments)).transpose(0, 1)
        rotated = rotated_channels(size, self._rope_fraction)
        frequencies = (
            rotary.frequencies(rotated, moments.dtype, moments.device) if rotated else moments[0, :0]
        )
        gains = gain(self.query_norm, query), gain(self.key_norm, key)
        return Teacher(query, key, value, out, moments, self.scale or size**-0.5, frequencies, *gains)

    def start_from(self, teacher: Teacher) -> bool:
        """Merge each group's heads by their principal components. A copy already holds more heads exactly."""
        if self.kv_heads % len(teacher.key):
            values, out = merged_values(teacher, self.kv_heads)
            teacher.write(self.to_value, values)
            self.out.weight.data.copy_(out.transpose(0, 1).flatten(1))
            if isinstance(self.key_norm, nn.Identity):  # A norm lets no factor pass, so keys keep their mean.
                keys, queries = merged_keys(teacher.without_norms(), self.kv_heads)
                teacher.write(self.to_key, keys)
                teacher.write(
                    self.to_query, queries * teacher.scale / (self.scale or self.spec.head_dim**-0.5)
                )
        return True

    def llama_weights(self) -> dict[str, Tensor] | None:
        if not self.spec.owns_memory or self.kernel_task() != "softmax" or self._rope_fraction != 1:
            return None
        return {
            f"{theirs}.{name}": weight
            for ours, theirs in LLAMA_NAMES.items()
            for name, weight in self.get_submodule(ours).named_parameters()
        }


@register("mha")
class MultiHeadAttention(GroupedQueryAttention):
    """Every query head has a key and value head of its own.

    Args:
        qk_norm: Apply RMSNorm to each head's queries and keys.
        qkv_bias: Give the query, key and value projections a bias.
        softcap: This and the further arguments are those of gqa.
    """

    def __init__(
        self,
        spec: LayerSpec,
        qk_norm: bool = False,
        qkv_bias: bool = False,
        softcap: float | None = None,
        sinks: bool = False,
        rope_fraction: float = 1.0,
        logit_scale: float | None = None,
        norm_across_heads: bool = False,
    ) -> None:
        super().__init__(
            spec, spec.heads, qk_norm, qkv_bias, softcap, sinks, rope_fraction, logit_scale, norm_across_heads
        )


@register("mqa")
class MultiQueryAttention(GroupedQueryAttention):
    """All query heads share one key and value head.

    Args:
        qk_norm: Apply RMSNorm to each head's queries and keys.
        qkv_bias: Give the query, key and value projections a bias.
        softcap: This and the further arguments are those of gqa.
    """

    def __init__(
        self,
        spec: LayerSpec,
        qk_norm: bool = False,
        qkv_bias: bool = False,
        softcap: float | None = None,
        sinks: bool = False,
        rope_fraction: float = 1.0,
        logit_scale: float | None = None,
        norm_across_heads: bool = False,
    ) -> None:
        super().__init__(
            spec, 1, qk_norm, qkv_bias, softcap, sinks, rope_fraction, logit_scale, norm_across_heads
        )
