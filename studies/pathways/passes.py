"""Teacher-forced forward passes over prompts and their answers, clean or under an intervention."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from decoder import Decoder, Edges, knock_out, record, scale_edges
from decoder.analysis.editing import editing, with_logits
from decoder.analysis.recording import Site
from decoder.generation.prefix_trees import Rows, prefix_trees
from decoder.loss import capped
from studies.pathways.samples import Replay


@dataclass(frozen=True)
class ReplayBatch:
    """Right-padded replays, so that the causal mask hides the padding. `exact` and `answer` are masks."""

    ids: Tensor
    probed: Tensor
    exact: Tensor
    answer: Tensor

    @classmethod
    def of(cls, replays: Sequence[Replay], device: torch.device, whole: bool = True) -> Self:
        """Without `whole`, each row ends at its probed token."""
        rows = [replay.ids[: None if whole else replay.probed + 1] for replay in replays]
        ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        exact, answer = torch.zeros(2, *ids.shape, dtype=torch.bool)
        for number, replay in enumerate(replays):
            exact[number, replay.exact] = True
            answer[number, min(replay.answer_start, len(rows[number]) - 1) : len(rows[number])] = True
        probed = torch.tensor([replay.probed for replay in replays])
        return cls(*(t.to(device) for t in (ids, probed, exact, answer)))

    @property
    def answer_to_question(self) -> Edges:
        return Edges(self.exact, self.answer)


@torch.no_grad()
def replay(
    decoder: Decoder, replays: Sequence[Replay], site: Site, knockout: str | None = None, scored: bool = False
) -> dict[str, Tensor]:
    """`activations`, `[B, layers, width]` at the probed token. If `scored`, also the answer's `confidence`.

    A layer depends only on earlier ones, so one pass with all layers blocked serves every layer's probe.
    """
    vocabulary, device = len(decoder.head_weight), decoder.head_weight.device
    # A blocked token counts as another symbol, so rows share their nodes only while they block the same ones.
    rows = [
        [
            token + vocabulary * (bool(knockout) and n in one.exact)
            for n, token in enumerate(_read(one, scored))
        ]
        for one in replays
    ]
    trees = prefix_trees(rows, decoder)
    positions, mask = (trees.positions, trees.mask) if trees else (None, None)
    symbols, indices = (trees.ids, trees.token_indices) if trees else _side_by_side(rows, device)
    edges = Edges(symbols >= vocabulary)
    blocking: dict[str | None, AbstractContextManager[None]] = {
        "mask": knock_out(decoder, edges),
        "zero": scale_edges(decoder, edges, 0),
        None: nullcontext(),
    }
    at, picks = _by_row([row[one.probed] for row, one in zip(indices, replays, strict=True)], symbols)
    with blocking[knockout], record(decoder, site, at=at) as recorded:
        hidden = decoder.hidden(symbols % vocabulary, positions, mask=mask)
    found = {"activations": torch.stack([kept[picks] for kept in recorded.values()], dim=1).float().cpu()}
    return found | ({"confidence": _confidence(decoder, hidden, replays, indices)} if scored else {})


def clean_and_knocked(
    decoder: Decoder, replays: Sequence[Replay], site: Site, knockout: str
) -> list[dict[str, Tensor]]:
    """A scored `replay` without the knockout and with it. Tokens before the first blocked one run once."""
    both = replay(decoder, [*(replace(one, exact=[]) for one in replays), *replays], site, knockout, True)
    return [{key: values.chunk(2)[half].clone() for key, values in both.items()} for half in (0, 1)]


def _read(one: Replay, scored: bool) -> Sequence[int]:
    """The tokens whose states are needed. The last one predicts nothing."""
    return one.ids[: max(one.probed + 1, len(one.ids) - 1 if scored else 0)]


def _side_by_side(rows: Rows, device: torch.device) -> tuple[Tensor, list[list[int]]]:
    """Right-padded rows, and the indices of each row's tokens among them all."""
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)
    return ids, torch.arange(ids.numel()).view_as(ids).tolist()


def _by_row(indices: Sequence[int], ids: Tensor) -> tuple[Tensor, tuple[list[int], list[int]]]:
    """Turn indices into `ids.flatten()` into the `at` of `record`, and where each is in what that keeps."""
    columns: list[list[int]] = [[] for _ in ids]
    rows, places = [index // ids.shape[1] for index in indices], []
    for row, index in zip(rows, indices, strict=True):
        places.append(len(columns[row]))
        columns[row].append(index % ids.shape[1])
    return pad_sequence([torch.tensor(row) for row in columns], batch_first=True), (rows, places)


CONFIDENCE = ("mean_log_probability", "min_log_probability", "mean_logit", "min_logit")


def _confidence(decoder: Decoder, hidden: Tensor, replays: Sequence[Replay], indices: Rows) -> Tensor:
    """The measures in `CONFIDENCE`, `[B, 4]`. Logits are computed only for the answer's tokens."""
    answers = [range(max(one.answer_start, 1), len(one.ids)) for one in replays]
    before = [row[n - 1] for row, answer in zip(indices, answers, strict=True) for n in answer]
    tokens = [one.ids[n] for one, answer in zip(replays, answers, strict=True) for n in answer]
    states, targets = hidden.flatten(0, 1)[before], torch.tensor(tokens, device=hidden.device)
    log_probabilities = -decoder.token_losses(states, targets)
    logits = capped((states * decoder.head_weight[targets]).sum(dim=-1), decoder.softcap)
    rows = torch.stack([log_probabilities, logits], dim=1).float().cpu().split(list(map(len, answers)))
    return torch.stack([torch.stack([row.mean(dim=0), row.amin(dim=0)], dim=1).flatten() for row in rows])


def saliency(
    decoder: Decoder, replays: Sequence[Replay], site: Site, layers: Tensor, probes: Tensor, right: Tensor
) -> Tensor:
    """`[B]`: |A dL/dA| from the exact question tokens to the answer's, where L is the probe's loss.

    It is summed over those edges, and averaged over the heads and the layers up to the probe's.

    Args:
        layers: `[B]`, the layer of each sample's probe.
        probes: `[B, width + 1]`, that probe's weights and then its bias.
    """
    device = decoder.head_weight.device
    batch = ReplayBatch.of(replays, device, whole=False)
    weights: list[tuple[int, Tensor]] = []  # Those of each call of a kernel, as the graph has them.
    every = with_logits(decoder, None, "Saliency")
    keeping = editing(decoder, every, "used_weights", lambda *call: weights.append(call), "Saliency")
    with record(decoder, site, at=batch.probed) as outputs, keeping:
        decoder.hidden(batch.ids, depth=int(layers.max()) + 1)
    read = torch.stack(list(outputs.values()))[layers, torch.arange(len(layers))].float()
    logits = (functional.pad(read, (0, 1), value=1) * probes.to(read)).sum(dim=-1)
    loss = functional.binary_cross_entropy_with_logits(logits, right.to(logits), reduction="sum")
    gradients = torch.autograd.grad(loss, [a for _, a in weights])
    edges, flows = batch.answer_to_question.dense(batch.ids, 1), defaultdict(list)
    for (layer, a), gradient in zip(weights, gradients, strict=True):
        flows[layer].append(((a * gradient).abs() * edges).sum(dim=(2, 3)))
    means = [torch.cat(calls, dim=1).mean(dim=1) for calls in flows.values()]
    return torch.stack(means).detach().float().sum(dim=0).cpu() / (layers + 1)
