"""Two early signs of trouble in a layer: attention that collapses, and logits that grow."""

from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from attention import Mask
from attention.kernels import Backend, Parts, eager
from lightning_modules.callbacks.training_log import write
from lightning_modules.decoder_module import DecoderModule

ENTROPY, MAX_LOGIT = "attention_entropy", "attention_max_logit"
# The weights of one layer take heads x this x this values.
MAX_TOKENS = 512


class AttentionStatistics(Callback):
    """Logs each layer's mean entropy in nats and its largest logit, on the first validation sequence."""

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, index: int, *_: Any
    ) -> None:
        if index or trainer.sanity_checking:
            return
        module = cast(DecoderModule, pl_module)
        # Padding lies after the last target.
        length = min(int((batch["targets"][0] >= 0).cumsum(0).argmax()) + 1, MAX_TOKENS)
        first = {key: batch[key][:1, :length] for key in ("inputs", "targets", "positions")}
        backend, module.decoder.backend = module.decoder.backend, (observer := _Observer())
        try:
            with module.uncompiled():
                module.summed_loss(cast(Any, first))
        finally:
            module.decoder.backend = backend
        write(trainer, observer.values)


class _Observer(Backend):
    """A full pass calls its backend once in each layer, in order."""

    def __init__(self) -> None:
        self.values: dict[str, float] = {}

    def __call__(self, query: Tensor, keys: Parts, values: Parts, mask: Mask, scale: float) -> Tensor:
        logits, layer = eager.logits(query, keys, mask, scale), len(self.values) // 2
        weights = logits.float().softmax(dim=-1)
        self.values[f"{ENTROPY}/layer_{layer}"] = float(torch.special.entr(weights).sum(dim=-1).mean())
        self.values[f"{MAX_LOGIT}/layer_{layer}"] = float(logits.max())
        return eager.mix(weights.to(logits.dtype), values)
