"""Saves `last.ckpt` between optimizer steps."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_modules.checkpoint import LAST


class Checkpoints(Callback):
    """Saves just before the next step, so that a checkpoint's step is logged and validated in full.

    Args:
        folder: The run folder.
        every: Steps between checkpoints; 0 saves only at the end.
    """

    def __init__(self, folder: Path, every: int) -> None:
        self.folder, self.every = folder, every
        self._seen = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        step = trainer.global_step
        if step > self._seen:
            self._seen = step
            if self.every and step % self.every == 0:
                trainer.save_checkpoint(self.folder / LAST, weights_only=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.save_checkpoint(self.folder / LAST, weights_only=False)
