"""A model's attention weights between the tokens of one prompt, also where a cache policy moves them."""

from collections import defaultdict

import torch
from torch import Tensor

from attention import Context
from attention.operations.edits import Edit
from decoder import Decoder
from decoder.analysis.editing import analysing, with_edit


@torch.no_grad()
def attention_over(decoder: Decoder, ids: list[int]) -> dict[int, Tensor]:
    """For each layer with weights, `[H, T, T]`. A key that the query does not see has NaN.

    A layer that calls its kernel several times has the heads of each call in turn.
    """
    found, length = defaultdict[int, dict[int, Tensor]](dict), len(ids)

    def analysis(layer: int, context: Context) -> Context:
        slots = [slot for slot in (context.slot, *context.beside) if slot and slot.store.window != 0]
        rows, seen = context.tokens.positions[0].cpu(), list[Tensor]()

        def keep(weights: Tensor) -> None:
            call, (heads, _, keys) = len(seen) - 1, weights.shape[1:]
            held = slots[min(call, len(slots) - 1)].keys if slots else None
            places = context.history.positions[..., None] if held is None else held.positions_by_head
            places = places[0, -keys:].T.repeat_interleave(heads // places.shape[2], dim=0).cpu()
            whole = found[layer].setdefault(call, torch.full((heads, length, length), torch.nan))
            own = weights[0].float().where(seen[-1][0], torch.nan).cpu()
            whole[:, rows] = whole[:, rows].scatter(-1, places[:, None].expand_as(own), own)

        context = with_edit(context, Edit("logits", lambda logits: seen.append(logits > -torch.inf), None))
        return with_edit(context, Edit("used_weights", keep, "Inspection"))

    tokens = torch.tensor([ids], device=decoder.head_weight.device)
    cache = decoder.new_cache(length) if decoder.cache_policy else None
    size = (cache and cache.chunk) or length
    with analysing(decoder, decoder.softmax_layers, analysis):
        for end in reversed(range(length, 0, -size)):
            decoder.hidden(tokens[:, max(end - size, 0) : end], cache=cache)
    return {layer: torch.cat(list(calls.values())) for layer, calls in found.items()}
