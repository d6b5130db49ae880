"""Builds a pass: what each layer gets beside the residual stream, in training and in decoding alike."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from attention import Cache, ConfigError, Context, Kernel, Mask, Tokens
from attention.cache import Step
from attention.cache.store import Keys, keep
from decoder.architecture import Architecture

Analysis = Callable[[int, Context], Context]
"""Is given a layer's number and its context, and adds its edits to that."""


def build_pass(
    architecture: Architecture,
    kernel: Kernel,
    ids: Tensor,
    positions: Tensor | None,
    cached: tuple[Cache, Step] | None,
    analyses: Sequence[Analysis],
    recording: bool,
    parts: Sequence[int],
) -> list[Context]:
    """A context for each layer. It reads no Python number that changes between two static steps.

    Args:
        kernel: The backend, with a mask to which each layer adds the documents and its window.
        cached: A cache that has already counted the step's tokens.
        parts: How many stores each layer has.
    """
    base, on_host = kernel.mask, positions if positions is not None and positions.is_cpu else None
    rotaries = architecture.rotaries
    tokens = Tokens(ids, _positions(ids, positions, cached), rotaries[0])
    bounded, length, fixed = positions is not None, ids.shape[1], base.fixed_shapes
    if cached is not None:
        cache, step = cached
        keep(cache.following, {"position": tokens.positions[:, -1:] + 1}, step)
        fixed = step.static
        bounded, length = fixed or cache.has_boundaries, 0 if fixed else step.span
    _require_learned(architecture.shape.learned_positions, length, on_host, tokens)

    # Layers share their keys and their mask where they can, so that each is worked out once.
    shared: dict[Hashable, Keys] = {}
    kernels: dict[Hashable, Kernel] = {}
    own, documents, contexts = Keys(tokens, times=base.times), tokens.positions if bounded else None, []
    first = 0
    for layer, (window, rotary) in enumerate(zip(architecture.windows, rotaries, strict=True)):
        stores, first = cache.stores[first : first + parts[layer]] if cached else [], first + parts[layer]
        slots = [store.open(tokens, step, shared) for store in stores]
        slot = slots[0] if slots else None
        keys = own if slot is None else slot.keys
        if (window, keys.kind) not in kernels:
            mask = Mask(documents, window, on_host, keys.times, base.rules, fixed)
            kernels[window, keys.kind] = Kernel(kernel.backend, mask)
        new, history = tokens.with_rotary(rotary), keys.tokens.with_rotary(rotary)
        context = Context(new, history, kernels[window, keys.kind], slot, recording, tuple(slots[1:]))
        for analysis in analyses:
            context = analysis(layer, context)
        contexts.append(context)
    return contexts


def for_each_row(positions: Tensor | None, ids: Tensor) -> Tensor | None:
    if positions is not None and positions.shape not in (ids.shape, (1, ids.shape[1])):
        raise ConfigError(f"Positions {list(positions.shape)} do not fit ids {list(ids.shape)}.")
    return None if positions is None else positions.expand_as(ids)


def _positions(ids: Tensor, given: Tensor | None, cached: tuple[Cache, Step] | None) -> Tensor:
    if given is not None:
        return given.to(ids.device, non_blocking=True)
    start = 0 if cached is None else cached[0].following.get("position", 0)
    return torch.arange(ids.shape[1], device=ids.device).expand_as(ids) + start


def _require_learned(limit: int | None, length: int, on_host: Tensor | None, tokens: Tokens) -> None:
    """Only a long sequence needs a look at its positions, which may wait for the device."""
    positions = tokens.positions if on_host is None else on_host
    if limit and length > limit and (positions.is_meta or positions.max() >= limit):
        raise ConfigError(
            f"The model has learned {limit:,} positions, and cannot read {length:,} tokens. "
            "Shorten the context, the prompt or what is generated."
        )
