"""Finds a sparse attention's indexer: whatever the layer's output does not depend on."""

import torch
from torch import Tensor

from attention.base import Attention
from attention.context import Context
from attention.kernels import BACKENDS, Kernel, Mask
from attention.sparse.selection import Index
from attention.tokens import Tokens


@torch.enable_grad()
def index_of(attention: Attention) -> Index:
    """By the gradients of one dense pass. The layer must own its memory."""
    length, mode = 2 * attention.selection.block_size, attention.training
    x = torch.ones(1, length, attention.spec.width, requires_grad=True)
    ids = torch.zeros(1, length, dtype=torch.long)
    tokens = Tokens(ids, torch.arange(length)[None], first={} if attention.reads_first_memory else None)
    # Views, so that two names for one tensor are told apart.
    memory = {name: t.view_as(t) for name, t in attention.eval().memory(x, tokens).items()}
    context = Context(tokens, tokens, Kernel(BACKENDS["eager"], Mask()), dense=True)
    output, _ = attention.forward(x, context, memory)
    attention.train(mode)
    entries = _unused([output], memory)
    leaks = bool(entries) and not _unused([memory[name] for name in entries], {"x": x})
    return Index(_unused([output], dict(attention.named_parameters())), entries, leaks)


def _unused(outputs: list[Tensor], inputs: dict[str, Tensor]) -> tuple[str, ...]:
    inputs, totals = {name: t for name, t in inputs.items() if t.requires_grad}, [t.sum() for t in outputs]
    if not inputs:
        return ()
    gradients = torch.autograd.grad(totals, list(inputs.values()), retain_graph=True, allow_unused=True)
    return tuple(name for name, gradient in zip(inputs, gradients, strict=True) if gradient is None)
