"""The base class of linear attentions and state-space layers, which fold their memory into a matrix."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from attention.cache import Memory
from attention.kernels import Kernel, Mask, Task, Updates
from attention.kernels.fused import repeat_heads
from attention.precision import at_least_fp32
from attention.stateful import Stateful

# What `memory` may return, each with its shapes.
ENTRIES = {
    "k": "[B, T, G, Dk]",
    "v": "[B, T, G, Dv]",
    "log_decay": "[B, T, H] or [B, T, H, Dk]",
    "beta": "[B, T, H]",
    "a": "[B, T, G, Dk]",
    "b": "[B, T, G, Dk]",
    "skip": "[B, T, H, Dv]",
    "extra": "[B, T, H, X]",
}
# With sub-steps these have an axis for them, after T.
OF_EACH_STEP = ("k", "v", "beta", "a", "b")


class Recurrent(Stateful):
    """An attention whose cache is a matrix S, `[Dk, Dv]`, for each head. It is zero as a document starts.

    `memory` returns `k` and `v`, and any of `log_decay` (at most 0), `a` with `b`, and `skip`. A token does:

        S <- diag(exp(log_decay)) S + b (a^T S) + k v^T
        head = scale S^T q + skip

    `beta`, in place of `a` and `b`, gives the delta rule: S decays, and then gains beta k (v - S^T k)^T.

    With an axis of n sub-steps after T, `k`, `v`, `beta`, `a` and `b` update the state n times for each
    token. The decay belongs to the first. An entry `extra` reaches `output` as more channels of the heads.

    Attributes:
        heads_in_fp32: `output` gets the heads before they are rounded to 16 bits. Set it if that divides one
            sum over the tokens by another, since such sums outgrow fp16.
    """

    heads_in_fp32 = False

    def kernel_task(self) -> Task:
        return "recurrence"

    def _advance(self, query: Tensor, memory: Memory, kernel: Kernel, state: Memory) -> tuple[Tensor, Memory]:
        steps = memory["k"].shape[2] if "k" in memory and memory["k"].ndim == 5 else None
        _require_shapes(query, memory, steps)
        if steps is None:
            heads, last = kernel.recur(query, _updates(query, memory), state.get("S"))
        else:
            heads, last = _in_sub_steps(query, memory, kernel, state.get("S"), steps)
        heads = at_least_fp32(heads) if self.heads_in_fp32 else heads.to(query.dtype)
        if query.dtype == torch.float16:  # A division by an overflow would give zero, which no check notices.
            heads = heads.masked_fill(heads.isinf(), torch.nan)
        if "skip" in memory:
            heads = heads + memory["skip"].to(heads.dtype)
        if "extra" in memory:
            heads = torch.cat([heads, memory["extra"].to(heads.dtype)], dim=-1)
        return heads, {"S": last}


def _in_sub_steps(
    query: Tensor, memory: Memory, kernel: Kernel, state: Tensor | None, steps: int
) -> tuple[Tensor, Tensor]:
    """Each becomes a token of its own, and the query reads the state after the last."""

    def spread(t: Tensor, place: int) -> Tensor:
        return functional.pad(t[:, :, None], (*[0, 0] * (t.ndim - 2), place, steps - 1 - place)).flatten(1, 2)

    def finer(positions: Tensor | None) -> Tensor | None:
        if positions is None:
            return None
        return (positions[..., None] * steps + torch.arange(steps, device=positions.device)).flatten(1)

    longer = {name: memory[name].flatten(1, 2) for name in OF_EACH_STEP if name in memory}
    longer |= {"log_decay": spread(memory["log_decay"], 0)} if "log_decay" in memory else {}
    mask = Mask(finer(kernel.mask.positions), host_positions=finer(kernel.mask.host_positions))
    heads, state = replace(kernel, mask=mask).recur(spread(query, steps - 1), _updates(query, longer), state)
    return heads[:, steps - 1 :: steps], state


def _updates(query: Tensor, memory: Memory) -> Updates:
    """The memory with a head for each query head."""
    keys, values = (repeat_heads(memory[name], query.shape[2]) for name in ("k", "v"))
    a, b = (repeat_heads(memory[name], query.shape[2]) if name in memory else None for name in ("a", "b"))
    log_decay, beta = (
        t[..., None] if t is not None and t.ndim == 3 else t for t in map(memory.get, ("log_decay", "beta"))
    )
    return Updates(keys, values, log_decay, beta, a, b)


def _require_shapes(query: Tensor, memory: Memory, steps: int | None) -> None:
    """A misspelt name or a wrong shape must not pass."""
    paired = ("a" in memory) == ("b" in memory) and not ("a" in memory and "beta" in memory)
    if not ({"k", "v"} <= memory.keys() <= ENTRIES.keys() and paired):
        raise ValueError(
            "A recurrent layer's memory has k and v, either beta or a with b if it likes, and any of "
            f"log_decay, skip and extra. This one has {', '.join(memory)}."
        )
    for name, t in memory.items():
        stepped = steps is not None and name in OF_EACH_STEP
        one = t[:, :, 0] if stepped and t.ndim > 3 and t.shape[2] == steps else t
        if query.ndim != 4 or (stepped and one is t) or not _fits(name, one, query, memory["v"]):
            wanted = ENTRIES[name].replace("T", f"T, {steps}") if stepped else ENTRIES[name]
            raise ValueError(
                f"memory[{name!r}] is {list(t.shape)}, and should be {wanted}, where the queries "
                f"[B, T, H, Dk] are {list(query.shape)} and G divides H."
            )


def _fits(name: str, t: Tensor, query: Tensor, values: Tensor) -> bool:
    per_head = query.shape[:3]
    if name in ("k", "v", "a", "b"):
        grouped = t.ndim == 4 and t.shape[:2] == query.shape[:2] and query.shape[2] % t.shape[2] == 0
        return grouped and (name == "v" or t.shape[3] == query.shape[3])
    if name in ("skip", "extra"):
        return t.shape[:-1] == per_head and (name == "extra" or t.shape[-1] == values.shape[-1])
    return t.shape in (per_head, (*per_head, 1)) or (name == "log_decay" and t.shape == query.shape)
