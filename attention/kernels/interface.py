"""What a kernel's backend is given, and what it must return."""

from typing import ClassVar, Literal, get_args

import torch
from torch import Tensor

from attention.operations.mask import Mask
from attention.operations.recurrence import Updates
from attention.operations.scan import Rule, State
from attention.operations.selection import Chosen
from attention.operations.softmax import LogitChange, Parts

Task = Literal["softmax", "score_mod", "weigh", "selection", "recurrence", "scan"]
"""What a layer needs of a kernel. `score_mod` includes sinks, and the next two a `score_mod`."""
TASKS: tuple[Task, ...] = get_args(Task)
CPU_SCORES, GPU_SCORES = 2**21, 2**27


class Backend:
    """One implementation of some of the tasks. It defines the method of each.

    Attributes:
        tasks: What it can do. A backend that runs anywhere stands in for the rest.
        static_from: Over a cache of so many tokens it wants static decoding steps, even uncompiled ones.
    """

    tasks: ClassVar[tuple[Task, ...]] = ("softmax",)
    static_from: int | None = None

    def __call__(self, query: Tensor, keys: Parts, values: Parts, mask: Mask, scale: float) -> Tensor:
        """The task `softmax`: attend from the queries `[B, T, H, Dk]`, giving `[B, T, H, Dv]`."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__, or not list softmax.")

    def modified(
        self, query: Tensor, keys: Parts, values: Parts, mask: Mask, scale: float, change: LogitChange
    ) -> Tensor:
        """The tasks `score_mod` and `weigh`: the same, with changed logits or another normaliser."""
        raise NotImplementedError(f"{type(self).__name__} must define modified, or not list score_mod.")

    def selected(
        self,
        query: Tensor,
        keys: Parts,
        values: Parts,
        mask: Mask,
        scale: float,
        change: LogitChange | None,
        chosen: Chosen,
    ) -> Tensor:
        """The task `selection`: the same, over only the chosen keys."""
        raise NotImplementedError(f"{type(self).__name__} must define selected, or not list selection.")

    def queries_at_once(self, query: Tensor, keys: int) -> int:
        """For how many queries a selection holds its scores at a time."""
        values = CPU_SCORES if query.is_cpu else GPU_SCORES
        return max(values // (len(query) * query.shape[2] * keys), 32) if query.shape[1] > 32 else 32

    def recurrent(
        self, query: Tensor, updates: Updates, mask: Mask, scale: float, state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The task `recurrence`: returns `[B, T, H, Dv]` and the last state, `[B, H, Dk, Dv]` in fp32.

        The state starts as `state`, or as zero, and is zero again wherever `mask.positions` is 0.
        """
        raise NotImplementedError(f"{type(self).__name__} must define recurrent, or not list recurrence.")

    def scan(
        self, rule: Rule, query: Tensor, memory: State, mask: Mask, state: State
    ) -> tuple[Tensor, State]:
        """The task `scan`: the same for a layer's own update."""
        raise NotImplementedError(f"{type(self).__name__} must define scan, or not list it.")

    def keys_at_once(self, query: Tensor, keys: int) -> int:
        """How many keys `decode_in_blocks` rebuilds at a time. Only with all of them does it call this."""
        return keys

    def unavailable_reason(self, device: torch.device) -> str | None:
        """Why this backend cannot run on the device. None if it can."""
        return None

    def when_compiled(self) -> "Backend":
        """The backend that replaces this one under `torch.compile`, so that it can be tested too."""
        return self
