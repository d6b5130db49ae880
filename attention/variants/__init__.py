"""The built-in attentions. Importing a module registers its mechanism."""

from attention.plugins.registry import reserve
from attention.variants import (
    alibi,
    differential,
    eg_mla,
    forgetting,
    gated,
    gqa,
    gta,
    low_rank,
    lrkv,
    mla,
    parallel,
    recurrent,
    sigmoid,
    softpick,
    sparse,
    stick_breaking,
    tpa,
    value_residual,
)

# The first release's names. A plugin may be older than any other built-in one, and then keeps its name.
reserve("differential", "eg_mla", "gated", "gqa", "gta", "lrkv", "mha", "mla", "mqa", "tpa")

__all__ = [
    "alibi",
    "differential",
    "eg_mla",
    "forgetting",
    "gated",
    "gqa",
    "gta",
    "low_rank",
    "lrkv",
    "mla",
    "parallel",
    "recurrent",
    "sigmoid",
    "softpick",
    "sparse",
    "stick_breaking",
    "tpa",
    "value_residual",
]
