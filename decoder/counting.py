"""The backend with which `describe` runs a network."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from attention import Attention, Context, Mask, Memory, ShortConv, Tokens
from attention.base import pools, selection_of
from attention.kernels import Backend, LogitChange, Parts, Updates
from attention.kernels.interface import TASKS
from attention.operations import softmax
from attention.operations.scan import Rule, State
from attention.operations.selection import Chosen
from attention.parallel import Parallel
from attention.sparse.layer import SELECTED
from attention.stateful import Stateful
from decoder.network import Decoder


class Counting(Backend):
    """Counts attention's matrix products without doing them.

    Attributes:
        masked: The FLOPs of the pairs that the causal mask hides.
        read: The values of the tokens' memory that the last query reads.
    """

    tasks = TASKS

    def __init__(self, products: FlopCounterMode) -> None:
        self.products = products
        self.flops = self.masked = self.read = self._tokens = 0

    def watch(self, decoder: Decoder) -> None:
        for module in decoder.modules():
            if isinstance(module, ShortConv):
                module.register_forward_hook(self._count_convolution)
            elif isinstance(module, Attention) and not isinstance(module, Stateful | Parallel):
                module.register_forward_hook(self._count_reads)
                if selection_of(module):
                    module.select = partial(self._count_scores, module.select)

    def __call__(self, query: Tensor, keys: Parts, values: Parts, mask: Mask, scale: float) -> Tensor:
        key_length, value_size = keys[0].shape[1], sum(part.shape[-1] for part in values)
        visible = min(key_length, mask.window or key_length)
        rows, length, heads = query.shape[:3]
        per_pair = 2 * rows * heads * (query.shape[-1] + value_size)
        self.flops += per_pair * length * visible
        self._tokens += visible
        self.masked += per_pair * visible * (visible - 1) // 2  # The first queries see fewer keys.
        return _depending_on(query, *keys, *values).repeat(*query.shape[:3], value_size)

    def modified(
        self, query: Tensor, keys: Parts, values: Parts, mask: Mask, scale: float, change: LogitChange
    ) -> Tensor:
        score = query.new_zeros(1, 1, 1, 1)
        if change.score_mod is not None and torch.is_grad_enabled():
            score = softmax.modify(score, change.score_mod, keys[0].shape[1] - 1, 0)
        if change.weigh is not None and torch.is_grad_enabled():
            score = score.expand(len(query), query.shape[2], 1, 1)
            score = softmax.weighed(score, torch.zeros_like(score, dtype=torch.bool), change.weigh)
        return self(query, keys, values, mask, scale) + _depending_on(score, change.sinks).to(query.dtype)

    def selected(
        self,
        query: Tensor,
        keys: Parts,
        values: Parts,
        mask: Mask,
        scale: float,
        change: LogitChange | None,
        chosen: Chosen,
    ) -> Tensor:
        """As a window of that many keys. Query heads that choose apart each read their own."""
        mask = mask.within(chosen.starts.shape[-1] * chosen.size)
        self._tokens += (mask.window or 0) * (-(-chosen.starts.shape[1] // keys[0].shape[2]) - 1)
        return self.modified(query, keys, values, mask, scale, change or LogitChange())

    def queries_at_once(self, query: Tensor, keys: int) -> int:
        return query.shape[1]

    def recurrent(
        self, query: Tensor, updates: Updates, mask: Mask, scale: float, state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """A step writes to the state and reads it. The delta rule reads it again, and `a` and `b` do both."""
        (rows, length, heads, key_size), form = query.shape, updates.form
        value_size = form.value_size
        self.flops += 2 * query.numel() * value_size * (2 + form.delta + 2 * form.general)
        total = _depending_on(query, *vars(updates).values())
        return total.repeat(rows, length, heads, value_size), total.repeat(rows, heads, key_size, value_size)

    def scan(
        self, rule: Rule, query: Tensor, memory: State, mask: Mask, state: State
    ) -> tuple[Tensor, State]:
        """One step stands for all."""
        before = self.products.get_total_flops()
        if not torch.is_grad_enabled():  # The counter cannot follow a view of a parameter into a module.
            state = {name: t.detach() for name, t in state.items()}
        heads, state = rule.step(state, query[:, 0], {name: t[:, 0] for name, t in memory.items()})
        self.flops += (self.products.get_total_flops() - before) * (query.shape[1] - 1)
        return heads[:, None].repeat(1, query.shape[1], 1, 1), state

    def _count_reads(
        self, layer: Attention, given: tuple[Any, Context, Any], result: tuple[Any, Memory]
    ) -> None:
        """An index key is read for every token, unless it is pooled."""
        for name, t in result[1].items():
            held = min(t.shape[1], given[1].kernel.mask.window or t.shape[1])
            scored = held * (not pools(layer)) if name in layer._index.entries else None
            tokens = min(self._tokens or held, held) if scored is None else scored
            self.read += 0 if name == SELECTED else t[0, 0].numel() * tokens
        self._tokens = 0

    def _count_scores(self, select: Any, x: Tensor, query: Tensor, pooled: Memory, tokens: Tokens) -> Tensor:
        """What grows with the blocks is the cost of the pairs, half of which lie in the future."""
        before = self.products.get_total_flops()
        select(x, query, {name: t[:, :1] for name, t in pooled.items()}, tokens)
        one = self.products.get_total_flops() - before
        scores: Tensor = select(x, query, pooled, tokens)
        self.flops -= one
        self.masked += (self.products.get_total_flops() - before - 2 * one) // 2
        return scores

    def _count_convolution(self, convolution: Any, inputs: Any, output: Tensor) -> None:
        """As torch's counter counts its own convolutions."""
        self.flops += 2 * output.numel() * convolution.kernel_size[0]


def _depending_on(*tensors: Tensor | None) -> Tensor:
    """A scalar that depends on each of these, so that gradients show which parameters are in use."""
    return torch.stack([t.sum() for t in tensors if t is not None]).sum()
