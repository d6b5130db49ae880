"""One decoding step. With static shapes it compiles to one graph."""

import math
from typing import Any

import torch
from torch import Tensor

from attention import Cache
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
    compiled = decoder.compiled_step if runs_compiled(decoder, cache) else None
    if compiled:
        span = bucket(cache.length + 1)
    column = ids[:, None]
    return (compiled or _states)(decoder, column, decoder.extend(cache, column, span=span))


def _states(decoder: Decoder, ids: Tensor, cached: tuple[Cache, Step]) -> Tensor:
    return decoder.through(decoder.contexts(ids, None, cached))[0][:, 0]


class CompiledStep:
    """`_states` as a graph. It is copied and pickled as its options alone."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options, self._graph = options, torch.compile(_states, **options)

    def __call__(self, decoder: Decoder, ids: Tensor, cached: tuple[Cache, Step]) -> Tensor:
        # A CUDA graph may write only to tensors that stay where they are.
        for tensor in (t for held in cached[0].holdings for t in held.values()):
            torch._dynamo.mark_static_address(tensor, guard=False)
        with torch._dynamo.config.patch(_COMPILER):
            # A copy, since the graph depends on the strides, and these ids may be a column of others.
            return self._graph(decoder, ids.clone(memory_format=torch.contiguous_format), cached)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledStep, (self._options,)


def compile_decoding(decoder: Decoder, **options: Any) -> None:
    """Compile the decoding step, with these options of `torch.compile`. On a GPU it becomes a CUDA graph."""
    if decoder.head_weight.is_cuda and not options:
        options = {"mode": "reduce-overhead"}
    decoder.compiled_step = CompiledStep(options)


def runs_compiled(decoder: Decoder, cache: Cache) -> bool:
    """A graph neither grows the cache's tensors, nor refuses too long a sequence, nor runs an analysis."""
    if decoder.compiled_step is None or decoder.analyses:
        return False
    least = max(1, *(block.attention.lookback for block in decoder.blocks))
    return least <= cache.length < (decoder.architecture.shape.learned_positions or math.inf)


def capacity_for(decoder: Decoder, tokens: int) -> int:
    """A compiled step gets a little more room, so that batches of like lengths have the same shapes."""
    return math.ceil(tokens / SMALLEST_BUCKET) * SMALLEST_BUCKET if decoder.compiled_step else tokens


def bucket(length: int) -> int:
    """The next of 256, 384, 512, 768 and so on: few shapes, of which at most a third is unused."""
    unit = 2 ** max(math.ceil(math.log2(length)) - 2, 0)
    return max(math.ceil(length / unit) * unit, SMALLEST_BUCKET)
