"""The one loader for MODEL: a run folder or a checkpoint."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attention import Origin, origin_of, require
from attention.kernels import BACKENDS, choose_kernel
from attention.registry import is_known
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
    require_plugin(stored["architecture"]["attention"]["name"], stored["plugin"], reference)
    weights = {name.removeprefix("decoder."): t for name, t in checkpoint["state_dict"].items()}
    return StoredModel(
        Architecture.from_dict(stored["architecture"]),
        Tokenizer.from_dict(stored["tokenizer"]),
        stored["context"],
        lambda: weights,
        stored["document_mask"],
    )


def require_plugin(name: str, stored: Mapping[str, Any] | None, model: str | Path) -> None:
    """Say how to supply a stored model's attention if it is missing. Nothing that the model names is run."""
    if stored is None:
        return
    origin = Origin(**stored)
    require(is_known(name), f"{model} uses the attention {name!r}, which is a plugin. {origin.remedy}")
    current = origin_of(name)
    if origin.digest and (current is None or current.digest not in (None, origin.digest)):
        warnings.warn(
            f"The code of the attention {name!r} has changed since {model} was trained.", stacklevel=2
        )


def load_model(
    reference: str | Path, device: str | torch.device = "cpu", kernel: str = "auto"
) -> tuple[Decoder, Tokenizer]:
    """The decoder of a MODEL, in evaluation mode, and its tokenizer."""
    stored = open_model(reference)
    return stored.load(device, kernel), stored.tokenizer
