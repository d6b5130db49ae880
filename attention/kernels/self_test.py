"""Compares a backend's outputs and gradients with those of one that is known to be right."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from attention.kernels.eager import Eager
from attention.kernels.interface import Backend, Task
from attention.kernels.kernel import PORTABLE, Kernel
from attention.operations.mask import Mask
from attention.operations.recurrence import Updates
from attention.operations.softmax import LogitChange, ScoreMod

# A document spans several of a kernel's tiles, which hold up to 128 tokens, and ends inside one.
DOCUMENT = 263
# FlexAttention takes whole tiles only.
LENGTHS: dict[Task, int] = {"softmax": 301, "score_mod": 384, "weigh": 301, "recurrence": 301}

Work = Callable[[Backend], Sequence[Tensor]]


def self_test(
    backend: Backend, device: torch.device, dtype: torch.dtype, head_dim: int, task: Task = "softmax"
) -> str | None:
    """Try the task under each kind of mask. Returns None if the backend agrees with the reference."""
    with torch.inference_mode(False):
        generator, length = torch.Generator().manual_seed(0), LENGTHS[task]
        inputs = torch.randn(4, 2, length, 2, head_dim, generator=generator).to(device, dtype)
        positions = (torch.arange(length, device=device) % DOCUMENT).expand(2, -1)
        masks = [Mask(), Mask(positions), Mask(positions, window=5)]
        reference = PORTABLE[task] if task == "softmax" else Eager()
        reasons = (disagreement(work, backend, reference, dtype) for work in _cases(task, inputs, masks))
        return next(filter(None, reasons), None)


def disagreement(work: Work, backend: Backend, reference: Backend, dtype: torch.dtype) -> str | None:
    """How the backend fails at this work. None if each of its results is close to the reference's."""
    tolerance = 5e-2 if dtype.itemsize == 2 else 5e-3
    with torch.inference_mode(False), torch.enable_grad():
        try:
            errors = [
                (mine.float() - theirs.float()).abs().max() / theirs.abs().max().float().clamp(min=1e-6)
                for mine, theirs in zip(work(backend), work(reference), strict=True)
            ]
        except Exception as error:  # A broken build can raise anything, and `auto` must survive it.
            return f"its self-test raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    difference = float(torch.stack(errors).detach().max())
    name = "the reference" if isinstance(reference, Eager) else type(reference).__name__
    return None if difference <= tolerance else f"its self-test differed from {name} by {difference:.2g}"


def _cases(task: Task, inputs: Tensor, masks: list[Mask]) -> Iterator[Work]:
    if task == "recurrence":
        for mask, decays, delta in product(masks[:2], (0, 1, inputs.shape[-1]), (False, True)):
            yield partial(_recur, inputs, mask, decays, delta)
        return
    index = torch.arange(inputs.shape[2], device=inputs.device)
    edges = ((index < index[:, None]) & (index % 3 == 0))[None, None]
    for mask in (*masks, Mask(rules=(lambda query, keys, rows, columns: edges[..., rows, columns],))):
        yield partial(_attend, inputs, mask, task)
    for mask, queries in product(masks[:2], (1, 3)):
        newest = None if mask.positions is None else mask.positions[:, -queries:]
        yield partial(_attend_to_cache, inputs, Mask(newest), queries, task)
    # A ring, in which the newest key lies in the middle.
    yield partial(
        _attend_to_cache, inputs, Mask(window=9, times=(index[None, -1:], index.roll(7)[None])), 1, task
    )


def _change(task: Task, score_mod: ScoreMod, sinks: Tensor | None = None) -> LogitChange | None:
    if task == "weigh":
        return LogitChange(
            score_mod, weigh=lambda logits, visible: logits.tanh() / visible.sum(-1, keepdim=True)
        )
    return LogitChange(score_mod, sinks) if task == "score_mod" else None


def _attend(inputs: Tensor, mask: Mask, task: Task, backend: Backend) -> list[Tensor]:
    own = inputs[:3].clone().requires_grad_()
    bias, sinks = (t.float().clone().requires_grad_() for t in (inputs[3, ..., 0], inputs[3, 0, 0, :, 1]))
    change = _change(task, lambda score, batch, head, query, key: score + bias[batch, key, head], sinks)
    heads = Kernel(backend, mask, inputs.shape[-1] ** -0.5, change)(own[0], own[1], own[2])
    gradients, *others = torch.autograd.grad(heads, [own, bias, sinks], inputs[3], materialize_grads=True)
    return [torch.cat([heads[None], gradients]), *others]


@torch.no_grad()
def _attend_to_cache(inputs: Tensor, mask: Mask, queries: int, task: Task, backend: Backend) -> list[Tensor]:
    change = _change(task, lambda score, batch, head, query, key: score + (key - query) / 64)
    return [Kernel(backend, mask, inputs.shape[-1] ** -0.5, change)(inputs[0, :, -queries:], *inputs[1:3])]


def _recur(inputs: Tensor, mask: Mask, decays: int, delta: bool, backend: Backend) -> list[Tensor]:
    leaves = inputs.clone().requires_grad_()
    query, keys, values, gates = leaves.unbind()
    updates = Updates(
        functional.normalize(keys, dim=-1),
        values,
        functional.logsigmoid(gates[..., :decays].float() + 2) if decays else None,
        gates[..., -1:].sigmoid() if delta else None,
    )
    heads, state = Kernel(backend, mask, inputs.shape[-1] ** -0.5).recur(query, updates)
    return [heads, state, *torch.autograd.grad(heads.to(inputs), leaves, inputs[3])[0].unbind()]
