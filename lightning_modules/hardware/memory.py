"""Refuses a model that cannot fit, before the system kills the process without a word."""

import os

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy

from attention import require


def require_memory(parameters: int, trainer: Trainer, training: bool) -> None:
    """By a lower bound: the weights, and in training their gradients and one value of optimizer state."""
    device = trainer.strategy.root_device
    total = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else cpu_memory()
    shards = trainer.world_size if isinstance(trainer.strategy, ModelParallelStrategy) else 1
    size = 2 if trainer.precision.endswith("16-true") else 4
    needed = parameters * size * (3 if training else 1) / shards
    require(
        needed < total,
        f"A model of {parameters:,} parameters needs at least {needed / 1e9:,.0f} GB of memory, and the "
        f"{device.type} device has {total / 1e9:,.0f} GB. Choose a smaller `model.shape`, or shard it over "
        "more devices with `trainer.strategy=fsdp`.",
    )


def cpu_memory() -> int:
    """In bytes."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)
