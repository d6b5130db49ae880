"""The effective rank of a layer's heads, from the Gram matrix of what each head computes."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from datamodules import Batch
from datamodules.corpus.packing import unpadded_length
from decoder import Decoder, watch_logits
from decoder.analysis.editing import editing

# Below this share of the trace, what is left after centering is rounding.
IDENTICAL = 1e-9


@dataclass(frozen=True)
class Diversity:
    """The effective rank of one layer's heads.

    Attributes:
        uncentered: From 1 for identical heads to H for orthogonal ones.
        centered: The same after subtracting the heads' mean, so at most H - 1. None for identical heads.
        centered_trace: The share of the variance that centering leaves. Heads that are 99% alike can have a
            perfect `centered`, but then this is near 0.
        similarity: The cosine similarity of each pair of heads, `[H, H]`.
    """

    uncentered: float
    centered: float | None
    centered_trace: float
    similarity: Tensor


def diversity_of(gram: Tensor) -> Diversity:
    """Compute the diversity from the heads' `[H, H]` Gram matrix. A head that is all zero adds nothing."""
    gram, heads = gram.detach().double().cpu(), len(gram)
    norms = gram.diagonal().sqrt().clamp(min=1e-150)
    similarity = gram / norms[:, None] / norms
    centering = torch.eye(heads, dtype=torch.float64) - 1 / heads
    centered = centering @ similarity @ centering
    trace = max(float(centered.trace()) / heads, 0.0)
    centered_rank = _effective_rank(centered) if trace > IDENTICAL else None
    return Diversity(_effective_rank(similarity), centered_rank, trace, similarity)


def _effective_rank(matrix: Tensor) -> float:
    eigenvalues = torch.linalg.eigvalsh(matrix).clamp(min=0)
    return float(torch.special.entr(eigenvalues / eigenvalues.sum()).sum().exp())


@torch.no_grad()
def weight_grams(decoder: Decoder) -> dict[int, Tensor]:
    """The inner products of the heads' W_Q W_K^T, for each layer that has such forms."""
    grams = {}
    for layer, block in enumerate(decoder.blocks):
        if (forms := block.attention.bilinear_forms()) is not None:
            # <A_i, A_j> = sum((Wq_i^T Wq_j) * (Wk_i^T Wk_j)), so no width x width matrix is formed.
            queries, keys = (torch.einsum("iwa,jwb->ijab", form.double(), form.double()) for form in forms)
            grams[layer] = (queries * keys).sum(dim=(2, 3))
    return grams


@torch.no_grad()
def activation_grams(decoder: Decoder, batches: Iterable[Batch]) -> dict[int, Tensor]:
    """The inner products of the heads' logits on text, for every layer that is not recurrent.

    Each query's logits are centered over the keys that it sees, since the softmax ignores their mean.
    """
    grams: dict[int, Tensor] = {}
    calls: list[Tensor] = []

    def keep(layer: int, logits: Tensor) -> None:
        visible = logits > -torch.inf
        seen = logits.double().where(visible, 0)
        calls.append((seen - seen.sum(-1, keepdim=True) / visible.sum(-1, keepdim=True)).where(visible, 0))

    def add(layer: int, outputs: Tensor) -> None:
        """The heads of all of a layer's calls of its kernel are compared."""
        if calls:  # Or the layer is about to be refused.
            centered = torch.cat(calls, dim=1)
            grams[layer] = grams.get(layer, 0) + torch.einsum("bhts,bgts->hg", centered, centered)
            calls.clear()

    device, layers = decoder.head_weight.device, decoder.softmax_layers
    with watch_logits(decoder, keep, layers), editing(decoder, layers, "residual", add, None):
        for batch in batches:
            # A row at a time, without its padding: a layer's logits take heads x length x length values.
            for row, length in enumerate(map(unpadded_length, batch["targets"])):
                ids, positions = batch["inputs"][None, row, :length], batch["positions"][None, row, :length]
                decoder.hidden(ids.to(device), positions)
    return grams
