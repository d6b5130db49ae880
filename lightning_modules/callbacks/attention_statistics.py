"""Two early signs of trouble in a layer: attention that collapses, and logits that grow."""

from collections import defaultdict
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn import functional

from datamodules.corpus.packing import unpadded_length
from decoder.analysis.editing import editing
from lightning_modules.callbacks.training_log import write
from lightning_modules.decoder_module import DecoderModule

ENTROPY, MAX_LOGIT = "attention_entropy", "attention_max_logit"
# One layer's attention weights take heads x MAX_TOKENS x MAX_TOKENS values.
MAX_TOKENS = 512


class AttentionStatistics(Callback):
    """Logs each softmax layer's mean entropy in nats and largest logit, on the first validation sequence.

    The entropy is that of the weights' shares of their sum, since not all normalisers make that 1.
    """

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, index: int, *_: Any
    ) -> None:
        module = cast(DecoderModule, pl_module)
        if index or trainer.sanity_checking or not (layers := module.decoder.softmax_layers):
            return
        length = min(unpadded_length(batch["targets"][0]), MAX_TOKENS)
        first = {key: batch[key][:1, :length] for key in ("inputs", "targets", "positions")}
        # For each call of a layer's kernel: its largest logit, and its heads' entropies.
        maxima, entropies = defaultdict[int, list[Tensor]](list), defaultdict[int, list[Tensor]](list)

        def largest(layer: int, logits: Tensor) -> None:
            maxima[layer].append(logits.max())

        def entropy(layer: int, weights: Tensor) -> None:
            shares = functional.normalize(weights.float().abs(), p=1, dim=-1, eps=1e-30)
            entropies[layer].append(torch.special.entr(shares).sum(dim=-1).flatten())

        with (
            editing(module.decoder, layers, "logits", largest, None),
            editing(module.decoder, layers, "used_weights", entropy, None),
            module.uncompiled(),
        ):
            module.summed_loss(cast(Any, first))
        values = {f"{ENTROPY}/layer_{n}": float(torch.cat(calls).mean()) for n, calls in entropies.items()}
        write(trainer, values | {f"{MAX_LOGIT}/layer_{n}": float(max(calls)) for n, calls in maxima.items()})
