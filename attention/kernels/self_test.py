"""Compares a backend's outputs and gradients with those of one that is known to be right."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from attention.kernels.eager import Eager
from attention.kernels.interface import Backend, Task
from attention.kernels.kernel import PORTABLE, Kernel, PerTask
from attention.operations.mask import Mask
from attention.operations.recurrence import Form, Updates
from attention.operations.selection import NO_BLOCK, Chosen
from attention.operations.softmax import Forgetting, LogitChange, ScoreMod

# A document spans several of a kernel's tiles, which hold up to 128 tokens, and ends inside one.
DOCUMENT = 263
# FlexAttention takes whole tiles only.
LENGTHS: dict[Task, int] = {
    "softmax": 301,
    "score_mod": 384,
    "weigh": 301,
    "selection": 384,
    "recurrence": 301,
    "scan": 0,
}
# As a share of the largest value.
TOLERANCE, TOLERANCE_IN_16_BITS = 5e-3, 5e-2

Work = Callable[[Backend], Sequence[Tensor]]


def self_test(
    backend: Backend,
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    task: Task = "softmax",
    form: Form | None = None,
) -> str | None:
    """Try the task under each kind of mask. Returns None if the backend agrees with the reference.

    Args:
        form: Of a recurrence, since each takes minutes to build on a GPU. By default Gated DeltaNet's.
    """
    form = form or Form(2, head_dim, head_dim, decays=1, delta=True)
    with torch.inference_mode(False):
        size = max(form.key_size, form.value_size)
        inputs, masks = _inputs(device, dtype, LENGTHS[task], form.heads, size)
        recurrences = (partial(_recur, inputs, mask, form) for mask in masks[:2])
        if task == "scan":  # It runs a layer's own code, so only the trial of that layer can test it.
            return None
        cases = recurrences if task == "recurrence" else _cases(task, inputs, masks)
        return _first_disagreement(cases, backend, PORTABLE[task] if task == "softmax" else Eager(), dtype)


def forgetting_test(backend: Backend, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    def work(mask: Mask, backend: Backend) -> list[Tensor]:
        own, gates = inputs[:3].clone().requires_grad_(), (inputs[3, ..., 0].float() + 3).requires_grad_()
        change = LogitChange(Forgetting(functional.logsigmoid(gates)))
        heads = Kernel(backend, mask, head_dim**-0.5, change)(own[0], own[1], own[2])
        return [heads, *torch.autograd.grad(heads, [own, gates], inputs[3])]

    with torch.inference_mode(False):
        inputs, masks = _inputs(device, dtype, LENGTHS["softmax"], 2, head_dim)
        return _first_disagreement(
            (partial(work, mask) for mask in masks), PerTask({"forgetting": backend}), Eager(), dtype
        )


def step_test(
    backend: Backend, device: torch.device, dtype: torch.dtype, heads: int, groups: int, size: int
) -> str | None:
    """Static decoding steps, from a cache that is partly empty, padded, or a window's ring."""

    @torch.no_grad()
    def work(mask: Mask, backend: Backend) -> list[Tensor]:
        query = 2 * inputs[0, :, :heads, :1].transpose(1, 2)
        return [Kernel(backend, mask, size**-0.5)(query, inputs[1], inputs[2])]

    length = backend.static_from or LENGTHS["softmax"]
    inputs, places = (
        _inputs(device, dtype, length, groups, size)[0],
        torch.arange(length, device=device)[None],
    )
    partly, last, positions = places[:, DOCUMENT, None], places[:, -1:], places[0, [DOCUMENT, 2], None]
    masks = [
        Mask(times=(partly, places), fixed_shapes=True),
        Mask(positions, times=(partly, places), fixed_shapes=True),
        Mask(window=9, times=(last, places.roll(4)), fixed_shapes=True),
        Mask(positions * 0, times=(last, places), fixed_shapes=True),
    ]
    return _first_disagreement((partial(work, mask) for mask in masks), backend, Eager(), dtype)


def _inputs(device: torch.device, dtype: torch.dtype, *shape: int) -> tuple[Tensor, list[Mask]]:
    """Four tensors `[2, T, H, D]`, and a causal mask, one with documents, and one with a window too."""
    inputs = torch.randn(4, 2, *shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    positions = (torch.arange(shape[0], device=device) % DOCUMENT).expand(2, -1)
    return inputs, [Mask(), Mask(positions), Mask(positions, window=5)]


def _first_disagreement(
    cases: Iterable[Work], backend: Backend, reference: Backend, dtype: torch.dtype
) -> str | None:
    return next(filter(None, (disagreement(work, backend, reference, dtype) for work in cases)), None)


def disagreement(work: Work, backend: Backend, reference: Backend, dtype: torch.dtype) -> str | None:
    """How the backend fails at this work. None if each of its results is close to the reference's."""
    tolerance = TOLERANCE_IN_16_BITS if dtype.itemsize == 2 else TOLERANCE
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
    index = torch.arange(inputs.shape[2], device=inputs.device)
    if task == "selection":
        yield from (partial(_select, inputs, mask, *sizes) for mask in masks for sizes in ((1, 1), (2, 4)))
        return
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


def _select(inputs: Tensor, mask: Mask, groups: int, size: int, backend: Backend) -> list[Tensor]:
    """Each query takes its own block and three earlier ones, which differ by head."""
    own, index = (
        inputs[:3].clone().requires_grad_(),
        torch.arange(inputs.shape[2], device=inputs.device)[None],
    )
    positions = (index if mask.positions is None else mask.positions).expand(2, -1)[:, None, :, None]
    back = size * index.new_tensor([[0, 1, 5, 40], [0, 2, 3, 33]])[:groups, None] + positions % size
    starts = (index[..., None] - back).where(back <= positions, NO_BLOCK).int()
    chosen = Chosen(starts, size, index, inputs.shape[2])
    heads = Kernel(backend, mask, inputs.shape[-1] ** -0.5, chosen=chosen)(own[0], own[1], own[2])
    return [heads, *torch.autograd.grad(heads, own, inputs[3])]


def _recur(inputs: Tensor, mask: Mask, form: Form, backend: Backend) -> list[Tensor]:
    leaves = inputs.clone().requires_grad_()
    (query, keys, gates), values = leaves[[0, 1, 3], ..., : form.key_size], leaves[2, ..., : form.value_size]
    removed = functional.normalize(keys + gates, dim=-1)
    updates = Updates(
        functional.normalize(keys, dim=-1),
        values,
        functional.logsigmoid(gates[..., : form.decays].float() + 2) if form.decays else None,
        gates[..., -1:].sigmoid() if form.delta else None,
        *((-removed, removed * gates.sigmoid()) if form.general else ()),
    )
    heads, state = Kernel(backend, mask, form.key_size**-0.5).recur(query, updates)
    (gradients,) = torch.autograd.grad(heads.to(inputs), leaves, inputs[3, ..., : form.value_size])
    return [heads, state, *gradients.unbind()]
