"""The ways in which a network calls a kernel, for comparing one backend with another."""

from dataclasses import dataclass

import pytest
import torch
from torch import Tensor

from attention.kernels import BACKENDS
from decoder import Decoder
from tests.models import gradients, packed, random_ids, tiny_decoder, windowed


@dataclass(frozen=True)
class Scenario:
    """Two rows of tokens. With `cached`, the last four come against a cache: three at once, then one."""

    documents: bool = False
    window: int | None = None
    cached: bool = False

    def decoder(self, variant, **shape) -> Decoder:
        return tiny_decoder(windowed(variant) if self.window else variant, window=self.window, **shape)

    def run(self, decoder: Decoder, backend: str, length: int = 11) -> dict[str, Tensor]:
        """The logits, and without a cache the gradients too."""
        decoder.backend = BACKENDS[backend]
        ids = random_ids(2, length).to(decoder.head_weight.device)
        positions = None
        if self.documents:
            positions = packed([length // 3, length - length // 3], [length - 1, 1])
        if not self.cached:
            logits = decoder(ids, positions)
            loss = logits.float().sin().sum() / length
            if any(block.attention._index.parameters for block in decoder.blocks):  # Only that reaches it.
                loss = loss + decoder.loss(ids, ids, positions) / length
            return {"logits": logits.detach()} | gradients(decoder, loss)
        cache = decoder.new_cache(length)
        spans = [slice(0, -4), slice(-4, -1), slice(-1, None)] if length > 4 else [slice(None)]
        with torch.no_grad():
            chunks = [decoder(ids[:, s], positions[:, s] if self.documents else None, cache) for s in spans]
        return {"logits": torch.cat(chunks, dim=1)}


SCENARIOS = {
    "causal": Scenario(),
    "documents": Scenario(documents=True),
    "window": Scenario(window=3),
    "documents-window": Scenario(documents=True, window=3),
    "cache": Scenario(cached=True),
    "cache-documents-window": Scenario(documents=True, window=5, cached=True),
}

every_scenario = pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=list(SCENARIOS))
