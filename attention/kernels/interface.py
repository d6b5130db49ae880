"""What a kernel's backend is given, and what it must return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from attention.kernels.mask import Mask

Parts = tuple[Tensor, ...]
"""Keys or values split along their last axis. Each part is `[B, S, G, D]`, with its own head count G."""

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
"""`f(score, batch, head, query, key)`, as in FlexAttention. `query` and `key` index the S keys."""

Task = Literal["softmax", "score_mod", "recurrence"]
"""What a layer needs of a kernel. `score_mod` includes sinks."""


@dataclass(frozen=True, eq=False)
class LogitChange:
    """What an attention does to its logits before the softmax.

    Attributes:
        sinks: `[H]`: one more logit in each softmax, with no value behind it.
    """

    score_mod: ScoreMod | None = None
    sinks: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Updates:
    """What each token does to a recurrent state. `attention.Recurrent` has the equations.

    Attributes:
        keys: `[B, T, H, Dk]`.
        values: `[B, T, H, Dv]`.
        log_decay: `[B, T, H, 1]` for each head, or `[B, T, H, Dk]` for each channel.
        beta: `[B, T, H, 1]`, for the delta rule.
    """

    keys: Tensor
    values: Tensor
    log_decay: Tensor | None = None
    beta: Tensor | None = None


class Backend:
    """One implementation of some of the three tasks. It defines the method of each.

    Attributes:
        tasks: What it can do. A backend that runs anywhere stands in for the rest.
    """

    tasks: ClassVar[tuple[Task, ...]] = ("softmax",)

    def __call__(self, query: Tensor, keys: Parts, values: Parts, mask: Mask, scale: float) -> Tensor:
        """The task `softmax`: attend from the queries `[B, T, H, Dk]`, giving `[B, T, H, Dv]`."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__, or not list softmax.")

    def modified(
        self, query: Tensor, keys: Parts, values: Parts, mask: Mask, scale: float, change: LogitChange
    ) -> Tensor:
        """The task `score_mod`: the same, with changed logits."""
        raise NotImplementedError(f"{type(self).__name__} must define modified, or not list score_mod.")

    def recurrent(
        self, query: Tensor, updates: Updates, mask: Mask, scale: float, state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The task `recurrence`: returns `[B, T, H, Dv]` and the last state, `[B, H, Dk, Dv]` in fp32.

        The state starts as `state`, or as zero, and is zero again wherever `mask.positions` is 0.
        """
        raise NotImplementedError(f"{type(self).__name__} must define recurrent, or not list recurrence.")

    def unavailable_reason(self, device: torch.device) -> str | None:
        """Why this backend cannot run on the device. None if it can."""
        return None

    def when_compiled(self) -> "Backend":
        """The backend that replaces this one under `torch.compile`, so that it can be tested too."""
        return self
