"""Checks of what a layer declares about time: how far it looks back, and that its state cannot grow."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from attention import Attention, Recurrent, Scan, Tokens
from attention.kernels import BACKENDS
from attention.kernels.looped import CHUNK
from decoder.check.harness import (
    Harness,
    NotApplicable,
    Violation,
    difference,
    in_chunks,
    random_ids,
    tokens_in,
)
from decoder.network import Decoder


def lookback(harness: Harness) -> None:
    """The last token's query and memory must be the same from `lookback` earlier tokens as from all."""
    decoder, length, shifts = harness.decoder(), harness.context, False
    x, ids = _inputs(harness, length), random_ids(shape=(1, length))
    for layer in dict.fromkeys(decoder.attentions):
        if type(layer.lookback) is not int or layer.lookback < 0:
            raise Violation(f"`lookback` is {layer.lookback!r}, and should be a whole number from 0.")
        expected, reach = _last_token(decoder, layer, x, ids, length)
        shifts = shifts or bool(reach)

        def suffices(count: int, layer: Attention = layer, expected: Tensor = expected) -> bool:
            return (
                difference(_last_token(decoder, layer, x, ids, count + 1)[0], expected) <= harness.tolerance
            )

        if reach and not suffices(layer.lookback):
            needed = next((n for n in range(layer.lookback, reach + 1) if suffices(n)), None)
            found = "further back than its shifts add up to" if needed is None else f"{needed} tokens back"
            raise Violation(f"`lookback` is {layer.lookback}, but `query` or `memory` reads {found}.")
    if not shifts:
        raise NotApplicable("it shifts nothing")


def decay(harness: Harness) -> None:
    x, ids = _inputs(harness, harness.brief_context), random_ids(shape=(1, harness.brief_context))
    tokens, found = Tokens(ids, torch.arange(ids.shape[1])[None], harness.architecture.rotary), []
    for mirrored in (False, True):
        decoder = harness.decoder(mirrored=mirrored)
        layers = [one for one in decoder.attentions if isinstance(one, Recurrent)]
        # Larger inputs too, as training gives a projection larger weights.
        for layer, inputs in ((layer, size * x) for layer in layers for size in (1, 16)):
            memory = layer.memory(inputs, tokens_in(decoder, layer, inputs, tokens))
            found += [memory["log_decay"].max()] if "log_decay" in memory else []
        if not found:
            raise NotApplicable("it has no `log_decay`")
    if (largest := torch.stack(found).max()) > 0:
        raise Violation(f"`log_decay` reaches {largest:.2g}, so the state can grow without bound.")


def chunk(harness: Harness) -> float:
    """The reference kernel takes `step` alone, and the usual one `chunk`, also from a cached state."""
    decoder, ids = harness.decoder(), random_ids(shape=(2, 2 * CHUNK + 5))
    if not any(isinstance(one, Scan) and type(one).chunk is not Scan.chunk for one in decoder.attentions):
        raise NotApplicable("it has no `chunk`")
    expected, decoder.backend = decoder(ids), BACKENDS["looped"]
    return difference(in_chunks(decoder, ids, (2 * CHUNK + 1, 3, 1)), expected)


@dataclass(frozen=True, eq=False)
class _CountingShifts(Tokens):
    shifts: list[int] = field(default_factory=list)

    def shift(self, t: Tensor, by: int = 1) -> Tensor:
        self.shifts.append(by)
        return super().shift(t, by)


def _inputs(harness: Harness, length: int) -> Tensor:
    return torch.randn(1, length, harness.architecture.shape.width, dtype=harness.dtype)


def _last_token(decoder: Decoder, layer: Attention, x: Tensor, ids: Tensor, count: int) -> tuple[Tensor, int]:
    """Its query and memory, given the last `count` tokens. Also the sum of the shifts on the way."""
    every = Tokens(ids, torch.arange(ids.shape[1])[None], decoder.architecture.rotary)
    first = tokens_in(decoder, layer, x, every).first
    first = first and {name: t[:, -count:] for name, t in first.items()}
    tokens = _CountingShifts(ids[:, -count:], every.positions[:, -count:], every.rotary, first)
    parts = [layer.query(x[:, -count:], tokens)]
    parts += layer.memory(x[:, -count:], tokens).values() if layer.spec.owns_memory else []
    return torch.cat([t[:, -1].flatten().double() for t in parts]), sum(tokens.shifts)
