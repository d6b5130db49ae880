"""Callbacks that watch or disturb a run. Ranks import them by their class paths."""

import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch import nn

from attention import register
from attention.variants.gqa import MultiHeadAttention
from datamodules.roles import Role
from decoder import network
from lightning_modules.distributed.shards import full_tensor, local

KILL = "import os, sys; [os.kill(int(pid), int(sys.argv[1])) for pid in sys.argv[2:]]"


def probe(name, **arguments):
    """The flag that adds one of these callbacks."""
    return "--trainer.callbacks+=" + json.dumps({"class_path": f"{__name__}.{name}", "init_args": arguments})


class Probe(Callback):
    """It leaves the weights alone, so a run may go on without it."""

    role = Role.SHOWN


class Signal(Probe):
    """Signals its own process at the end of a micro-batch, counted from 0."""

    def __init__(self, batch: int, number: int = signal.SIGTERM.value, rank: int = 0):
        self.batch, self.number, self.rank = batch, number, rank

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if (trainer.fit_loop.epoch_loop.total_batch_idx, trainer.global_rank) == (self.batch, self.rank):
            # As Ctrl-C and SLURM do, from outside and to the loader's workers too.
            workers = [child.pid for child in multiprocessing.active_children() if child.daemon]
            if workers:
                subprocess.run([sys.executable, "-c", KILL, str(self.number), *map(str, workers)], check=True)
            os.kill(os.getpid(), self.number)


class Batches(Probe):
    """Appends a line for each batch."""

    def __init__(self, path: str):
        self.path = Path(path)

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        with self.path.open("a") as file:
            print(trainer.global_step, batch["inputs"].tolist(), file=file)


class FullDisk(Probe):
    """From a step on, one rank cannot write a file of more than 20 kB."""

    def __init__(self, step: int, rank: int = 0):
        self.step, self.rank = step, rank

    def on_train_batch_end(self, trainer, module, *_):
        if (trainer.global_step, trainer.global_rank) == (self.step, self.rank):
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


class KillInWrite(Probe):
    """Dies by SIGKILL when half of a checkpoint's file is on disk."""

    def __init__(self, step: int):
        self.step = step

    def on_train_batch_end(self, trainer, module, *_):
        def save_half(value, file):
            save(value, file)
            file.truncate(file.tell() // 2)
            file.flush()
            os.kill(os.getpid(), signal.SIGKILL)

        if trainer.global_step == self.step:
            save, torch.save = torch.save, save_half


class Holdings(Probe):
    """Writes the bytes that each rank holds: the most while blocks are built, and after training."""

    def setup(self, trainer, module, stage):
        blocks, build, self.building = [], network.build_group, 0

        def watched(*arguments):
            blocks.extend(group := build(*arguments))
            if not group[0].ffn.up.weight.is_meta:
                self.building = max(self.building, held(p for block in blocks for p in block.parameters()))
            return group

        network.build_group = watched

    def on_train_end(self, trainer, module):
        state = [t for values in trainer.optimizers[0].state.values() for t in values.values()]
        found = {"building": self.building, "parameters": held(module.parameters()), "optimizer": held(state)}
        Path(f"held-{trainer.global_rank}-of-{trainer.world_size}.json").write_text(json.dumps(found))


class Traffic(Probe):
    """Counts the first rank's collectives, from the start of one step to the start of the next."""

    def __init__(self, step: int):
        self.step, self.profile = (
            step,
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]),
        )

    def on_train_batch_start(self, trainer, module, batch, index):
        if index % trainer.accumulate_grad_batches or not trainer.is_global_zero:
            return
        if trainer.global_step == self.step:
            self.profile.start()
        elif trainer.global_step == self.step + 1:
            self.profile.stop()
            names = [event.name.partition("::") for event in self.profile.events()]
            calls = Counter(name for space, _, name in names if space == "c10d")
            Path("traffic.json").write_text(json.dumps(calls))


class FirstGradients(Probe):
    """Saves the gradients of the first step, as the first rank has them."""

    def __init__(self, path: str):
        self.path = path

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_step == 0:
            found = {name: full_tensor(p.grad) for name, p in module.named_parameters()}
            if trainer.is_global_zero:
                torch.save(found, self.path)


def held(tensors):
    storages = [local(t.detach()).untyped_storage() for t in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def compile_without_codegen(backend="aot_eager"):
    compile = torch.compile
    torch.compile = lambda function, **_: compile(function, backend=backend)


def register_dropout():
    @register("dropout")
    class Dropout(MultiHeadAttention):
        def output(self, heads, x):
            return super().output(nn.functional.dropout(heads, 0.2, self.training), x)
