"""What a layer calls: a backend together with that layer's masks, scale and change to the logits."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from attention.errors import require
from attention.kernels.blocked import Blocked
from attention.kernels.chunked import Chunked
from attention.kernels.gather import Gather, over_blocks
from attention.kernels.interface import Backend, Task
from attention.kernels.looped import Looped
from attention.kernels.sdpa import SDPA
from attention.operations.edits import Edits
from attention.operations.mask import Mask
from attention.operations.recurrence import Form, Updates
from attention.operations.selection import Blocks, Chosen
from attention.operations.softmax import Forgetting, LogitChange, Parts, reference
from attention.precision import compute_dtype

PORTABLE: dict[Task, Backend] = {
    "softmax": SDPA(),
    **dict.fromkeys(Blocked.tasks, Blocked()),
    "selection": Gather(),
    "recurrence": Chunked(),
    "scan": Looped(),
}
"""For each task, the backend that runs on any device."""


Special = Form | Literal["step", "forgetting"]
"""A part of a task that may have a backend of its own."""


@dataclass(frozen=True, eq=False)
class PerTask(Backend):
    """A backend for each kind of work that a network has."""

    backends: Mapping[Task | Special, Backend]

    @property
    def static_from(self) -> int | None:  # type: ignore[override]
        return self.backends["step"].static_from if "step" in self.backends else None


def serving(backend: Backend, task: Task, special: Special | None = None) -> Backend:
    """The backend that does this task in a decoder that was given `backend`."""
    if isinstance(backend, PerTask):
        return backend.backends.get(special or task) or backend.backends.get(task, PORTABLE[task])
    # A plain function may serve as a backend for softmax.
    return backend if task in getattr(backend, "tasks", Backend.tasks) else PORTABLE[task]


# Hashed by identity: torch 2.11 hashes a callable that it traces before its fields are set.
@dataclass(frozen=True, eq=False)
class Kernel:
    """A backend with the masks, the scale, the change to the logits and an analysis's edits of one layer.

    Attributes:
        blocks: What a layer with a selection chooses from.
        chosen: The keys that it has chosen, unless those are all.
    """

    backend: Backend
    mask: Mask
    scale: float = 1.0
    change: LogitChange | None = None
    edits: Edits | None = None
    blocks: Blocks | None = None
    chosen: Chosen | None = None

    def __call__(
        self, query: Tensor, keys: Tensor | Parts, values: Tensor | Parts, window: int | None = None
    ) -> Tensor:
        """Attend from `[B, T, H, Dk]` over `[B, S, Gk, Dk]` and `[B, S, Gv, Dv]`, to `[B, T, H, Dv]`.

        Neighbouring query heads share a key or value head. A tuple stands for the concatenation of its
        parts along the last axis, so that a decode step can read a part that all heads share in place.

        Args:
            window: The most keys that a query sees in this call, itself included.
        """
        # Under autocast a norm may return fp32 beside a projection's bf16.
        dtype, change = compute_dtype(query), self.change
        query, keys, values = query.to(dtype), as_parts(keys, dtype), as_parts(values, dtype)
        _check_shapes(query, keys, values, change)
        mask = self.mask if window is None else self.mask.within(window)
        if self.edits is not None:
            query = self.edits("query", query)
            if self.edits.need_weights:
                mask = mask if self.chosen is None else self.chosen.narrow(mask)
                return reference(query, keys, values, mask, self.scale, change or LogitChange(), self.edits)
        if self.chosen is not None:
            backend = serving(self.backend, "selection")
            return backend.selected(query, keys, values, mask, self.scale, change, self.chosen)
        if change is None:
            backend = serving(self.backend, "softmax", "step" if query.shape[1] == 1 else None)
            return backend(query, keys, values, mask, self.scale)
        forgets = isinstance(change.score_mod, Forgetting)
        backend = serving(self.backend, "score_mod", "forgetting" if forgets else None)
        if change.weigh is not None:
            backend = serving(self.backend, "weigh")
        return backend.modified(query, keys, values, mask, self.scale, change)

    def dense(
        self, query: Tensor, keys: Tensor | Parts, values: Tensor | Parts, window: int | None = None
    ) -> Tensor:
        """The same, whatever the layer has selected. A step still reads only its window."""
        if self.chosen is None or window is None or query.shape[1] > 1:
            return replace(self, chosen=None)(query, keys, values, window)
        newest = replace(
            self.chosen, starts=self.chosen.own.expand(len(query), 1)[:, None, None] + 1 - window
        )
        return replace(self, chosen=replace(newest, size=window))(query, keys, values, window)

    @property
    def pooled(self) -> dict[str, Tensor]:
        """What `Attention.pool` gave for every block so far."""
        require(self.blocks is not None, "Only a layer that makes a selection has pooled blocks.")
        return self.blocks.pooled  # type: ignore[union-attr]

    def over_blocks(self, query: Tensor, keys: Tensor | Parts, values: Tensor | Parts) -> Tensor:
        """Attend over the finished blocks, with keys and values `[B, N, G, D]` that are made of `pooled`."""
        assert self.blocks is not None
        dtype = compute_dtype(query)
        parts = as_parts(keys, dtype), as_parts(values, dtype)
        return over_blocks(query.to(dtype), *parts, self.blocks, self.mask, self.scale)

    def recur(self, query: Tensor, updates: Updates, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Fold the updates into the state, and read it with each query. Also returns the last state."""
        backend = serving(self.backend, "recurrence", updates.form)
        return backend.recurrent(query, updates, self.mask, self.scale, state)


def as_parts(t: Tensor | Parts, dtype: torch.dtype) -> Parts:
    return (t.to(dtype),) if isinstance(t, Tensor) else tuple(part.to(dtype) for part in t)


def _check_shapes(query: Tensor, keys: Parts, values: Parts, change: LogitChange | None) -> None:
    """Backends pad the narrower head, which would hide a key of the wrong size."""
    if change is not None and change.sinks is not None and change.sinks.shape != query.shape[2:3]:
        raise ValueError(
            f"`sink_logits` gave {list(change.sinks.shape)}, and should give [H={query.shape[2]}]."
        )
    misfits = query.ndim != 4 or [t for t in (*keys, *values) if t.ndim != 4 or query.shape[2] % t.shape[2]]
    if misfits or sum([t.shape[3] for t in keys]) != query.shape[3]:
        raise ValueError(
            "A kernel takes queries [B, T, H, Dk], keys [B, S, Gk, Dk] and values [B, S, Gv, Dv], where Gk "
            f"and Gv divide H. It got queries {list(query.shape)}, keys {[list(t.shape) for t in keys]} "
            f"and values {[list(t.shape) for t in values]}."
        )
