"""The update of `attention.Scan`, token by token."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

State = dict[str, Tensor]
Update = Callable[[State, Tensor, State], tuple[Tensor, State]]


@dataclass(frozen=True, eq=False)
class Rule:
    """A layer's first state, its `step`, and its `chunk` if it has one."""

    first: State
    step: Update
    chunk: Update | None

    def restarted(self, state: State, position: Tensor) -> State:
        """The first state in the rows whose `position`, `[B]`, starts a document."""
        return {
            name: t.where((position > 0).view(-1, *[1] * (t.ndim - 1)), self.first[name])
            for name, t in state.items()
        }


def reference(
    rule: Rule, query: Tensor, memory: State, positions: Tensor | None, state: State
) -> tuple[Tensor, State]:
    heads, entries = [], {name: t.unbind(dim=1) for name, t in memory.items()}
    for t, own in enumerate(query.unbind(dim=1)):
        state = state if positions is None else rule.restarted(state, positions[:, t])
        found, state = rule.step(state, own, {name: each[t] for name, each in entries.items()})
        heads.append(found)
    return torch.stack(heads, dim=1), state
