"""Multi-query associative recall (MQAR: Arora et al., Zoology, arXiv 2312.04927).

With keys a, b, values 1, 2 and the filler _, a sequence and its targets are:

    a 2 b 1 _ b _ a
    - - - - - 1 - 2
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
import torch
from lightning.pytorch import LightningDataModule

from datamodules.batching import BatchLayout, EvaluationLoader, TrainingLoader, global_seed
from datamodules.cache import digest
from datamodules.corpus.packing import IGNORE, Batch
from datamodules.errors import DataError
from datamodules.hashing import mix
from datamodules.tokenizer.streaming import Integers
from datamodules.tokenizer.tokenizer import Tokenizer

FILLER = 0
LARGEST_VOCABULARY = LARGEST_CONTEXT = 2**17
# Sequences are numbered, and each split has a range of its own. No run gets through the training range.
SPLIT_SIZE = 2**40
TRAINING, VALIDATION, TUNING = range(3)


class MQAR(LightningDataModule):
    """Key-value pairs, and then each key again, at which the model must give its value.

    Args:
        pairs: Key-value pairs in a sequence.
        vocab_size: Keys and the filler come from the lower half, and values from the upper half.
        context: Tokens in a sequence. By default four for each pair.
        batch_size: Sequences in an optimizer step, over all devices and accumulated batches.
        validation_size: Sequences to validate on. They are the same for every seed.
        seed: Picks the training sequences. By default, the seed of `seed_everything`.
        tuning_split: Validate on other sequences, as a sweep does to choose a learning rate.
    """

    def __init__(
        self,
        pairs: int = 8,
        vocab_size: int = 64,
        context: int | None = None,
        batch_size: int = 64,
        validation_size: int = 1024,
        seed: int | None = None,
        tuning_split: bool = False,
    ) -> None:
        super().__init__()
        self.pairs, self.vocab_size, self.context = (
            pairs,
            vocab_size,
            4 * pairs if context is None else context,
        )
        self.batch_size, self.validation_size, self.seed = batch_size, validation_size, seed
        self.tuning_split = tuning_split
        self._check_settings()

    def _check_settings(self) -> None:
        for name in ("pairs", "batch_size", "validation_size"):
            if (value := getattr(self, name)) < 1:
                raise DataError(f"`data.{name}` must be at least 1, not {value}.")
        if self.vocab_size % 2 or not 2 * self.pairs + 2 <= self.vocab_size <= LARGEST_VOCABULARY:
            raise DataError(
                f"{self.pairs} pairs with different keys need an even `data.vocab_size` from "
                f"{2 * self.pairs + 2} to {LARGEST_VOCABULARY:,}, not {self.vocab_size}."
            )
        if not 3 * self.pairs <= self.context <= LARGEST_CONTEXT:
            raise DataError(
                f"{self.pairs} pairs and their queries need a `data.context` from {3 * self.pairs} to "
                f"{LARGEST_CONTEXT:,}, not {self.context}."
            )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Each id is spelled as its number."""
        words = {str(token): token for token in range(self.vocab_size)}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token=str(FILLER)))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        return Tokenizer(backend, eos_id=FILLER, prefix_ids=())

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        if tokenizer.to_dict() != self.tokenizer.to_dict():
            raise DataError(
                f"MQAR needs a model that was trained on MQAR, with `data.vocab_size={self.vocab_size}`."
            )

    def vocabulary(self) -> int:
        return self.vocab_size

    def setup(self, stage: str = "fit") -> None:
        BatchLayout.of(self.trainer, self.batch_size)

    def fingerprint(self) -> str:
        return digest(
            ["mqar", self.pairs, self.vocab_size, self.context, self.validation_size, self.tuning_split]
        )

    def summary(self) -> dict[str, Any]:
        """`plateau` is the accuracy of guessing among the values that the sequence holds."""
        return {
            "task": "mqar",
            "pairs": self.pairs,
            "context": self.context,
            "chance": 2 / self.vocab_size,
            "plateau": 1 / self.pairs,
            "validation_digest": self.fingerprint(),
        }

    def train_dataloader(self) -> TrainingLoader[int, Batch]:
        seed = global_seed() if self.seed is None else self.seed
        layout = BatchLayout.of(self.trainer, self.batch_size)
        return TrainingLoader(self._sequences(TRAINING, SPLIT_SIZE), layout, seed, self.trainer)

    def val_dataloader(self) -> EvaluationLoader[int, Batch]:
        sequences = self._sequences(TUNING if self.tuning_split else VALIDATION, self.validation_size)
        return EvaluationLoader(sequences, BatchLayout.of(self.trainer, self.batch_size))

    def _sequences(self, split: int, size: int) -> "Sequences":
        return Sequences(self.pairs, self.vocab_size, self.context, split * SPLIT_SIZE, size)


@dataclass(frozen=True)
class Sequences:
    """The sequences with the numbers from `first` on. Each is a function of its number alone."""

    pairs: int
    vocab_size: int
    context: int
    first: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> int:
        return self.first + index

    def collate(self, numbers: Sequence[int]) -> Batch:
        """No numbers give one row of filler, which scores nothing."""
        half, opening, count = self.vocab_size // 2, 2 * self.pairs, len(numbers)
        keys = 1 + self._draw(numbers, 0, half - 1)
        values = half + self._draw(numbers, 1, half)
        places = opening + self._draw(numbers, 2, self.context - opening)

        shape, rows = (max(count, 1), self.context), np.arange(count)[:, None]
        inputs, targets = np.full(shape, FILLER, np.int64), np.full(shape, IGNORE, np.int64)
        inputs[:count, 0:opening:2], inputs[:count, 1:opening:2] = keys, values
        inputs[rows, places], targets[rows, places] = keys, values
        return Batch(
            inputs=torch.from_numpy(inputs),
            targets=torch.from_numpy(targets),
            positions=torch.arange(self.context).repeat(shape[0], 1),
            bytes=torch.zeros(shape[0], dtype=torch.long),
        )

    def _draw(self, numbers: Sequence[int], purpose: int, choices: int) -> Integers:
        """For each sequence, `pairs` different integers below `choices`, in random order."""
        seeds = mix(np.array(numbers, np.uint64)[:, None] * np.uint64(4) + np.uint64(purpose))
        return mix(seeds + np.arange(choices, dtype=np.uint64)).argsort(axis=1)[:, : self.pairs]
