"""The base class of a layer with any update of a state of fixed size."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attention.cache import Memory
from attention.kernels import Kernel, Task
from attention.kernels.kernel import serving
from attention.operations.scan import Rule, Update
from attention.precision import at_least_fp32, without_autocast
from attention.stateful import Stateful


class Scan(Stateful):
    """A recurrence that is written for one token. It runs in fp32, and starts again with each document.

    It has `query`, `memory` and `output` as any attention does, and its queries are not scaled.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "step" in vars(cls) and "chunk" not in vars(cls):  # Its parent's would no longer equal it.
            cls.chunk = Scan.chunk  # type: ignore[method-assign]

    def start(self, rows: int) -> Memory:
        """The state before a document's first token, as `[B, ...]` tensors."""
        raise NotImplementedError(f"{type(self).__name__} must define start(rows).")

    def step(self, state: Memory, query: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        """Take one token, without the time axis. Returns the heads, `[B, H, Dv]`, and the new state."""
        raise NotImplementedError(f"{type(self).__name__} must define step(state, query, memory).")

    def chunk(self, state: Memory, query: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        """`step` for several tokens of one document, with the time axis. Override it with a faster way."""
        heads = []
        for t in range(query.shape[1]):
            own, state = self.step(state, query[:, t], {name: entry[:, t] for name, entry in memory.items()})
            heads.append(own)
        return torch.stack(heads, dim=1), state

    def kernel_task(self) -> Task:
        return "scan"

    def _advance(self, query: Tensor, memory: Memory, kernel: Kernel, state: Memory) -> tuple[Tensor, Memory]:
        wide = at_least_fp32(query)

        def widened(tensors: Memory) -> Memory:
            return {
                name: t.to(wide) if t.is_floating_point() else t.to(wide.device)
                for name, t in tensors.items()
            }

        narrow = any(p.is_floating_point() and p.element_size() < 4 for p in self.parameters())
        own_chunk = (
            partial(_exactly, "chunk", self.chunk, narrow) if type(self).chunk is not Scan.chunk else None
        )
        rule = Rule(widened(self.start(len(query))), partial(_exactly, "step", self.step, narrow), own_chunk)
        heads, last = serving(kernel.backend, "scan").scan(
            rule, wide, widened(memory), kernel.mask, state or rule.first
        )
        # Copies, since a view would keep a whole pass's tensor in the cache.
        return heads.to(query.dtype), {name: t.clone() for name, t in last.items()}


def _exactly(
    called: str, method: Update, narrow: bool, state: Memory, query: Tensor, memory: Memory
) -> tuple[Tensor, Memory]:
    with without_autocast(query), _WeightsInFp32() if narrow else nullcontext():
        heads, new = method(dict(state), query, memory)
    before, after = ({name: list(t.shape) for name, t in one.items()} for one in (state, new))
    if before != after:
        raise ValueError(f"`{called}` changed the state's shape from {before} to {after}.")
    if heads.shape[:-2] != query.shape[: 1 if called == "step" else 2]:
        raise ValueError(f"`{called}` gave the heads {list(heads.shape)} for {list(query.shape)}.")
    return heads, {name: t.to(state[name].dtype) for name, t in new.items()}


class _WeightsInFp32(TorchFunctionMode):
    """Widens a 16-bit weight where the update uses it, and leaves the layer's others alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return at_least_fp32(value) if isinstance(value, Tensor) and value.is_floating_point() else value

        return func(*map(widened, args), **{name: widened(value) for name, value in (kwargs or {}).items()})
