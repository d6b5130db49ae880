"""Makes an analysis part of each pass. Analyses work for any attention, and they nest."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from attention import ConfigError, Context, require
from attention.operations.edits import Edit, Edits, Site
from decoder.network import Decoder
from decoder.passes import Analysis

Scope = AbstractContextManager[None]


@contextmanager
def analysing(decoder: Decoder, layers: Iterable[int] | None, analysis: Analysis) -> Iterator[None]:
    """Give each of these layers the context that `analysis` returns."""
    chosen = chosen_layers(decoder, layers)

    def in_chosen(layer: int, context: Context) -> Context:
        return analysis(layer, context) if layer in chosen else context

    decoder.analyses += (in_chosen,)
    try:
        # Each pass has edits of its own, for which a block would be compiled again.
        with torch.compiler.set_stance("force_eager") if decoder.has_compiled_parts else nullcontext():
            yield
    finally:
        decoder.analyses = tuple(one for one in decoder.analyses if one is not in_chosen)


def editing(
    decoder: Decoder,
    layers: Iterable[int] | None,
    site: Site,
    function: Callable[[int, Tensor], Tensor | None],
    name: str | None,
) -> Scope:
    """An `Edit` in each of these layers, whose function also gets the layer's number."""
    return analysing(
        decoder, layers, lambda layer, context: with_edit(context, Edit(site, partial(function, layer), name))
    )


def with_edit(context: Context, edit: Edit) -> Context:
    earlier = context.kernel.edits or Edits()
    return replace(context, kernel=replace(context.kernel, edits=Edits((*earlier.entries, edit))))


def chosen_layers(decoder: Decoder, layers: Iterable[int] | None) -> list[int]:
    every = range(len(decoder.blocks))
    chosen = list(dict.fromkeys(every if layers is None else layers))
    require(set(chosen) <= set(every), f"The layers are 0 to {every[-1]}, so {chosen} cannot be chosen.")
    return chosen


def with_logits(decoder: Decoder, layers: Iterable[int] | None, analysis: str) -> list[int]:
    """The chosen layers. An analysis of logits or attention weights cannot take a recurrent one."""
    chosen = chosen_layers(decoder, layers)
    if recurrent := [layer for layer in chosen if layer in decoder.recurrent_layers]:
        others = f" The layers that have them are {decoder.softmax_layers}." if decoder.softmax_layers else ""
        raise ConfigError(
            f"{analysis} needs attention weights, and {without_logits(decoder, recurrent)}.{others}"
        )
    return chosen


def without_logits(decoder: Decoder, layers: Iterable[int]) -> str:
    """Names these recurrent layers, for a message."""
    named = [f"{layer} ({decoder.architecture.attention.at(layer).name})" for layer in layers]
    return f"recurrent layers have none: {', '.join(named)}"
