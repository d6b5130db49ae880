"""Saves between optimizer steps: at intervals, before the decay, on a signal, and at the end."""

import signal
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from lightning_modules.checkpoints.format import BEFORE_DECAY, KEY, LAST
from lightning_modules.decoder_module import DecoderModule
from lightning_modules.distributed.ranks import CpuAllReduce, raising_on_all_ranks
from lightning_modules.errors import InterruptedRun
from lightning_modules.internals import dump_checkpoint, skip_sigterm_broadcast

# SLURM can send SIGUSR1 ahead of a time limit, and submitit asks for SIGUSR2.
SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
]


class Checkpoints(Callback):
    """Saves just before the next step, so that a checkpoint's step is logged and validated in full.

    It takes the signals over from Lightning, which exits with 0, may stop in the middle of a step, and
    hangs when only some ranks are signalled.

    Args:
        folder: The run folder.
        every: Steps between checkpoints; 0 saves only at the end.
        keep_every: Steps between those that are not overwritten; 0 keeps none.
    """

    def __init__(self, folder: Path, every: int, keep_every: int = 0) -> None:
        self.folder, self.every, self.keep_every = folder, every, keep_every
        self._seen = self._signal = 0
        self._handlers: dict[int, Any] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._all_reduce = CpuAllReduce()
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.getsignal(number) for number in SIGNALS}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen = trainer.global_step
        skip_sigterm_broadcast(trainer)
        for number in self._handlers:
            signal.signal(number, self._notice)

    def _notice(self, number: int, frame: FrameType | None) -> None:
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        self._signal = number
        print("Stopping after this step.", file=sys.stderr)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        step, schedule = trainer.global_step, cast(DecoderModule, pl_module).schedule
        if step == self._seen:
            return
        self._seen, stop = step, self._all_reduce.max(self._signal)
        if schedule.name == "stable_decay" and step == schedule.decay_start(trainer.max_steps):
            _save(trainer, self.folder / BEFORE_DECAY)
        if self.keep_every and step % self.keep_every == 0:
            _save(trainer, self.folder / LAST.with_name(f"kept-{step}.ckpt"))
        if stop or (self.every and step % self.every == 0):
            _save(trainer, self.folder / LAST)
        if stop:
            raise InterruptedRun(stop, step, self.folder)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        stoppers = trainer.early_stopping_callbacks
        stopped = any(one.stopping_reason != EarlyStoppingReason.NOT_STOPPED for one in stoppers)
        _save(trainer, self.folder / LAST, stopped)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.max_steps == 0:  # Training never began.
            _save(trainer, self.folder / LAST)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")


def _save(trainer: Trainer, path: Path, stopped_early: bool = False) -> None:
    checkpoint = dump_checkpoint(trainer)
    checkpoint[KEY]["stopped_early"] = stopped_early
    with raising_on_all_ranks():
        trainer.strategy.save_checkpoint(checkpoint, path)
