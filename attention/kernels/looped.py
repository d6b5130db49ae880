"""A scan in chunks of tokens. The backward pass computes each again, so only their first states are kept."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attention.kernels.interface import Backend
from attention.operations.mask import Mask
from attention.operations.scan import Rule, State, reference

CHUNK = 32


class Looped(Backend):
    """Runs on any device. A compiler would unroll the loop, so it sees only passes of up to one chunk."""

    tasks = ("scan",)

    def scan(
        self, rule: Rule, query: Tensor, memory: State, mask: Mask, state: State
    ) -> tuple[Tensor, State]:
        compiling = torch.compiler.is_compiling()
        if query.shape[1] == 1 or (compiling and query.shape[1] <= CHUNK):
            return reference(rule, query, memory, mask.positions, state)
        in_chunks = torch.compiler.disable(_in_chunks) if compiling else _in_chunks
        found: tuple[Tensor, State] = in_chunks(rule, query, memory, mask, state)
        return found


def _in_chunks(rule: Rule, query: Tensor, memory: State, mask: Mask, state: State) -> tuple[Tensor, State]:
    length, positions, borders = query.shape[1], mask.positions, set(range(0, query.shape[1], CHUNK))
    if rule.chunk is not None and (known := mask.nearest_positions) is not None:  # It takes one document.
        borders |= set((known == 0).any(dim=0).nonzero()[:, 0].tolist())
    spans = list(pairwise([*sorted(borders), length]))
    sizes, heads = [end - start for start, end in spans], []
    entries = {name: t.split(sizes, dim=1) for name, t in memory.items()}
    for number, (part, (start, end)) in enumerate(zip(query.split(sizes, dim=1), spans, strict=True)):
        own = None if positions is None else positions[:, start:end]
        given = rule, part, {name: each[number] for name, each in entries.items()}, own, state
        found, state = (
            checkpoint(_chunk, *given, use_reentrant=False) if torch.is_grad_enabled() else _chunk(*given)
        )
        heads.append(found)
    return torch.cat(heads, dim=1), state


def _chunk(
    rule: Rule, query: Tensor, memory: State, positions: Tensor | None, state: State
) -> tuple[Tensor, State]:
    if rule.chunk is None:
        return reference(rule, query, memory, positions, state)
    return rule.chunk(state if positions is None else rule.restarted(state, positions[:, 0]), query, memory)
