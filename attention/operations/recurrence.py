"""The linear recurrence of `attention.Recurrent`, token by token."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attention.operations.mask import Mask
from attention.precision import at_least_fp32, without_autocast


class Form(NamedTuple):
    """A kind of recurrence at its sizes. A GPU's kernels are built, and so tested, for each.

    Attributes:
        decays: In each head: 0, 1 or one for each channel of the keys.
        general: It has `a` and `b`.
    """

    heads: int
    key_size: int
    value_size: int
    decays: int
    delta: bool
    general: bool = False


@dataclass(frozen=True, eq=False)
class Updates:
    """What each token does to a recurrent state. `attention.Recurrent` has the equations.

    Attributes:
        keys: `[B, T, H, Dk]`.
        values: `[B, T, H, Dv]`.
        log_decay: `[B, T, H, 1]` for each head, or `[B, T, H, Dk]` for each channel.
        beta: `[B, T, H, 1]`, for the delta rule.
        a: Like `keys`, and so is `b`.
    """

    keys: Tensor
    values: Tensor
    log_decay: Tensor | None = None
    beta: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None

    @property
    def form(self) -> Form:
        (heads, key_size), decays = (
            self.keys.shape[2:],
            0 if self.log_decay is None else self.log_decay.shape[-1],
        )
        return Form(heads, key_size, self.values.shape[-1], decays, self.beta is not None, self.a is not None)


def reference(
    query: Tensor, updates: Updates, mask: Mask, scale: float, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The heads and the last state, both in fp32."""
    query, keys, values = map(at_least_fp32, (query, updates.keys, updates.values))
    if state is None:
        state = keys.new_zeros(len(keys), *keys.shape[2:], values.shape[-1])
    outputs = []
    with without_autocast(query):
        for t in range(query.shape[1]):
            if mask.positions is not None:
                state = state.masked_fill(mask.positions[:, t, None, None, None] == 0, 0)
            before = state
            if updates.log_decay is not None:
                state = state * at_least_fp32(updates.log_decay[:, t, :, :, None]).exp()
            if updates.a is not None and updates.b is not None:
                a, b = (at_least_fp32(one[:, t, :, None]) for one in (updates.a, updates.b))
                state = torch.addcmul(state, b.mT, a @ before)
            key, update = keys[:, t, :, None], values[:, t, :, None]
            if updates.beta is not None:
                update = updates.beta[:, t, :, None] * (update - key @ state)
            state = torch.addcmul(state, key.mT, update)
            outputs.append((query[:, t, :, None] @ state)[:, :, 0])
    return scale * torch.stack(outputs, dim=1), state
