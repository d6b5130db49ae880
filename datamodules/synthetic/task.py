"""The base class of a synthetic task. A subclass draws one sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
import torch
from lightning.pytorch import LightningDataModule
from numpy.typing import ArrayLike

from datamodules.batching import BatchLayout, EvaluationLoader, TrainingLoader, global_seed
from datamodules.cache import digest
from datamodules.corpus.packing import IGNORE, Batch
from datamodules.errors import DataError
from datamodules.tokenizer.tokenizer import Tokenizer

FILLER = 0
LARGEST_VOCABULARY = LARGEST_CONTEXT = 2**17
# Sequences are numbered, and each split has a range of its own. No run gets through the training range.
SPLIT_SIZE = 2**40
TRAINING, VALIDATION, TUNING = range(3)


class Synthetic(LightningDataModule):
    """Sequences of ids below `vocab_size`, each a function of its number alone.

    Args:
        context: Tokens in a sequence.
        beyond: Also validate on sequences of this length, at their positions after the context.
        batch_size: Sequences in an optimizer step, over all devices and accumulated batches.
        validation_size: Sequences to validate on. They are the same for every seed.
        seed: Picks the training sequences. By default, the seed of `seed_everything`.
        tuning_split: Validate on other sequences, as a sweep does to choose a learning rate.
    """

    vocab_size: int

    def __init__(
        self,
        context: int = 16,
        beyond: int | None = None,
        batch_size: int = 32,
        validation_size: int = 512,
        seed: int | None = None,
        tuning_split: bool = False,
    ) -> None:
        super().__init__()
        self.context, self.beyond, self.batch_size = context, beyond, batch_size
        self.validation_size, self.seed, self.tuning_split = validation_size, seed, tuning_split
        require_between("batch_size", batch_size, 1)
        require_between("validation_size", validation_size, 1)
        require_between("context", context, 2, LARGEST_CONTEXT)
        if beyond is not None:
            require_between("beyond", beyond, context + 1, LARGEST_CONTEXT)

    def sample(self, generator: np.random.Generator, length: int) -> tuple[ArrayLike, ArrayLike]:
        """Up to `length` inputs, and at each the token to predict there, or `IGNORE`."""
        raise DataError(f"{type(self).__name__} must define sample(generator, length).")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Each id is spelled as its number."""
        words = {str(token): token for token in range(self.vocabulary())}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token=str(FILLER)))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        return Tokenizer(backend, eos_id=FILLER, prefix_ids=())

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        if tokenizer.to_dict() != self.tokenizer.to_dict():
            name = type(self).__name__
            raise DataError(f"{name} needs a model that was trained on {name}, with {self.vocab_size} ids.")

    def vocabulary(self) -> int:
        size = getattr(self, "vocab_size", None)
        if not isinstance(size, int) or not 1 < size <= LARGEST_VOCABULARY:
            raise DataError(f"{type(self).__name__} needs a vocab_size from 2 to {LARGEST_VOCABULARY:,}.")
        return size

    def setup(self, stage: str = "fit") -> None:
        BatchLayout.of(self.trainer, self.batch_size)

    def fingerprint(self) -> str:
        """Of the validation sequences themselves, so that it follows any argument of a subclass."""
        drawn = self._validation()
        return digest(
            [len(drawn), *(drawn[index].tolist() for index in range(0, len(drawn), len(drawn) // 64 + 1))]
        )

    def summary(self) -> dict[str, Any]:
        facts = {"task": type(self).__name__, "context": self.context, "beyond": self.beyond}
        return facts | {"validation_digest": self.fingerprint()}

    def train_dataloader(self) -> TrainingLoader[Any, Batch]:
        seed = global_seed() if self.seed is None else self.seed
        drawn = Drawn(self, TRAINING * SPLIT_SIZE, SPLIT_SIZE, (self.context,))
        return TrainingLoader(drawn, BatchLayout.of(self.trainer, self.batch_size), seed, self.trainer)

    def val_dataloader(self) -> EvaluationLoader[Any, Batch]:
        return EvaluationLoader(self._validation(), BatchLayout.of(self.trainer, self.batch_size))

    def _validation(self) -> "Drawn":
        lengths = (self.context, self.beyond) if self.beyond else (self.context,)
        return Drawn(
            self, (TUNING if self.tuning_split else VALIDATION) * SPLIT_SIZE, self.validation_size, lengths
        )


def require_between(name: str, value: int, least: int, most: int | None = None) -> None:
    if value < least or value > (most or value):
        allowed = f"from {least} to {most:,}" if most else f"at least {least}"
        raise DataError(f"`data.{name}` must be {allowed}, not {value}.")


@dataclass(frozen=True)
class Drawn:
    """`size` sequences of each length, numbered from `first` on. Each is its inputs over its targets."""

    task: Synthetic
    first: int
    size: int
    lengths: tuple[int, ...]

    def __len__(self) -> int:
        return self.size * len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        task, length = self.task, self.lengths[index // self.size]
        inputs, targets = map(np.asarray, task.sample(np.random.default_rng(self.first + index), length))
        if inputs.ndim != 1 or inputs.shape != targets.shape or not 0 < len(inputs) <= length:
            raise DataError(
                f"{type(task).__name__}.sample gave inputs {list(inputs.shape)} and targets "
                f"{list(targets.shape)}. Give up to {length} inputs, and a target for each."
            )
        ids = np.concatenate([inputs, targets[targets != IGNORE]])
        if ids.dtype.kind not in "iub" or ids.min() < 0 or ids.max() >= task.vocab_size:
            raise DataError(f"{type(task).__name__}.sample must give whole ids below {task.vocab_size}.")
        row = np.stack([inputs, targets]).astype(np.int64)
        row[1, : task.context * (length > task.context)] = IGNORE
        return row

    def collate(self, rows: Sequence[np.ndarray]) -> Batch:
        """Shorter sequences end in filler. No rows give one of filler, which scores nothing."""
        shape = max(len(rows), 1), max([self.task.context, *(row.shape[1] for row in rows)])
        inputs, targets = np.full(shape, FILLER, np.int64), np.full(shape, IGNORE, np.int64)
        for number, row in enumerate(rows):
            inputs[number, : row.shape[1]], targets[number, : row.shape[1]] = row
        return as_batch(inputs, targets)


def as_batch(inputs: np.ndarray, targets: np.ndarray) -> Batch:
    return Batch(
        inputs=torch.from_numpy(inputs),
        targets=torch.from_numpy(targets),
        positions=torch.arange(inputs.shape[1]).repeat(len(inputs), 1),
        bytes=torch.zeros(len(inputs), dtype=torch.long),
    )
