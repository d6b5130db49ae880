"""A training step beside litgpt's, and the cost of document masks and of the framework."""

import tempfile
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import torch
from lightning.pytorch import Callback

from attention import Recipe
from benchmarks.turns import Machine, Ratio, Work, noted, sizes
from benchmarks.twins import in_litgpt, litgpt
from decoder import Architecture, Decoder, Shape
from decoder.kernels import choose_kernels
from lightning_modules import OptimizerSettings
from lightning_modules.experiment import Experiment, fit
from lightning_modules.hardware.matmul import matmul_library, using_library
from studies.bench import peak_bytes, seconds
from studies.bench.workloads import TrainingStep, mixed_precision

SHAPE = Shape(layers=4, width=256, heads=4, ffn_width=768)
ROWS, LENGTH = 8, 256
TOKENS = ROWS * LENGTH


def _ours(
    machine: Machine,
    vocabulary: int,
    packed: bool = False,
    compiled: bool = False,
    attention: str = "mha",
    batch: tuple[int, int] = (ROWS, LENGTH),
) -> TrainingStep:
    decoder = Decoder(Architecture(Recipe.parse(attention), vocabulary, SHAPE, init="fan_in")).to(
        machine.device
    )
    decoder.backend = choose_kernels(decoder.architecture, "auto", machine.device, machine.dtype).backend
    if compiled:
        decoder.compile_parts()
    step = TrainingStep(decoder, OptimizerSettings("adamw"), *batch, machine.dtype, packed)
    step()
    return step


def _litgpts(ours: TrainingStep, compiled: bool = False) -> dict[str, Work]:
    """With fused AdamW, and each way that it has of computing the loss."""
    model = in_litgpt(ours.decoder, LENGTH)
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-5, betas=(0.9, 0.95), fused=True)
    forward = torch.compile(model) if compiled else model
    inputs, targets = ours.ids[:, :-1].contiguous(), ours.ids[:, 1:].contiguous()

    def step(head: int, loss: int) -> None:
        with mixed_precision(inputs.device, ours.dtype):
            nats = litgpt().utils.chunked_cross_entropy(
                forward(inputs, lm_head_chunk_size=head), targets, loss
            )
        nats.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    step(0, 0)
    ways = [(0, 0), (0, 128)] + [(head, 128) for head in (128, 32) if not compiled]
    return {
        f"litgpt with lm_head_chunk_size={way[0]}, chunk_size={way[1]}": partial(step, *way) for way in ways
    }


def train_vs_litgpt(machine: Machine, compiled: bool = False) -> Ratio:
    ours = _ours(machine, 4096, compiled=compiled)
    settings, theirs = machine.fastest(_litgpts(ours, compiled))
    library = matmul_library(machine.device)
    ratio = machine.speedup(_in_library(ours, library), theirs, TOKENS, "tokens")
    return noted(ratio, f"{settings}; attnlab's fp32 products by the {library} library")


def train_bf16_vs_litgpt(machine: Machine) -> Ratio:
    return train_vs_litgpt(replace(machine, dtype=torch.bfloat16))


def train_vs_default_library(machine: Machine) -> Ratio:
    """The part of the lead over litgpt that the choice of library gives."""
    ours, library = _ours(machine, 4096), matmul_library(machine.device)
    return noted(machine.speedup(_in_library(ours, library), ours, TOKENS, "tokens"), library)


def _in_library(step: TrainingStep, library: str) -> Work:
    """For the length of our step only, so that the other side runs with torch's defaults."""
    work = using_library(library)(step)
    work()
    return work


def train_memory_vs_litgpt(machine: Machine) -> Ratio:
    ours = _ours(machine, 49_152)
    theirs = {name: peak_bytes(step, machine.device) for name, step in _litgpts(ours).items()}
    leanest = min(theirs, key=theirs.__getitem__)
    return noted(sizes(peak_bytes(ours, machine.device), theirs[leanest]), leanest)


def packed_vs_causal(machine: Machine) -> Ratio:
    return machine.speedup(_ours(machine, 4096, packed=True), _ours(machine, 4096), TOKENS, "tokens")


def train_vs(machine: Machine, attention: str, other: str = "mha") -> Ratio:
    library = matmul_library(machine.device)
    both = [_in_library(_ours(machine, 4096, attention=name), library) for name in (attention, other)]
    return machine.speedup(*both, TOKENS, "tokens")


def train_memory_vs_mha(machine: Machine, attention: str) -> Ratio:
    """The peak that a step on one row of 4,096 tokens adds. MHA has no mask there, which is its best case."""
    both = [_ours(machine, 4096, attention=name, batch=(1, 4096)) for name in (attention, "mha")]
    return sizes(*(peak_bytes(step, machine.device) for step in both))


def train_memory_growth(machine: Machine, attention: str) -> Ratio:
    """The peak that a step on one row of 8,192 tokens adds, against one of 2,048."""
    both = (_ours(machine, 4096, attention=attention, batch=(1, length)) for length in (8192, 2048))
    return sizes(*(peak_bytes(step, machine.device) for step in both))


class _TakingTurns(Callback):
    """After each stretch of a fit's steps, times as many of a bare loop."""

    STRETCH = 10

    def __init__(self, machine: Machine) -> None:
        self.machine, self.bare = machine, _ours(machine, 4096, packed=True)
        self.pairs: list[tuple[float, float]] = []
        self._since = 0.0

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step % self.STRETCH != 1:
            return
        seconds(lambda: None, self.machine.device)  # Waits for the device.
        fitting = perf_counter() - self._since
        if self._since:
            bare = seconds(lambda: [self.bare() for _ in range(self.STRETCH)], self.machine.device)
            self.pairs.append((fitting, bare))
        self._since = perf_counter()


def fit_vs_bare_loop(machine: Machine) -> Ratio:
    """Each stretch holds the loading of real batches, and a line of `metrics.csv` and of W&B."""
    watch, turns = _TakingTurns(machine), max(machine.turns // 3, 3)
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "model": {
                "shape": {"layers": 4, "width": 256, "heads": 4, "ffn_width": 768},
                "optimizer": "adamw",
            },
            "data": {"vocab_size": 4096, "context": LENGTH, "batch_size": ROWS},
            "trainer": {"max_steps": turns * watch.STRETCH + 2, "limit_val_batches": 1, "devices": 1},
        }
        experiment = Experiment(
            [f"--run_dir={folder}", f"--trainer.accelerator={machine.device.type}"], overrides=settings
        )
        experiment.trainer_settings["callbacks"] = [watch]
        fit(experiment)
    rates = [turns * watch.STRETCH * TOKENS / sum(side) for side in zip(*watch.pairs, strict=True)]
    return Ratio(
        [bare / fitting for fitting, bare in watch.pairs], f"{rates[0]:,.1f} against {rates[1]:,.1f} tokens/s"
    )
