"""Looks inside a decoder, and intervenes in it, for the length of a `with` block."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from attention import Kernel, Mask
from attention.kernels import Backend, Parts, eager
from decoder.network import Decoder


@contextmanager
def watch_logits(decoder: Decoder, watcher: Callable[[int, Tensor], None]) -> Iterator[None]:
    """Call `watcher` with each layer's number and its scaled, masked logits, `[B, H, T, S]`."""
    with _changing_kernels(
        decoder, lambda layer, kernel: replace(kernel, backend=_Watched(partial(watcher, layer)))
    ):
        yield


@contextmanager
def _changing_kernels(decoder: Decoder, change: Callable[[int, Kernel], Kernel]) -> Iterator[None]:
    def hook(layer: int, block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        x, context, memory = arguments
        return x, replace(context, kernel=change(layer, context.kernel)), memory

    with ExitStack() as hooks:
        for layer, block in enumerate(decoder.blocks):
            hooks.enter_context(block.register_forward_pre_hook(partial(hook, layer)))
        yield


@dataclass(frozen=True)
class _Watched(Backend):
    watcher: Callable[[Tensor], None]

    def __call__(self, query: Tensor, keys: Parts, values: Parts, mask: Mask, scale: float) -> Tensor:
        self.watcher(logits := eager.logits(query, keys, mask, scale))
        return eager.mix(eager.softmax(logits), values)
