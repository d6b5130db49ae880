"""Starts one layer close to its teacher, and then trains it to give the teacher's output.

LoLCATs (Zhang et al., arXiv 2410.10254) and RADLADS (Goldstein et al., arXiv 2505.03005) begin this way.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from attention import Attention, Context, Memory
from attention.base import call_layer
from attention.teacher import with_ridge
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

    def attended(self, student: Attention) -> tuple[Tensor, Memory]:
        context = self.context
        if student.reads_first_memory:
            context = replace(context, tokens=context.tokens.with_first_memory(self.first or {}))
        with self.precision():
            return call_layer(student, self.x.float(), context, None)[:2]

    def squared(self, t: Tensor) -> Tensor:
        return (t.float().square().sum(dim=-1) * self.weights).sum()


@torch.no_grad()
def error_of(student: Attention, examples: Sequence[Example]) -> float:
    """The relative squared error of its output."""
    wrong = sum(one.squared(one.attended(student)[0] - one.output) for one in examples)
    return float(wrong / sum(one.squared(one.output) for one in examples))


@torch.no_grad()
def start(student: Attention, teacher: Attention, examples: Sequence[Example]) -> str:
    """Returns how it was started."""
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

    A layer that does not improve there keeps its first weights.

    Args:
        rate: The peak learning rate, as a share of each parameter's root mean square. It is scaled by the
            size of the first error, since a layer that starts close needs small steps.
    """
    before = error_of(student.eval(), held_out)
    if not steps or before < EXACT:
        return before, before
    rate *= min(before**0.5, 1)
    first, groups = deepcopy(student.state_dict()), []
    for name, p in student.named_parameters():
        factor = student.parameter_settings[name].lr_factor if name in student.parameter_settings else 1
        if p.requires_grad and p.numel():
            size = max(float(p.detach().square().mean().sqrt()), SMALLEST_SIZE)
            groups.append({"params": [p], "lr": rate * factor * size})
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), eps=1e-12, fused=True)
    warmup = math.ceil(WARMUP_SHARE * steps)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / warmup, 1 - n / steps))
    student.train()
    for step in range(steps):
        one = examples[step % len(examples)]
        with torch.enable_grad():
            loss = one.squared(one.attended(student)[0] - one.output) / one.squared(one.output)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    if (after := error_of(student.eval(), held_out)) < before:
        return before, after
    student.load_state_dict(first)
    return before, before
