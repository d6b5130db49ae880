"""The base class of linear attentions and state-space layers, which fold their memory into a state."""

import torch
from torch import Tensor

from attention.base import Attention, Context, kernel_of, project
from attention.cache import Memory
from attention.cache.store import keep
from attention.errors import ConfigError, require
from attention.kernels import Task, Updates
from attention.kernels.fused import repeat_heads
from attention.precision import at_least_fp32, compute_dtype
from attention.spec import LayerSpec

# What `memory` may return, each with its shapes.
ENTRIES = {
    "k": "[B, T, G, Dk]",
    "v": "[B, T, G, Dv]",
    "log_decay": "[B, T, H] or [B, T, H, Dk]",
    "beta": "[B, T, H]",
    "skip": "[B, T, H, Dv]",
}


class Recurrent(Attention):
    """An attention whose cache is a matrix S, `[Dk, Dv]`, for each head. It is zero as a document starts.

    `memory` returns `k` and `v`, and any of `log_decay` (at most 0), `beta` and `skip`. For each token:

        S <- diag(exp(log_decay)) S
        u  = beta (v - S^T k), which is the delta rule, or without beta, u = v
        S <- S + k u^T
        head = scale S^T q + skip

    Attributes:
        heads_in_fp32: `output` gets the heads before they are rounded to 16 bits. Set it if that divides one
            sum over the tokens by another, since such sums outgrow fp16.
    """

    keys_in_any_order = True  # It caches none.
    heads_in_fp32 = False

    def __init__(self, spec: LayerSpec) -> None:
        require(
            spec.owns_memory,
            f"{type(self).__name__} is recurrent, so it has no KV cache that layers could share. "
            "Set `model.layer_groups.share` to weights or to a submodule.",
        )
        for method in ("expand", "attend", "decode", "score_mod", "sink_logits", "weigh"):
            require(
                getattr(type(self), method) is getattr(Attention, method),
                f"{type(self).__name__} defines {method}, which belongs to softmax attention. "
                "A recurrent layer would never call it.",
            )
        super().__init__(spec)

    def kernel_task(self) -> Task:
        return "recurrence"

    def forward(self, x: Tensor, context: Context, memory: Memory | None = None) -> tuple[Tensor, Memory]:
        """Returns the output, and the memory of the new tokens."""
        if context.kernel.mask.blocked:
            raise ConfigError(
                f"{type(self).__name__} is recurrent, so no pair of tokens can be masked in it."
            )
        query, memory = project(self, x, context)
        kernel, slot = kernel_of(self, x, query, memory, context), context.slot
        dtype, state = compute_dtype(x), None if slot is None else slot.store.state.get("S")
        heads, state = kernel.recur(query.to(dtype), _updates(query, memory), state)
        if slot is not None:
            keep(slot.store.state, {"S": state}, slot.step)
        heads = at_least_fp32(heads) if self.heads_in_fp32 else heads.to(dtype)
        if dtype == torch.float16:  # A division by an overflow would give zero, which no check notices.
            heads = heads.masked_fill(heads.isinf(), torch.nan)
        if "skip" in memory:
            heads = heads + memory["skip"].to(heads.dtype)
        return self.output(kernel.edits("heads", heads) if kernel.edits else heads, x), memory


def _updates(query: Tensor, memory: Memory) -> Updates:
    """The memory with a head for each query head. A misspelt name or a wrong shape must not pass."""
    if not {"k", "v"} <= memory.keys() <= ENTRIES.keys():
        raise ValueError(
            "A recurrent layer's memory has k and v, and any of log_decay, beta and skip. "
            f"This one has {', '.join(memory)}."
        )
    for name, t in memory.items():
        if query.ndim != 4 or not _fits(name, t, query, memory["v"]):
            raise ValueError(
                f"memory[{name!r}] is {list(t.shape)}, and should be {ENTRIES[name]}, where the queries "
                f"[B, T, H, Dk] are {list(query.shape)} and G divides H."
            )
    keys, values = (repeat_heads(memory[name], query.shape[2]) for name in ("k", "v"))
    log_decay, beta = (
        t[..., None] if t is not None and t.ndim == 3 else t for t in map(memory.get, ("log_decay", "beta"))
    )
    return Updates(keys, values, log_decay, beta)


def _fits(name: str, t: Tensor, query: Tensor, values: Tensor) -> bool:
    per_head = query.shape[:3]
    if name in ("k", "v"):
        grouped = t.ndim == 4 and t.shape[:2] == query.shape[:2] and query.shape[2] % t.shape[2] == 0
        return grouped and (name == "v" or t.shape[3] == query.shape[3])
    if name == "skip":
        return t.shape == (*per_head, values.shape[-1])
    return t.shape in (per_head, (*per_head, 1)) or (name == "log_decay" and t.shape == query.shape)
