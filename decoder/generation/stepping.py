"""One decoding step. With static shapes it compiles to one graph."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attention import Cache, Memory
from attention.cache import Step
from decoder.network import Decoder

SMALLEST_BUCKET = 256
_COMPILER = {
    # torch allows 8 graphs. An attention that rebuilds its keys in blocks needs one for each size.
    "recompile_limit": 64,
    # Or a hook that is added after the first step would be ignored.
    "skip_nnmodule_hook_guards": False,
}


@torch.no_grad()
def decode_step(decoder: Decoder, ids: Tensor, cache: Cache, span: int | None = None) -> Tensor:
    """The final states, `[B, width]`, after one more token in each row, `[B]`.

    If it fails, the cache is of no further use. The next step may overwrite the result.

    Args:
        span: Makes it a static step over so many places, as a compiled one is.
    """
    run: Callable[..., Tensor] = _states
    column = ids[:, None]
    if runs_static(decoder, cache):
        span, run = bucket(cache.length + 1), decoder.compiled_step or _states
    return run(decoder, column, decoder.extend(cache, column, span=span))


def _states(decoder: Decoder, ids: Tensor, cached: tuple[Cache, Step]) -> Tensor:
    return decoder.through(decoder.contexts(ids, None, cached))[0][:, 0]


class CompiledStep:
    """`_states` as a graph. It is copied and pickled as its options alone."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options, self._graph = options, torch.compile(_states, **options)
        self._user: Callable[[], Cache | None] = lambda: None
        self._holdings: list[Memory] = []

    def _move_in(self, cache: Cache) -> None:
        """Give a new or reset cache the tensors of the last. A CUDA graph is recorded for their addresses."""
        if self._user() is None or (self._user() is cache and cache.holdings[0] is not self._holdings[0]):
            for held, earlier in zip(cache.holdings, self._holdings, strict=False):
                for name, t in held.items():
                    if name in earlier and _layout(earlier[name]) == _layout(t):
                        held[name] = earlier[name].copy_(t)
            self._user, self._holdings = weakref.ref(cache), cache.holdings

    def __call__(self, decoder: Decoder, ids: Tensor, cached: tuple[Cache, Step]) -> Tensor:
        self._move_in(cached[0])
        # A CUDA graph may write only to tensors that stay where they are.
        for tensor in (t for held in cached[0].holdings for t in held.values()):
            torch._dynamo.mark_static_address(tensor, guard=False)
        with torch._dynamo.config.patch(_COMPILER):
            # A copy, since the graph depends on the strides, and these ids may be a column of others.
            return self._graph(decoder, ids.clone(memory_format=torch.contiguous_format), cached)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledStep, (self._options,)


def _layout(t: Tensor) -> tuple[object, ...]:
    return t.shape, t.stride(), t.dtype, t.device, t.is_inference(), t.requires_grad


def compile_decoding(decoder: Decoder, **options: Any) -> None:
    """Compile the decoding step, with these options of `torch.compile`. On a GPU it becomes a CUDA graph."""
    if decoder.head_weight.is_cuda and not options:
        options = {"mode": "reduce-overhead"}
    decoder.compiled_step = CompiledStep(options)


def runs_static(decoder: Decoder, cache: Cache) -> bool:
    """Such a step neither replaces a tensor, nor refuses too long a sequence, nor runs an analysis."""
    if not _prefers_static(decoder, cache.capacity) or decoder.analyses or cache.policy:
        return False
    least = max(1, *(block.attention.lookback for block in decoder.blocks))
    return least <= cache.length < (decoder.architecture.shape.learned_positions or math.inf)


def capacity_for(decoder: Decoder, tokens: int) -> int:
    """Static steps get a little more room, so that batches of like lengths have the same shapes."""
    return (
        math.ceil(tokens / SMALLEST_BUCKET) * SMALLEST_BUCKET if _prefers_static(decoder, tokens) else tokens
    )


def _prefers_static(decoder: Decoder, capacity: int) -> bool:
    for_its_kernel = capacity >= (getattr(decoder.backend, "static_from", None) or math.inf)
    return decoder.compiled_step is not None or (for_its_kernel and decoder.keys_in_any_order)


def bucket(length: int) -> int:
    """The next of 256, 384, 512, 768 and so on: few shapes, of which at most a third is unused."""
    unit = 2 ** max(math.ceil(math.log2(length)) - 2, 0)
    return max(math.ceil(length / unit) * unit, SMALLEST_BUCKET)
