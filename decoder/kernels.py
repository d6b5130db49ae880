"""Chooses a kernel for each kind of layer that a network has."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from attention.kernels import BACKENDS, Backend, KernelChoice, Task, choose_kernel
from attention.kernels.kernel import PORTABLE, PerTask
from attention.kernels.self_test import disagreement
from decoder.architecture import Architecture
from decoder.description import skeleton
from decoder.network import Decoder

TRIAL_TOKENS = 256


@dataclass(frozen=True)
class Kernels(KernelChoice):
    """The names and reasons of a network's kernels, joined, and the backend that runs them."""

    backend: Backend


def tasks_of(architecture: Architecture) -> list[Task]:
    """What each layer needs of a kernel."""
    return [block.attention.kernel_task() for block in skeleton(architecture).blocks]


def choose_kernels(
    architecture: Architecture, name: str, device: torch.device, dtype: torch.dtype = torch.float32
) -> Kernels:
    """`choose_kernel` for each task of this network."""
    choices: dict[Task, KernelChoice] = {}
    for task in dict.fromkeys(tasks_of(architecture)):
        trial = partial(_trial, architecture, task, device, dtype)
        choices[task] = choose_kernel(name, device, dtype, architecture.shape.head_size, task, trial)
    reasons = {choice.name: choice.reason for choice in choices.values()}
    if len(reasons) == 1:
        ((only, reason),) = reasons.items()
        return Kernels(only, reason, BACKENDS[only])
    return Kernels(
        "+".join(reasons),
        "; ".join(f"{one}: {reason}" for one, reason in reasons.items()),
        PerTask({task: BACKENDS[choice.name] for task, choice in choices.items()}),
    )


def _trial(
    architecture: Architecture, task: Task, device: torch.device, dtype: torch.dtype, backend: Backend
) -> str | None:
    """Try the network's own layers, since a kernel may not take every `score_mod` or every size of state."""
    if task == "softmax":
        return None
    layers = max(len(architecture.attention.pattern), 2)
    shape = replace(architecture.shape, layers=layers, ffn_width=64, learned_positions=None)
    with torch.inference_mode(False):
        # With outputs that start at zero, any two kernels would agree.
        decoder = Decoder(Architecture(architecture.attention, TRIAL_TOKENS, shape, init="fan_in"))
        decoder.to(device).eval()
        ids = torch.arange(TRIAL_TOKENS, device=device).expand(2, -1)

    def work(backend: Backend) -> Sequence[Tensor]:
        decoder.backend = PerTask({task: backend})
        with torch.autocast(device.type, dtype) if dtype.itemsize == 2 else nullcontext():
            states = decoder.hidden(ids)
        trained = [p for block in decoder.blocks for p in block.attention.parameters() if p.requires_grad]
        gradients = torch.autograd.grad(states.float().sin().sum(), trained, materialize_grads=True)
        return states, torch.cat([gradient.flatten() for gradient in gradients])

    return disagreement(work, backend, PORTABLE[task], dtype)
