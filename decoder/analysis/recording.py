"""Records a decoder's activations, attention weights and logits inside a `with` block."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import torch
from torch import Tensor

from attention import Context, require
from attention.operations.edits import Edit
from decoder.analysis.editing import Scope, analysing, editing, with_edit, with_logits
from decoder.network import Decoder

Site = Literal["attention", "ffn", "residual", "weights"]


@contextmanager
def record(
    decoder: Decoder, site: Site, layers: Iterable[int] | None = None, at: Tensor | None = None
) -> Iterator[dict[int, Tensor]]:
    """Yield a dict, by layer, that holds the activations of the latest forward pass.

    Args:
        site: `attention`, `ffn` or `residual` for the output of the attention, the feed-forward or the whole
            block, `[B, T, width]`. Or `weights`, `[B, H, T, S]`, after any intervention. A layer
            that calls its kernel several times has the heads of each call in turn.
        at: `[B]` or `[B, K]` indices of the only tokens to keep in each row. They replace the axis T.
    """
    require(site in get_args(Site), f"The site is one of {', '.join(get_args(Site))}, not {site!r}.")
    found: dict[int, Tensor] = {}

    def analysis(layer: int, context: Context) -> Context:
        calls: list[Tensor] = []

        def keep(values: Tensor) -> None:
            calls.append(values if at is None else _only(values, at.to(values.device)))
            require(
                calls[-1].shape[2:] == calls[0].shape[2:],
                f"Layer {layer} calls its kernel with different numbers of keys, so it has no one tensor of "
                "weights. Use watch_logits, which sees each call.",
            )
            found[layer] = torch.cat(calls, dim=1) if len(calls) > 1 else calls[0]

        return with_edit(context, Edit("used_weights" if site == "weights" else site, keep, "Recording"))

    with analysing(
        decoder, with_logits(decoder, layers, "Recording") if site == "weights" else layers, analysis
    ):
        yield found


def _only(values: Tensor, at: Tensor) -> Tensor:
    rows = torch.arange(len(values), device=values.device).view(-1, *[1] * (at.ndim - 1))
    values = values.movedim(-2, 1)[rows, at]
    return values.movedim(1, -2) if at.ndim == 2 else values


def watch_logits(
    decoder: Decoder, watcher: Callable[[int, Tensor], None], layers: Iterable[int] | None = None
) -> Scope:
    """Call `watcher` with each layer's number and its scaled, modified and masked logits, `[B, H, T, S]`."""

    def watch(layer: int, logits: Tensor) -> None:
        watcher(layer, logits)  # Whatever it returns changes nothing.

    return editing(
        decoder, with_logits(decoder, layers, "Watching logits"), "logits", watch, "Watching logits"
    )
