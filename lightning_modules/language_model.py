"""Pretraining: predict every next token."""

from typing import Any

from datamodules import Batch
from lightning_modules.decoder_module import DecoderModule
from lightning_modules.metrics import TextLikelihood


class LanguageModel(DecoderModule):
    """A decoder with any attention, validated by loss, perplexity and bits per byte."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.likelihood = TextLikelihood()

    def validation_step(self, batch: Batch) -> None:
        self.likelihood.update(*self.summed_loss(batch), batch["bytes"].sum())

    def on_validation_epoch_end(self) -> None:
        self.report({f"val_{name}": value for name, value in self.likelihood.compute().items()})
        self.likelihood.reset()
