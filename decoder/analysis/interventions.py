"""Attention knockout, reweighting and head ablation, each active inside a `with` block."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

import torch
from torch import Tensor

from attention import Context, require
from attention.memo import remember
from attention.operations.edits import Edit
from attention.operations.mask import ALL
from decoder.analysis.editing import Scope, analysing, editing, with_edit, with_logits
from decoder.network import Decoder


@dataclass(frozen=True)
class Edges:
    """A set of (query, key) pairs in which the key comes earlier. A token's attention to itself is not one.

    Attributes:
        keys: `[B, T]` bool: the tokens that are attended to.
        queries: `[B, T]` bool: the tokens that attend to them. By default all.
        heads: The indices of the heads. By default all.
    """

    keys: Tensor
    queries: Tensor | None = None
    heads: Sequence[int] | None = None

    def dense(self, x: Tensor, heads: int, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        """The pairs as a `[B, 1 or H, T, T]` bool mask, or a part of it. `x` is any `[B, T, ...]` tensor."""
        for chosen in (self.keys, self.queries):
            require(
                chosen is None or (chosen.dtype == torch.bool and chosen.shape == x.shape[:2]),
                f"Edges take bool tensors of the ids' shape, {list(x.shape[:2])}.",
            )
        index = torch.arange(x.shape[1], device=x.device)
        edges = (index[columns] < index[rows, None]) & self.keys.to(x.device)[:, None, None, columns]
        if self.queries is not None:
            edges = edges & self.queries.to(x.device)[:, None, rows, None]
        return edges if self.heads is None else edges & _head_mask(self.heads, heads, x.device)[:, None, None]


def knock_out(decoder: Decoder, edges: Edges, layers: Iterable[int] | None = None) -> Scope:
    """Mask the edges before the softmax, so that the other weights add up to 1 and nothing leaks."""

    def rule(query: Tensor, keys: int, rows: slice, columns: slice) -> Tensor:
        return edges.dense(query, query.shape[2], rows, columns)

    def analysis(layer: int, context: Context) -> Context:
        _refuse_cache(context)
        mask = context.kernel.mask
        # One mask for all layers, so that its dense form is built once.
        blocked = remember(mask.memo, rule, lambda: replace(mask, rules=(*mask.rules, rule)))
        heeded = _calls_of_the_kernel(edges, layer, "Knockout")
        return with_edit(replace(context, kernel=replace(context.kernel, mask=blocked)), heeded)

    return analysing(decoder, with_logits(decoder, layers, "Knockout"), analysis)


def scale_edges(
    decoder: Decoder, edges: Edges, factor: float | Tensor, layers: Iterable[int] | None = None
) -> Scope:
    """Multiply the edges' weights after the softmax, by a number or by `[B]`. Gradients reach the factor."""

    def analysis(layer: int, context: Context) -> Context:
        _refuse_cache(context)

        def scaled(weights: Tensor) -> Tensor:
            each = torch.as_tensor(factor).to(weights).reshape(-1, 1, 1, 1)
            return torch.where(edges.dense(context.tokens.ids, weights.shape[1]), weights * each, weights)

        context = with_edit(context, _calls_of_the_kernel(edges, layer, "Scaling edges"))
        return with_edit(context, Edit("weights", scaled, "Scaling edges"))

    return analysing(decoder, with_logits(decoder, layers, "Scaling edges"), analysis)


def ablate_heads(decoder: Decoder, heads: Mapping[int, Sequence[int]]) -> Scope:
    """Zero the outputs of these heads, given by layer, before they are projected."""

    def zeroed(layer: int, outputs: Tensor) -> Tensor:
        return outputs.masked_fill(_head_mask(heads[layer], outputs.shape[2], outputs.device)[:, None], 0)

    return editing(decoder, heads, "heads", zeroed, "Ablation")


def _calls_of_the_kernel(edges: Edges, layer: int, analysis: str) -> Edit:
    """Only a layer that calls its kernel is sure to heed the edges. Each call numbers its heads from 0."""
    calls = count()

    def counted(query: Tensor) -> None:
        require(
            edges.heads is None or not next(calls),
            f"Layer {layer} calls its kernel several times, so edges cannot be chosen by head in it.",
        )

    return Edit("query", counted, analysis)


def _head_mask(chosen: Sequence[int], heads: int, device: torch.device) -> Tensor:
    require(
        set(chosen) <= set(range(heads)), f"The heads are 0 to {heads - 1}, so {chosen} cannot be chosen."
    )
    return torch.tensor([head in chosen for head in range(heads)], device=device)


def _refuse_cache(context: Context) -> None:
    require(context.slot is None, "Edges can be changed only in a forward pass without a cache.")
