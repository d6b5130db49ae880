"""Multi-query associative recall (MQAR: Arora et al., Zoology, arXiv 2312.04927).

With keys a, b, values 1, 2 and the filler _, a sequence and its targets are:

    a 2 b 1 _ b _ a
    - - - - - 1 - 2
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np

from datamodules.batching import BatchLayout, EvaluationLoader, TrainingLoader, global_seed, sample_index
from datamodules.cache import digest
from datamodules.corpus.packing import IGNORE, Batch
from datamodules.errors import DataError
from datamodules.hashing import mix
from datamodules.synthetic.task import (
    FILLER,
    LARGEST_CONTEXT,
    LARGEST_VOCABULARY,
    SPLIT_SIZE,
    TRAINING,
    TUNING,
    VALIDATION,
    Synthetic,
    as_batch,
    require_between,
)
from datamodules.tokenizer.streaming import Integers

MOST_SIZES = 16


class MQAR(Synthetic):
    """Key-value pairs, and then each key again, at which the model must give its value.

    Args:
        pairs: Key-value pairs in a sequence. With a list, the steps take turns among these numbers, and each
            is scored. A step with half as many pairs has twice as many sequences, of half the length.
        vocab_size: Keys and the filler come from the lower half, and values from the upper half.
        context: Tokens in a sequence. By default four for each pair.
        batch_size: Sequences in an optimizer step, over all devices and accumulated batches.
        validation_size: Sequences to validate on, for each number of pairs. They are the same for every seed.
        seed: Picks the training sequences. By default, the seed of `seed_everything`.
        tuning_split: Validate on other sequences, as a sweep does to choose a learning rate.
        curriculum_steps: With a list of pairs, training begins on the fewest, and lets in the next number
            after each so many steps. With 0, all are there from the start.
    """

    def __init__(
        self,
        pairs: int | list[int] = 8,
        vocab_size: int = 64,
        context: int | None = None,
        batch_size: int = 64,
        validation_size: int = 1024,
        seed: int | None = None,
        tuning_split: bool = False,
        curriculum_steps: int = 75,
    ) -> None:
        self.sizes = (pairs,) if isinstance(pairs, int) else tuple(sorted(pairs))
        if not 0 < len(set(self.sizes)) == len(self.sizes) <= MOST_SIZES:
            raise DataError(f"`data.pairs` is a number, or a list of up to {MOST_SIZES} different ones.")
        self.pairs = list(self.sizes) if len(self.sizes) > 1 else self.sizes[0]
        self.vocab_size, self.curriculum_steps = vocab_size, curriculum_steps
        require_between("curriculum_steps", curriculum_steps, 0)
        require_between("pairs", self.sizes[0], 1)
        self.context = 4 * self.sizes[-1] if context is None else context
        self._require_room()
        super().__init__(self.context, None, batch_size, validation_size, seed, tuning_split)

    def _require_room(self) -> None:
        most = self.sizes[-1]
        if self.vocab_size % 2 or not 2 * most + 2 <= self.vocab_size <= LARGEST_VOCABULARY:
            raise DataError(
                f"{most} pairs with different keys need an even `data.vocab_size` from "
                f"{2 * most + 2} to {LARGEST_VOCABULARY:,}, not {self.vocab_size}."
            )
        if not 3 * most <= self.context <= LARGEST_CONTEXT:
            raise DataError(
                f"{most} pairs and their queries need a `data.context` from {3 * most} to "
                f"{LARGEST_CONTEXT:,}, not {self.context}."
            )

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
            "plateau": fmean(1 / pairs for pairs in self.sizes),
            "validation_digest": self.fingerprint(),
        }

    def train_dataloader(self) -> TrainingLoader["Group", Batch]:
        seed = global_seed() if self.seed is None else self.seed
        layout, room = BatchLayout.of(self.trainer, self.batch_size), self.sizes[-1] // self.sizes[0]
        sequences = self._sequences(TRAINING, SPLIT_SIZE // (room * len(self.sizes)), room)

        def draw(place: int, seed: int) -> int:
            step = place // self.batch_size
            allowed = step // self.curriculum_steps + 1 if self.curriculum_steps else len(self.sizes)
            turn = step % min(allowed, len(self.sizes))
            return turn * sequences.size + sample_index(place, sequences.size, seed)

        return TrainingLoader(sequences, layout, seed, self.trainer, draw=draw)

    def val_dataloader(self) -> EvaluationLoader["Group", Batch]:
        sequences = self._sequences(TUNING if self.tuning_split else VALIDATION, self.validation_size)
        return EvaluationLoader(sequences, BatchLayout.of(self.trainer, self.batch_size))

    def _sequences(self, split: int, size: int, room: int = 1) -> "Sequences":
        return Sequences(self.sizes, self.vocab_size, self.context, split * SPLIT_SIZE, size, room)


Group = list[tuple[int, int]]
"""Sequences that take one place in a batch, each as its pairs and its number."""


@dataclass(frozen=True)
class Sequences:
    """The sequences with the numbers from `first` on. Each is a function of its number and its pairs alone.

    Attributes:
        context: The length of those with the most pairs.
        size: The groups for each number of pairs. Those with the fewest pairs come first.
        room: The most sequences in a group.
    """

    sizes: tuple[int, ...]
    vocab_size: int
    context: int
    first: int
    size: int
    room: int = 1

    def __len__(self) -> int:
        return self.size * len(self.sizes)

    def __getitem__(self, index: int) -> Group:
        pairs, first = self.sizes[index // self.size], self.first + index * self.room
        return [(pairs, first + n) for n in range(min(self.sizes[-1] // pairs, self.room))]

    def collate(self, groups: Sequence[Group]) -> Batch:
        """Shorter sequences end in filler. No groups give one row of filler, which scores nothing."""
        counts, numbers = np.array(list(chain(*groups)), np.int64).reshape(-1, 2).T
        half = self.vocab_size // 2
        shape = max(len(numbers), 1), self._length(max(counts, default=self.sizes[0]))
        inputs, targets = np.full(shape, FILLER, np.int64), np.full(shape, IGNORE, np.int64)
        for pairs in np.unique(counts):
            rows, opening = np.flatnonzero(counts == pairs), 2 * pairs
            keys = 1 + _draw(numbers[rows], 0, half - 1, pairs)
            values = half + _draw(numbers[rows], 1, half, pairs)
            places = opening + _draw(numbers[rows], 2, self._length(pairs) - opening, pairs)
            inputs[rows, 0:opening:2], inputs[rows, 1:opening:2] = keys, values
            inputs[rows[:, None], places], targets[rows[:, None], places] = keys, values
        return as_batch(inputs, targets)

    def _length(self, pairs: int) -> int:
        return int(self.context * pairs // self.sizes[-1])


def _draw(numbers: Integers, purpose: int, choices: int, count: int) -> Integers:
    """For each sequence, so many different integers below `choices`, in random order."""
    seeds = mix(numbers.astype(np.uint64)[:, None] * np.uint64(4) + np.uint64(purpose))
    return mix(seeds + np.arange(choices, dtype=np.uint64)).argsort(axis=1)[:, :count]
