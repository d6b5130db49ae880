"""Training on recall or another synthetic task, which is judged by accuracy."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import nn
from torch.nn import functional
from torchmetrics import MeanMetric

from datamodules import MQAR, Synthetic
from lightning_modules.decoder_module import DecoderModule
from lightning_modules.reporting.metrics import TextLikelihood

ACCURACY, BEYOND = "val_accuracy", "val_accuracy_beyond"


def accuracy_at(pairs: int) -> str:
    """The summary's key, in a run on several numbers of pairs."""
    return f"{ACCURACY}/pairs_{pairs}"


class Recall(DecoderModule):
    """A decoder that is validated by how often its likeliest token is the target.

    On several numbers of pairs, each is scored, and the accuracy is the mean of those scores. The
    positions beyond a task's context have a score of their own, and are in no other.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.likelihood, self.accuracies = TextLikelihood(), nn.ModuleList()

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._sizes: Sequence[int] = self._data.sizes if isinstance(self._data, MQAR) else [0]
        self._goes_beyond = isinstance(self._data, Synthetic) and self._data.beyond is not None
        count = len(self._sizes) + self._goes_beyond
        self.accuracies = nn.ModuleList(MeanMetric("disable").set_dtype(torch.float64) for _ in range(count))

    def validation_step(self, batch: Any, batch_idx: int = 0) -> None:
        scored, logits = batch["targets"] >= 0, self(batch["inputs"])
        if self._goes_beyond:
            later = scored & (torch.arange(scored.shape[1], device=scored.device) >= self.context)
            self._metrics[-1].update((logits.argmax(dim=-1) == batch["targets"])[later].double())
            scored = scored & ~later
        logits, targets = logits[scored].double(), batch["targets"][scored]
        nats = functional.cross_entropy(logits, targets, reduction="sum")
        self.likelihood.update(nats, scored.sum(), torch.tensor(0))
        right = (logits.argmax(dim=-1) == targets).double()
        in_row = scored.sum(dim=1, keepdim=True).expand_as(scored)[scored]
        for pairs, accuracy in zip(self._sizes, self._metrics, strict=False):
            accuracy.update(right[in_row == pairs] if len(self._sizes) > 1 else right)

    def on_validation_epoch_end(self) -> None:
        likelihood, each = self.likelihood.compute(), [accuracy.compute() for accuracy in self._metrics]
        scores = {f"val_{name}": likelihood[name] for name in ("loss", "ppl", "tokens")}
        scores |= {BEYOND: each.pop()} if self._goes_beyond else {}
        scores[ACCURACY] = torch.stack(each).mean()
        self.report(
            scores | dict(zip(map(accuracy_at, self._sizes), each, strict=True)) if each[1:] else scores
        )
        for metric in (self.likelihood, *self._metrics):
            metric.reset()

    @property
    def _metrics(self) -> list[MeanMetric]:
        return cast(list[MeanMetric], self.accuracies)
