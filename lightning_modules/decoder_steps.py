"""How a LightningModule runs its decoder on batches."""

import zlib
from collections import UserDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from attention import require
from datamodules.interface import as_batch
from decoder import Decoder
from decoder.loss import NotFinite, require_finite
from lightning_modules.distillation import Distillation
from lightning_modules.distributed.fsdp import gathered
from lightning_modules.errors import DivergedError
from lightning_modules.models import StoredModel
from lightning_modules.optim.module import TokenWeightedModule


class DecoderSteps(TokenWeightedModule):
    """The base of `DecoderModule`, which sets these attributes."""

    decoder: Decoder
    pretrained: StoredModel | None
    distillation: Distillation | None
    document_mask: bool
    compile_blocks: bool
    seed: int
    scores: dict[str, float]

    @property
    def compute_dtype(self) -> torch.dtype:
        """The type of the matrix products."""
        types = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}
        return types.get(self.trainer.precision.partition("-")[0], torch.float32)

    def forward(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        """Logits `[B, T, vocabulary]`."""
        return cast(Tensor, self.decoder(ids, positions))

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        """The run's precision without its compilation, for passes whose shapes vary."""
        eager = torch.compiler.set_stance("force_eager") if self.compile_blocks else nullcontext()
        with eager, self.trainer.precision_plugin.forward_context():
            yield

    @contextmanager
    def generating(self) -> Iterator[Decoder]:
        """A decoder that this rank can run on its own. Every rank must enter."""
        with self.uncompiled():
            try:
                yield gathered(self.decoder)
            except NotFinite as error:
                if self.trainer.state.fn == TrainerFn.FITTING:
                    raise DivergedError("logits", self.global_step) from error
                raise

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if not isinstance(batch, Mapping):
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        # Positions stay on the host, where a kernel reads the boundaries without waiting for the device.
        # DDP would move them out of a plain dict.
        others = {key: value for key, value in batch.items() if key != "positions"}
        return UserDict(batch) | super().transfer_batch_to_device(others, device, dataloader_idx)

    def summed_loss(self, batch: Any) -> tuple[Tensor, Tensor]:
        """Nats summed over the batch's targets, and the number of those.

        In training with a teacher, the nats are the KL divergence from its predictions.
        """
        rows = as_batch(batch)
        require(
            rows, "A batch is a mapping with `inputs` and `targets`, a pair of those, or ids `[B, T + 1]`."
        )
        assert rows is not None
        if self.pretrained:
            self.pretrained.require_embedded(rows["inputs"])
            self.pretrained.require_embedded(rows["targets"])
        positions = rows.get("positions") if self.document_mask else None
        distils = self.training and torch.is_grad_enabled()
        teacher = (
            self.distillation.predict(rows["inputs"], positions) if self.distillation and distils else None
        )
        nats = self.decoder.loss(rows["inputs"], rows["targets"], positions, self.steps.values, teacher)
        return nats, (rows["targets"] >= 0).sum()

    def report(self, scores: Mapping[str, Tensor]) -> None:
        """Publish an evaluation's scores, which all ranks agree on, to callbacks and the run's log."""
        self.scores |= {name: float(value) for name, value in scores.items()}
        # In a fit, `TrainingLog` judges and writes them. Without `sync_dist`, Lightning warns.
        fitting = self.trainer.state.fn == TrainerFn.FITTING
        if not fitting and "val_loss" in scores:
            require_finite(scores["val_loss"], self.compute_dtype)
        self.log_dict(dict(scores), logger=False if fitting else None, sync_dist=True)

    def on_validation_start(self) -> None:
        self.scores = {}

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.decoder.steps_trained = self.global_step
        # A plugin's dropout is then a function of the step, and a resume has no generator state to restore.
        part = batch_idx % self.trainer.accumulate_grad_batches
        seed = zlib.crc32(f"{self.seed} {self.global_step} {part} {self.global_rank}".encode())
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        """The mean loss per target, in nats."""
        return self.steps.mean(*self.summed_loss(batch))
