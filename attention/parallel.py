"""Several attentions in one layer, on one input. Their outputs add up."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from attention.base import Attention, Context, call_layer, selection_of
from attention.cache import Memory
from attention.errors import require
from attention.spec import LayerSpec
from attention.stateful import Stateful


class Parallel(Attention):
    """Each of its `parts` has a store of its own."""

    def __init__(self, spec: LayerSpec, parts: Sequence[Attention]) -> None:
        super().__init__(spec)
        del self.out
        require(
            not any(isinstance(one, Parallel) or one.reads_first_memory for one in parts)
            and not any(selection.reuse for selection in map(selection_of, parts) if selection),
            "A part of a parallel attention cannot be parallel itself, or read from an earlier layer.",
        )
        self.parts = cast(list[Attention], nn.ModuleList(parts))
        self.lookback = max(one.lookback for one in parts)

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        _, number, own = name.split(".", 2)
        part = self.parts[int(number)]
        part.set_by_constructor |= {own} if name in self.set_by_constructor else set()
        part.initialize(own, tensor, generator)

    def forward(self, x: Tensor, context: Context, memory: Memory | None = None) -> tuple[Tensor, Memory]:
        outputs = []
        for number, part in enumerate(self.parts):
            own = context
            if context.slot is not None:
                slot = (context.slot, *context.beside)[number]
                kernel = replace(context.kernel, mask=replace(context.kernel.mask, times=slot.keys.times))
                history = slot.keys.tokens.with_rotary(context.tokens.rotary)
                own = replace(context, slot=slot, history=history, kernel=kernel)
            output, _, terms = call_layer(part, x, own, None)
            outputs.append(output)
            for key, per_token in terms.items():
                assert self._recorder is not None
                self._recorder.add(key, per_token)
        return sum(outputs[1:], outputs[0]), {}


def parts_of(attention: Attention) -> Sequence[Attention]:
    return attention.parts if isinstance(attention, Parallel) else [attention]


def has_weights(attention: Attention) -> bool:
    """Whether it attends to tokens, in any of its parts."""
    return not all(isinstance(part, Stateful) for part in parts_of(attention))
