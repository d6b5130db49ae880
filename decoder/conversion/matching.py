"""Starts one layer close to its teacher, and then trains it to give the teacher's output.

LoLCATs (Zhang et al., arXiv 2410.10254) and RADLADS (Goldstein et al., arXiv 2505.03005) begin this way.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from attention import Attention, Context, Memory
from attention.base import call_layer
from attention.parallel import parts_of
from attention.sparse.layer import LOSS
from attention.teacher import with_ridge
from attention.training import ADDED_LOSS, Terms
from decoder.conversion.copying import copy_what_fits

# Below this relative squared error, a layer is its teacher but for rounding.
EXACT = 1e-9
# A parameter's rate goes by its size. One that starts near zero is taken to have this size.
SMALLEST_SIZE = 0.02
WARMUP_SHARE = 0.05

Precision = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class Example:
    """What the teacher's layer got and gave for one batch.

    Attributes:
        x: The attention's input, `[B, T, width]`.
        weights: `[B, T]`: one over the residual stream's mean square, by which the next norm divides an
            error. So a document's first token, whose stream is far larger, does not outweigh the rest.
        precision: Gives the scope of a forward pass, such as autocast.
        first: The memory of the student's first layer, for an attention that reads it.
    """

    x: Tensor
    context: Context
    output: Tensor
    weights: Tensor
    precision: Precision
    first: Memory | None = None

    def attended(self, student: Attention, **changes: Any) -> tuple[Tensor, Memory, Terms]:
        context = replace(self.context, **changes)
        if student.reads_first_memory:
            context = replace(context, tokens=context.tokens.with_first_memory(self.first or {}))
        with self.precision():
            return call_layer(student, self.x.float(), context, None)

    def squared(self, t: Tensor) -> Tensor:
        return (t.float().square().sum(dim=-1) * self.weights).sum()


@torch.no_grad()
def error_of(student: Attention, examples: Sequence[Example], dense: bool = False) -> float:
    """The relative squared error of its output."""
    wrong = sum(one.squared(one.attended(student, dense=dense)[0] - one.output) for one in examples)
    return float(wrong / sum(one.squared(one.output) for one in examples))


@torch.no_grad()
def start(student: Attention, teacher: Attention, examples: Sequence[Example]) -> str:
    """Returns how it was started. In a parallel layer the first part stands for the teacher."""
    student, *others = parts_of(student)
    for other in others:
        copy_what_fits(teacher, other)
        if isinstance(out := getattr(other, "out", None), nn.Linear):
            out.weight.zero_()
    copied = copy_what_fits(teacher, student)
    inputs = (functional.pad(one.x.flatten(0, 1).float(), (0, 1), value=1) for one in examples)
    total = reduce(torch.add, ((x.T @ x).cpu().double() for x in inputs))
    moments = with_ridge(total / total[-1, -1])
    moments[-1, -1] = 1
    plain = teacher.as_teacher(moments, examples[0].context.tokens.rotary)
    if plain is not None and student.start_from(plain):
        return "closed form"
    return "copied" if copied else "random"


def match(
    student: Attention,
    examples: Sequence[Example],
    held_out: Sequence[Example],
    steps: int,
    rate: float,
) -> tuple[float, float]:
    """Train with Adam, a batch a step. Returns the error on the held-out batches before and after.

    A layer with an indexer first learns its output with dense attention, and then the indexer learns that
    attention's weights. A part that does not improve the held-out error keeps its first weights.

    Args:
        rate: The peak learning rate, as a share of each parameter's root mean square. It is scaled by the
            size of the first error, since a layer that starts close needs small steps.
    """
    before, indexer = (
        error_of(student.eval(), held_out),
        {
            f"{path}.{name}".lstrip(".")
            for path, one in student.named_modules()
            if isinstance(one, Attention)
            for name in one._index.parameters
        },
    )
    others = {name for name, _ in student.named_parameters()} - indexer

    def output_loss(one: Example) -> Tensor:
        return one.squared(one.attended(student, dense=bool(indexer))[0] - one.output) / one.squared(
            one.output
        )

    def indexer_loss(one: Example) -> Tensor:
        return one.attended(student, dense=True, recording=True)[2][f"{ADDED_LOSS}/{LOSS}"].mean()

    for names, loss, dense in ((others, output_loss, bool(indexer)), (indexer, indexer_loss, False)):
        error = partial(error_of, student, held_out, dense)
        if steps and names and (first_error := error() if indexer else before) >= EXACT:
            first, scale = deepcopy(student.state_dict()), 1 if names is indexer else min(first_error**0.5, 1)
            _train(student, names, loss, [examples[n % len(examples)] for n in range(steps)], rate * scale)
            if not error() < first_error:
                student.load_state_dict(first)
    return before, error_of(student, held_out) if steps else before


def _train(
    student: Attention,
    names: set[str],
    loss: Callable[[Example], Tensor],
    batches: list[Example],
    rate: float,
) -> None:
    groups, steps = [], len(batches)
    for name, p in student.named_parameters():
        factor = student.parameter_settings[name].lr_factor if name in student.parameter_settings else 1
        if name in names and p.requires_grad and p.numel():
            size = max(float(p.detach().square().mean().sqrt()), SMALLEST_SIZE)
            groups.append({"params": [p], "lr": rate * factor * size})
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), eps=1e-12, fused=True)
    warmup = math.ceil(WARMUP_SHARE * steps)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / warmup, 1 - n / steps))
    student.train()
    for one in batches:
        with torch.enable_grad():
            loss(one).backward()
        optimizer.step()
        student.zero_grad()
        schedule.step()
    student.eval()
