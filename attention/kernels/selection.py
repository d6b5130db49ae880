"""Chooses the backend for a task, and tests it before trusting it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from attention.errors import ConfigError
from attention.kernels.interface import Backend, Task
from attention.kernels.kernel import PORTABLE
from attention.kernels.registry import BACKENDS, require_kernel
from attention.kernels.self_test import self_test
from attention.kernels.xformers.library import missing_operator
from attention.operations.recurrence import Form

# For each task, what `auto` tries first and what it falls back to.
AUTO: dict[Task, tuple[str, str]] = {
    "softmax": ("xformers", "sdpa"),
    "score_mod": ("flex", "blocked"),
    "weigh": ("blocked", "blocked"),
    "selection": ("flex", "gather"),
    "recurrence": ("fla", "chunked"),
    "scan": ("looped", "looped"),
}


@dataclass(frozen=True)
class KernelChoice:
    """A key of `BACKENDS`, and the reason for it."""

    name: str
    reason: str


def choose_kernel(
    name: str,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    head_dim: int = 64,
    task: Task = "softmax",
    trial: Callable[[Backend], str | None] = lambda backend: None,
    form: Form | None = None,
) -> KernelChoice:
    """Resolve `auto`, or confirm that the named backend works here, for heads of this size.

    A backend that does not do this task leaves it to `auto`, so that one name suits a hybrid or a sweep.

    Args:
        trial: A further test of a backend. It returns why that fails, or None.
        form: The kind of recurrence to test it on.
    """
    require_kernel(name)
    fast, portable = AUTO[task]
    asked = name != "auto" and task in BACKENDS[name].tasks
    if asked and name in (portable, "eager"):
        return KernelChoice(name, "asked for")
    if (chosen := name if asked else fast) == portable:
        return KernelChoice(portable, "no fused kernel takes this operation")
    backend = BACKENDS[chosen]
    reason = backend.unavailable_reason(device)
    if chosen == "xformers":
        reason = reason or missing_operator(device, head_dim)
    if (chosen, dtype.itemsize > 2) == ("fla", True):
        reason = reason or "fla-core needs a 16-bit precision"
    for one in [backend] if backend.when_compiled() is backend else [backend, backend.when_compiled()]:
        reason = reason or self_test(one, device, dtype, head_dim, task, form)
    reason = reason or trial(backend)
    if reason is None:
        reference = type(PORTABLE[task]).__name__ if task == "softmax" else "the reference"
        return KernelChoice(chosen, f"it agreed with {reference} in a self-test at start-up")
    if asked:
        raise ConfigError(f"The {name} kernel cannot run: {reason}. Use `model.kernel=auto` or {portable}.")
    return KernelChoice(portable, reason)
