"""Validation metrics, summed over tokens so that batches and ranks of any size weigh rightly."""

import math

import torch
from torch import Tensor
from torchmetrics import Metric


class TextLikelihood(Metric):
    """Loss in nats per token, perplexity, and bits per UTF-8 byte."""

    full_state_update = False
    nats: Tensor
    tokens: Tensor
    bytes: Tensor

    def __init__(self) -> None:
        super().__init__()
        # float32 stops counting exactly at 16 million.
        for name in ("nats", "tokens", "bytes"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, nats: Tensor, tokens: Tensor, text_bytes: Tensor) -> None:
        self.nats += nats
        self.tokens += tokens
        self.bytes += text_bytes

    def compute(self) -> dict[str, Tensor]:
        loss = self.nats / self.tokens
        bits = self.nats / math.log(2)
        return {"loss": loss, "ppl": loss.exp(), "bpb": bits / self.bytes, "tokens": self.tokens.clone()}
