"""Head diversity during training."""

from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from datamodules.roles import Role
from lightning_modules.callbacks.training_log import write
from lightning_modules.decoder_module import DecoderModule
from studies.diversity.measure import activation_grams, diversity_of, weight_grams


class HeadDiversity(Callback):
    """Logs `effective_rank/SOURCE/KIND/layer_N` at each validation.

    Args:
        tokens: How many tokens of the first validation sequence the measure from activations uses.
    """

    role = Role.SHOWN

    def __init__(self, tokens: int = 512) -> None:
        self.tokens = tokens

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, index: int, *_: Any
    ) -> None:
        if index or trainer.sanity_checking:
            return
        first = {key: batch[key][:1, : self.tokens] for key in ("inputs", "targets", "positions")}
        values = {}
        with cast(DecoderModule, pl_module).generating() as decoder:
            if not trainer.is_global_zero:
                return
            grams = {"activations": activation_grams(decoder, [cast(Any, first)])}
            with torch.autocast(pl_module.device.type, enabled=False):
                grams["weights"] = weight_grams(decoder)
        for source, layers in grams.items():
            for layer, gram in layers.items():
                found = diversity_of(gram) if gram.isfinite().all() else None
                for kind in ("uncentered", "centered"):
                    if (value := getattr(found, kind, None)) is not None:
                        values[f"effective_rank/{source}/{kind}/layer_{layer}"] = value
        write(trainer, values)
