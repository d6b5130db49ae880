"""Batches of any map-style dataset that do not depend on devices, accumulation, workers or a resume.

The loaders are plain iterables, not `DataLoader`s, so Lightning adds no distributed sampler to them.
"""

import hashlib
import itertools
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar, cast, runtime_checkable

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, Dataset

from datamodules.errors import DataError

Item = TypeVar("Item")
Collated = TypeVar("Collated", covariant=True)

FEISTEL_ROUNDS = 8
MAX_BATCH_SIZE = 2**20

Leg = tuple[int, int]
"""One run's part of the training order: its first draw, and its seed."""


class Batchable(Protocol[Item, Collated]):
    """A map-style dataset with its collate function."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Item: ...

    def collate(self, items: Sequence[Item], /) -> Collated:
        """Given no items, returns a batch that scores nothing."""


def global_seed() -> int:
    """That of `seed_everything`, else 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def shuffled(index: int, size: int, key: str) -> int:
    """Entry `index` of the permutation of `range(size)` that `key` picks, without storing the others.

    A Feistel network permutes the next power of four, and is applied again until the result is in range.
    """
    half = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(FEISTEL_ROUNDS):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        index = left << half | right
        if index < size:
            return index


def sample_index(draw: int, size: int, seed: int | str) -> int:
    """The item at place `draw` of an endless run of epochs, each shuffled anew."""
    epoch, index = divmod(draw, size)
    return shuffled(index, size, f"{seed} {epoch}")


def continued(draw: int, size: int, legs: Sequence[Leg]) -> tuple[int, int]:
    """The place and the seed that give this draw, in an order that several runs have gone through in turn.

    A run with another seed shuffles what is left of the epoch, so that no item comes again before its turn.
    """
    for (_, earlier_seed), (start, seed) in reversed(list(itertools.pairwise(legs))):
        if start <= draw - draw % size:
            return draw, seed
        if seed != earlier_seed:
            draw = start + shuffled(draw - start, size - start % size, f"{seed} from {start}")
    return draw, legs[0][1]


@runtime_checkable
class Continuing(Protocol):
    """A LightningModule that knows how far its weights have come through the data."""

    @property
    def first_step(self) -> int:
        """That of the present run, which is not 0 in a branch."""

    def legs(self, seed: int) -> Sequence[Leg]:
        """Those of the earlier runs on this data, and last that of the present run."""


@dataclass(frozen=True)
class BatchLayout:
    """How the global batch of one optimizer step is divided among ranks and accumulated micro-batches."""

    batch_size: int
    rank: int = 0
    ranks: int = 1
    accumulation: int = 1

    def __post_init__(self) -> None:
        if self.batch_size > MAX_BATCH_SIZE:
            raise DataError(
                f"`data.batch_size` counts sequences, not tokens, and can be {MAX_BATCH_SIZE:,} at most."
            )
        parts = self.ranks * self.accumulation
        if self.batch_size % parts:
            raise DataError(
                f"`data.batch_size={self.batch_size}` counts the sequences of a step over all devices, so it "
                f"must be a multiple of {parts} ({self.ranks} devices x {self.accumulation} accumulated "
                "batches). Change it, `trainer.devices` or `trainer.accumulate_grad_batches`."
            )

    @classmethod
    def of(cls, trainer: Trainer | None, batch_size: int) -> "BatchLayout":
        if trainer is None:
            return cls(batch_size)
        return cls(batch_size, trainer.global_rank, trainer.world_size, trainer.accumulate_grad_batches)

    @classmethod
    def with_micro_batch(cls, batch_size: int, ranks: int, most: int) -> "BatchLayout":
        """The least accumulation at which a rank takes at most so many sequences at once."""
        share = cls(batch_size, 0, ranks).micro_batch
        size = max(size for size in range(1, min(most, share) + 1) if share % size == 0)
        return cls(batch_size, 0, ranks, share // size)

    @property
    def micro_batch(self) -> int:
        return self.batch_size // (self.ranks * self.accumulation)

    def places(self, number: int) -> range:
        """This rank's share of the common order in its micro-batch with this number."""
        first = (number * self.ranks + self.rank) * self.micro_batch
        return range(first, first + self.micro_batch)


@dataclass(frozen=True)
class TrainingLoader(Generic[Item, Collated]):
    """Endless micro-batches. Step s holds draws `s * batch_size` onwards, whatever the layout.

    A model that was trained on this data before goes on after the draws that it has had.

    Attributes:
        draw: Gives the item for a draw and the seed. By default, each epoch is shuffled anew.
    """

    data: Batchable[Item, Collated]
    layout: BatchLayout
    seed: int
    trainer: Trainer | None = None
    workers: int = 0
    draw: Callable[[int, int], int] | None = None

    def __len__(self) -> int:
        """The micro-batches of an epoch: the fewest whole steps that cover the data."""
        if self.trainer is None or (self.trainer.max_epochs or 0) <= 0:
            raise TypeError("Without max_epochs, the batches have no end.")
        return -(-len(self.data) // self.layout.batch_size) * self.layout.accumulation

    def __iter__(self) -> Iterator[Collated]:
        # Read only now: Lightning restores the step after `setup`.
        step = self.trainer.global_step if self.trainer else 0
        size = len(self.data)
        draw = self.draw or (lambda place, seed: sample_index(place, size, seed))
        module = self.trainer.lightning_module if self.trainer else None
        legs = module.legs(self.seed) if isinstance(module, Continuing) else [(0, self.seed)]
        first = legs[-1][0] - (
            module.first_step * self.layout.batch_size if isinstance(module, Continuing) else 0
        )
        batches = (
            [draw(*continued(first + place, size, legs)) for place in self.layout.places(turn)]
            for turn in itertools.count(step * self.layout.accumulation)
        )
        return _load(self.data, batches, self.workers)


@dataclass(frozen=True)
class EvaluationLoader(Generic[Item, Collated]):
    """Every item once, in order. A rank that runs out gets empty batches, as FSDP needs all ranks in step."""

    data: Batchable[Item, Collated]
    layout: BatchLayout
    workers: int = 0

    def __len__(self) -> int:
        return -(-len(self.data) // (self.layout.micro_batch * self.layout.ranks))

    def __iter__(self) -> Iterator[Collated]:
        size = len(self.data)
        batches = ([place for place in self.layout.places(turn) if place < size] for turn in range(len(self)))
        return _load(self.data, batches, self.workers)


def _load(data: Batchable[Item, Collated], batches: Iterable[list[int]], workers: int) -> Iterator[Collated]:
    loader = DataLoader(
        cast(Dataset[Item], data),
        batch_sampler=batches,
        collate_fn=data.collate,
        num_workers=workers,
        pin_memory=torch.cuda.is_initialized(),
        # Without its own generator, a DataLoader draws a seed from the global one.
        generator=torch.Generator(),
        worker_init_fn=_ignore_job_signals,
    )
    return iter(loader)


def _ignore_job_signals(worker: int) -> None:
    """Ctrl-C and SLURM signal every process of a run, which needs its workers until it has saved."""
    if not hasattr(signal, "sigwaitinfo"):
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return
    numbers, parent = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}, os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def obey_the_parent_only() -> None:
        while signal.sigwaitinfo(numbers).si_pid != parent:
            pass
        os._exit(0)

    threading.Thread(target=obey_the_parent_only, daemon=True).start()
