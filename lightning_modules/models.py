"""The one loader for MODEL: a run folder or a checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from attention.kernels import BACKENDS, choose_kernel
from datamodules import Tokenizer
from decoder import Architecture, Decoder
from lightning_modules.checkpoint import KEY, find_checkpoint, read_checkpoint


@dataclass(frozen=True)
class StoredModel:
    """A trained model whose weights have not been read yet.

    Attributes:
        context: The length of the sequences that it was trained on.
        weights: Reads the decoder's state dict.
        document_mask: Whether packed documents were kept apart in its training.
    """

    architecture: Architecture
    tokenizer: Tokenizer
    context: int
    weights: Callable[[], Mapping[str, Tensor]]
    document_mask: bool = True

    def load(self, device: str | torch.device = "cpu", kernel: str = "auto") -> Decoder:
        """The decoder, in evaluation mode and fp32."""
        decoder = Decoder(self.architecture)
        decoder.load_state_dict(self.weights())
        head_dim = self.architecture.shape.head_size
        decoder.backend = BACKENDS[choose_kernel(kernel, torch.device(device), head_dim=head_dim).name]
        return decoder.to(device).eval()


def open_model(reference: str | Path) -> StoredModel:
    """Find a MODEL and read its settings and tokenizer."""
    checkpoint = read_checkpoint(find_checkpoint(reference))
    stored = checkpoint[KEY]
    weights = {name.removeprefix("decoder."): t for name, t in checkpoint["state_dict"].items()}
    return StoredModel(
        Architecture.from_dict(stored["architecture"]),
        Tokenizer.from_dict(stored["tokenizer"]),
        stored["context"],
        lambda: weights,
        stored["document_mask"],
    )


def load_model(
    reference: str | Path, device: str | torch.device = "cpu", kernel: str = "auto"
) -> tuple[Decoder, Tokenizer]:
    """The decoder of a MODEL, in evaluation mode, and its tokenizer."""
    stored = open_model(reference)
    return stored.load(device, kernel), stored.tokenizer
