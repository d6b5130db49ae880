"""Chooses a kernel for each kind of layer that a network has."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from attention.kernels import (
    BACKENDS,
    Backend,
    KernelChoice,
    LogitChange,
    Mask,
    Parts,
    Task,
    Updates,
    choose_kernel,
)
from attention.kernels.chunked import Chunked
from attention.kernels.eager import Eager
from attention.kernels.kernel import PORTABLE, PerTask, Special
from attention.kernels.self_test import disagreement, forgetting_test, step_test
from attention.kernels.xformers.split import SplitKeys
from attention.operations.recurrence import Form
from attention.operations.softmax import Forgetting
from decoder.architecture import Architecture
from decoder.description import on_meta, skeleton
from decoder.network import Decoder

TRIAL_TOKENS = 256


@dataclass(frozen=True)
class Kernels(KernelChoice):
    """The names and reasons of a network's kernels, joined, and the backend that runs them."""

    backend: Backend


def tasks_of(architecture: Architecture) -> list[Task]:
    """What each attention needs of a kernel."""
    return [attention.kernel_task() for attention in skeleton(architecture).attentions]


def choose_kernels(
    architecture: Architecture, name: str, device: torch.device, dtype: torch.dtype = torch.float32
) -> Kernels:
    """`choose_kernel` for each task of this network, and for each form of its recurrences."""
    tasks, size = dict.fromkeys(tasks_of(architecture)), architecture.shape.head_size
    # On a CPU, `auto` has nothing to choose from.
    needs = _Needs() if (name, device.type) == ("auto", "cpu") else on_meta(partial(_needs_of, architecture))
    choices: dict[Task | Special, KernelChoice] = {}
    for task in tasks:
        forms: list[Form | None] = [*needs.forms] if task == "recurrence" else []
        for form in forms or [None]:
            trial = partial(_trial, architecture, form or task, device, dtype)
            choices[form or task] = choose_kernel(name, device, dtype, size, task, trial, form)
    backends = {key: BACKENDS[choice.name] for key, choice in choices.items()}
    reasons = {choice.name: choice.reason for choice in choices.values()}
    for key, label, backend, fault in _specialists(needs, reasons.keys(), device, dtype, size):
        if fault is None:
            backends[key], reasons[label] = backend, "it agreed with the reference in a self-test at start-up"
        else:
            general = "xformers" if key == "step" else "flex"
            reasons[general] += f", but {label} is not used: {fault}"
    if len(reasons) == 1:
        ((only, reason),) = reasons.items()
        return Kernels(only, reason, BACKENDS[only])
    return Kernels("+".join(reasons), "; ".join(map(": ".join, reasons.items())), PerTask(backends))


class _Needs(Eager):
    """Notes what a network asks of its kernels.

    Attributes:
        steps: The query heads, KV heads and head size of each decoding step that a fused kernel could take.
    """

    def __init__(self) -> None:
        self.forms: dict[Form, None] = {}
        self.steps: set[tuple[int, int, int]] = set()
        self.forgets = False

    def __call__(self, query: Tensor, keys: Parts, values: Parts, mask: Mask, scale: float) -> Tensor:
        if query.shape[1] == len(keys) == len(values) == 1 and keys[0].shape == values[0].shape:
            self.steps.add((query.shape[2], keys[0].shape[2], query.shape[3]))
        return super().__call__(query, keys, values, mask, scale)

    def modified(
        self, query: Tensor, keys: Parts, values: Parts, mask: Mask, scale: float, change: LogitChange
    ) -> Tensor:
        self.forgets |= isinstance(change.score_mod, Forgetting)
        return super().modified(query, keys, values, mask, scale, change)

    def recurrent(
        self, query: Tensor, updates: Updates, mask: Mask, scale: float, state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        self.forms[updates.form] = None
        return Chunked().recurrent(query, updates, mask, scale, state)

    def keys_at_once(self, query: Tensor, keys: int) -> int:
        return keys


@torch.no_grad()
def _needs_of(architecture: Architecture, device: torch.device) -> _Needs:
    with device:
        decoder, ids = Decoder(_shallow(architecture)).eval(), torch.zeros(1, TRIAL_TOKENS, dtype=torch.long)
    decoder.backend = needs = _Needs()
    decoder.hidden(ids, cache=(cache := decoder.new_cache(TRIAL_TOKENS + 1)))
    with suppress(Exception):  # An attention that cannot decode may still train.
        decoder.hidden(ids[:, :1], cache=cache)
    return needs


def _specialists(
    needs: _Needs, chosen: Collection[str], device: torch.device, dtype: torch.dtype, head_size: int
) -> Iterator[tuple[Special, str, Backend, str | None]]:
    """The kernels that take a part of a fast kernel's task, each with its name and why it cannot, or None."""
    if dtype.itemsize == 2 and needs.steps and "xformers" in chosen:
        faults = (step_test(SplitKeys(), device, dtype, *sizes) for sizes in sorted(needs.steps))
        yield "step", "splitk", SplitKeys(), next(filter(None, faults), None)
    if dtype.itemsize == 2 and needs.forgets and "flex" in chosen:
        fla = BACKENDS["fla"]
        yield (
            "forgetting",
            "fla",
            fla,
            fla.unavailable_reason(device) or forgetting_test(fla, device, dtype, head_size),
        )


def _shallow(architecture: Architecture) -> Architecture:
    """One layer of each attention. With outputs that start at zero, any two kernels would agree."""
    layers = max(len(architecture.attention.pattern), 2)
    # With a small epsilon, the norm of a head near zero would magnify any rounding.
    shape = replace(architecture.shape, layers=layers, ffn_width=64, learned_positions=None, norm_eps=1e-3)
    return Architecture(architecture.attention, TRIAL_TOKENS, shape, init="fan_in")


def _trial(
    architecture: Architecture, task: Task | Form, device: torch.device, dtype: torch.dtype, backend: Backend
) -> str | None:
    """Try the network's own layers, since a kernel may not take every `score_mod` or every size of state."""
    if task == "softmax":
        return None
    with torch.inference_mode(False):
        decoder = Decoder(_shallow(architecture)).to(device).eval()
        ids = torch.arange(TRIAL_TOKENS, device=device).expand(2, -1)

    def work(backend: Backend) -> Sequence[Tensor]:
        decoder.backend = PerTask({task: backend})
        with torch.autocast(device.type, dtype) if dtype.itemsize == 2 else nullcontext():
            states = decoder.hidden(ids)
        trained = [p for block in decoder.blocks for p in block.attention.parameters() if p.requires_grad]
        gradients = torch.autograd.grad(states.float().sin().sum(), trained, materialize_grads=True)
        return states, torch.cat([gradient.flatten() for gradient in gradients])

    return disagreement(work, backend, PORTABLE["recurrence" if isinstance(task, Form) else task], dtype)
