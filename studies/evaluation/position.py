"""Loss by position, up to and beyond the training context, on the same passages at every position."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from attention import require
from datamodules import Corpus
from datamodules.cache import digest
from datamodules.tokenizer.streaming import Integers
from decoder.generation.scoring import batches_of
from lightning_modules.records.caveats import Caveats
from studies.evaluation.settings import POSITION, Evaluation
from studies.evaluation.task import LoadedModel, Row, Score, TaskResult
from studies.statistics import POSITIVE, mean_interval

# Unless `limit` says otherwise, passages with at most so many tokens in all are scored.
MOST_TOKENS = 2**20
# Unless a context is asked for, it is shortened until the text has so many passages.
FEWEST_PASSAGES = 8


@dataclass(frozen=True)
class LossByPosition:
    """Position p is the loss of a passage's token p, counted from 0.

    Attributes:
        rows: `[passages, context]`: each document is cut into as many as it holds.
        opening: What the model reads before a document, as in training.
        available: How many passages the text has.
    """

    rows: np.ndarray
    opening: tuple[int, ...]
    available: int
    caveats: Caveats = field(default_factory=dict)

    @classmethod
    def of(
        cls, corpora: Sequence[Corpus], trained_context: int, settings: Evaluation
    ) -> list["LossByPosition"]:
        """From one validation text, set up with each model's tokenizer. All get the same passages."""
        coarsest = min(corpora, key=lambda one: sum(map(len, one.validation_documents())))
        lengths = np.array(list(map(len, coarsest.validation_documents())))
        context = settings.long_context(trained_context)
        while not settings.context and context > 2 and (lengths // context).sum() < FEWEST_PASSAGES:
            context -= 1
        each = _passages(corpora, coarsest, context)
        long = [same for same in zip(*each, strict=True) if min(map(len, same)) >= context]
        require(
            long,
            f"Loss by position needs documents of {context:,} tokens, and the longest has {lengths.max():,}. "
            "Lower `context`, or give `text` longer ones.",
        )
        count = min(len(long), settings.limit or MOST_TOKENS // context)
        picked = np.linspace(0, len(long) - 1, count).round().astype(int)
        rows = np.array([[ids[:context] for ids in long[index]] for index in picked], np.int64)
        openings = [one.tokenizer.prefix_ids or (one.tokenizer.eos_id,) for one in corpora]
        return [cls(rows[:, n], opening, len(long)) for n, opening in enumerate(openings)]

    def __call__(self, model: LoadedModel) -> list[TaskResult]:
        count, context = self.rows.shape
        batches = batches_of([self.opening] * count, self.rows.tolist(), model.batch_tokens)
        losses = np.stack(model.in_batches(POSITION, batches, lambda batch: self._losses(model, batch)))
        parts = {"loss_within": losses[:, : model.context], "loss_beyond": losses[:, model.context :]}
        scores = [
            Score(
                name,
                float(part.mean()),
                mean_interval(part.mean(axis=1), POSITIVE),
                higher_is_better=False,
                per_token=True,
                terms=part.mean(axis=1).tolist(),
            )
            for name, part in parts.items()
            if part.size
        ]
        details: Row = {
            "context": context,
            "trained_context": model.context,
            "unit": "passages",
            "long_enough": self.available,
            "bins": [_bin(losses, *edges) for edges in pairwise(_edges(context, model.context))],
        }
        samples = [
            {"tokens": ids, "losses": nats}
            for ids, nats in zip(self.rows.tolist(), losses.tolist(), strict=True)
        ]
        measured = digest([self.rows.tolist(), min(model.context, context)])
        return [TaskResult(POSITION, count, measured, context, scores, details, samples, self.caveats)]

    @torch.no_grad()
    def _losses(self, model: LoadedModel, batch: Sequence[int]) -> np.ndarray:
        decoder = model.decoder
        targets = torch.from_numpy(self.rows[list(batch)]).to(decoder.head_weight.device)
        inputs = torch.cat([targets.new_tensor(self.opening).expand(len(batch), -1), targets[:, :-1]], dim=1)
        cache = decoder.new_cache(inputs.shape[1]) if decoder.cache_policy else None
        hidden = decoder.hidden(inputs, cache=cache)[:, len(self.opening) - 1 :]
        losses = decoder.token_losses(hidden.flatten(0, 1), targets.flatten())
        return losses.view_as(targets).double().cpu().numpy()


def _passages(corpora: Sequence[Corpus], coarsest: Corpus, context: int) -> list[list[Integers]]:
    """The coarsest tokenizer cuts the documents, so that the others reach the context too."""
    documents = coarsest.validation_documents()
    own = [ids[end - context : end] for ids in documents for end in range(context, len(ids) + 1, context)]

    def encoded(corpus: Corpus) -> list[Integers]:
        return [np.array(corpus.tokenizer.encode(coarsest.tokenizer.decode(one.tolist()))) for one in own]

    same = coarsest.tokenizer.to_dict()
    return [own if one.tokenizer.to_dict() == same else encoded(one) for one in corpora]


def _edges(context: int, trained_context: int) -> list[int]:
    """Two bins for each doubling. None lies on both sides of the training context."""
    steps = (base * 2**power for power in range(context.bit_length()) for base in (16, 24))
    return sorted({edge for edge in (0, 8, *steps, trained_context, context) if edge <= context})


def _bin(losses: np.ndarray, start: int, end: int) -> dict[str, Any]:
    means = losses[:, start:end].mean(axis=1)
    return {"start": start, "end": end, "loss": float(means.mean()), "ci95": mean_interval(means, POSITIVE)}
