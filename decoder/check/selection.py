"""Checks of a layer that selects its keys. They leave it so few that every score matters."""

from dataclasses import replace
from math import ceil

import torch

from attention import Attention
from attention.base import selection_of
from decoder.check.harness import (
    Harness,
    NotApplicable,
    Violation,
    difference,
    in_chunks,
    positions_of,
    random_ids,
)
from decoder.network import Decoder

FREE_BLOCKS, BLOCKS, FEWEST_TOKENS = 2, 8, 48


def selection(harness: Harness) -> float:
    decoder, length = _narrowed(harness)
    ids, others = random_ids(shape=(2, length)), random_ids(1, (2, length))
    whole, cut, errors = decoder.hidden(ids), 2 * length // 3 | 1, {}
    later = decoder.hidden(torch.cat([ids[:, :cut], others[:, cut:]], dim=1))
    errors["Later tokens change what is selected."] = difference(later[:, :cut], whole[:, :cut])
    packed = decoder.hidden(torch.cat([others[:, :cut], ids], dim=1), positions_of([[cut, length]] * 2))
    errors["Another document changes what is selected."] = difference(packed[:, cut:], whole)
    errors["Another row changes what is selected."] = difference(decoder.hidden(ids[1:]), whole[1:])
    steps = in_chunks(decoder, ids, (cut, 3, *[1] * 4, length - cut - 7))
    errors["With a cache it selects other keys."] = difference(steps, decoder.logits(whole))
    if finding := next((said for said, error in errors.items() if error > harness.tolerance), None):
        raise Violation(finding)
    for layer in _selecting(decoder):
        layer.selection = replace(layer.selection, top_k=length + layer.selection.top_k)
    if torch.equal(decoder.hidden(ids), whole):
        raise Violation("The selection changes nothing, since no attention goes through the kernel.")
    return max(errors.values())


@torch.enable_grad()
def indexer(harness: Harness) -> None:
    decoder, length = _narrowed(harness)
    own = {layer.get_parameter(name) for layer in _selecting(decoder) for name in layer._index.parameters}
    contexts = decoder.train().contexts(random_ids(shape=(1, length)), None, recording=True)
    terms = [t for key, t in decoder.through(contexts)[1].items() if "/indexer/" in key and t.requires_grad]
    if not terms:
        raise NotApplicable("its scores have no parameters of their own")
    torch.stack(terms).sum().backward()
    if reached := [name for name, p in decoder.named_parameters() if p.grad is not None and p not in own]:
        raise Violation(
            f"The indexer's loss also trains {reached[-1].partition('.attention.')[2] or reached[-1]}."
        )


def longest_block(decoder: Decoder) -> int:
    return max((layer.selection.block_size for layer in _selecting(decoder)), default=0)


def _selecting(decoder: Decoder) -> list[Attention]:
    return [one for one in decoder.attentions if selection_of(one)]


def _narrowed(harness: Harness) -> tuple[Decoder, int]:
    """Also a length at which it drops most blocks."""
    decoder, length = harness.decoder(window=None), FEWEST_TOKENS
    if not _selecting(decoder):
        raise NotApplicable("it has no selection")
    for layer in _selecting(decoder):
        size, kept = layer.selection.block_size, (layer.selection.keep_first, layer.selection.keep_recent)
        first, recent = (min(count, size + 1) for count in kept)
        top_k = size * (ceil(first / size) + ceil(recent / size) + (size > 1) + FREE_BLOCKS)
        layer.selection = replace(layer.selection, top_k=top_k, keep_first=first, keep_recent=recent)
        length = max(length, 2 * top_k + BLOCKS * size + 1)
    return decoder, length
