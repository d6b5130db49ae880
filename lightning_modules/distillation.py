"""The teacher of a distillation."""

from functools import cached_property

import torch
from torch import Tensor

from attention import require
from datamodules import Tokenizer
from decoder import Decoder
from decoder.check.gate import BATCHES, PACKING
from decoder.loss import SoftTargets
from lightning_modules.models import StoredModel, open_model
from lightning_modules.records.caveats import Caveats


def frozen_dtype(device: torch.device, compute_dtype: torch.dtype) -> torch.dtype:
    """For weights that are only read. A CPU keeps fp32 beside autocast, since its norms are faster so."""
    return torch.float32 if device.type == "cpu" and compute_dtype.itemsize == 2 else compute_dtype


class Distillation:
    """Each rank holds a whole teacher. It is no submodule, so DDP, FSDP and checkpoints never see it."""

    def __init__(self, reference: str) -> None:
        self.reference = reference
        self._decoder: Decoder | None = None

    @cached_property
    def stored(self) -> StoredModel:
        return open_model(self.reference)

    @cached_property
    def digest(self) -> str:
        return self.stored.digest()

    def check(self, tokenizer: Tokenizer, context: int, skip: bool) -> Caveats:
        """Returns the caveats that the student takes over."""
        require(
            tokenizer.backend.get_vocab() == self.stored.tokenizer.backend.get_vocab(),
            f"The teacher {self.reference} has other tokens than the model, so their predictions cannot be "
            "compared. Choose a `model.teacher` with the same tokenizer.",
        )
        limit = self.stored.architecture.shape.learned_positions or context
        require(
            context <= limit, f"The teacher has learned {limit:,} positions. Lower `data.context` to that."
        )
        return self.stored.check(BATCHES + PACKING, skip)

    def load(self, device: torch.device, compute_dtype: torch.dtype) -> None:
        self._decoder = self.stored.load(device, dtype=frozen_dtype(device, compute_dtype)).requires_grad_(
            False
        )

    @torch.no_grad()
    def predict(self, ids: Tensor, positions: Tensor | None) -> SoftTargets:
        assert self._decoder is not None, "load() comes first"
        hidden = self._decoder.hidden(ids, positions).flatten(0, 1)
        return SoftTargets(hidden, self._decoder.head_weight, self._decoder.softcap)
