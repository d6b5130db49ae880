"""Pretraining: predict every next token."""

from collections.abc import Mapping
from typing import Any

import torch

from attention import require
from datamodules import Corpus, QuestionSet
from datamodules.interface import TokenData
from lightning_modules.decoder_module import DecoderModule
from lightning_modules.reporting.metrics import TextLikelihood


class LanguageModel(DecoderModule):
    """A decoder with any attention, validated by loss, perplexity and bits per byte."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.likelihood = TextLikelihood()

    def bind(self, data: TokenData) -> None:
        require(
            not isinstance(data, QuestionSet),
            "Questions need the model class QuestionAnswering: add --config qa/questions.",
        )
        super().bind(data)

    def validation_step(self, batch: Any, batch_idx: int = 0) -> None:
        counted = isinstance(batch, Mapping) and "bytes" in batch
        self.likelihood.update(*self.summed_loss(batch), batch["bytes"].sum() if counted else torch.tensor(0))

    def on_validation_epoch_end(self) -> None:
        if not self.likelihood.update_called:  # A subclass has a `validation_step` of its own.
            return
        scores = self.likelihood.compute()
        # The batches do not say how many bytes they stand for, or the tokens stand for fewer.
        if scores["bpb"].isinf() or (isinstance(self._data, Corpus) and self._data.is_lossy):
            del scores["bpb"]
        self.report({f"val_{name}": value for name, value in scores.items()})
        self.likelihood.reset()
