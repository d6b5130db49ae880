"""Logs by optimizer step: loss, rate, gradient norm, tokens, speed, a plugin's values, and validation."""

import math
import time
import warnings
from typing import Any, Protocol, cast

import torch
from lightning.fabric.utilities.throughput import get_available_flops
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from datamodules.interface import as_batch
from decoder import Description
from lightning_modules.errors import DivergedError
from lightning_modules.internals import is_accumulating
from lightning_modules.optim.steps import Steps


class Logged(Protocol):
    """What is read from the LightningModule, which itself adds this callback."""

    steps: Steps
    last_rate: float
    scores: dict[str, float]
    description: Description
    compute_dtype: torch.dtype


class TrainingLog(Callback):
    """Speed counts the positions processed on all devices, padding too.

    It leaves out validation, checkpoints, and the first step of a process, which compiles and warms up.

    Attributes:
        latest: The values of the last logged step.
    """

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self._positions, self._seconds = 0, 0.0
        self._logged = (0, 0.0)
        self._started: float | None = None
        self._first_step = self._flops_per_token = 0
        self._device = torch.device("cpu")
        self._peak_flops: float | None = None

    @property
    def speed(self) -> dict[str, float | None]:
        """Tokens per second and MFU of the whole run. MFU is None on hardware of unknown speed."""
        return self._speed(self._positions, self._seconds)

    def _speed(self, positions: int, seconds: float) -> dict[str, float | None]:
        rate = positions / seconds if seconds else None
        mfu = rate * self._flops_per_token / self._peak_flops if rate and self._peak_flops else None
        return {"tokens_per_second": rate, "mfu": mfu}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_step, self._device = trainer.global_step, pl_module.device
        peak = peak_flops(pl_module.device, cast(Logged, pl_module).compute_dtype)
        self._peak_flops = peak and peak * trainer.world_size
        for logger in trainer.loggers if trainer.enable_autolog_hparams else ():
            logger.log_hyperparams(dict(pl_module.hparams))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, index: int
    ) -> None:
        if self._started is None and trainer.global_step > self._first_step:
            self._started = self._now()
        if self._started is not None and (rows := as_batch(batch)):
            self._positions += rows["inputs"].numel() * trainer.world_size

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if is_accumulating(trainer):
            return
        module, step = cast(Logged, pl_module), trainer.global_step
        steps, self._flops_per_token = module.steps, module.description.flops_per_token
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        due = step in (1, trainer.max_steps) or (every and step % every == 0)
        if due or self._device.type == "cpu":
            steps.require_finite(step)
        trainer.callback_metrics["train_loss"] = steps.loss
        if not due:
            return
        self._lap()
        speed = self._speed(self._positions - self._logged[0], self._seconds - self._logged[1])
        self._logged = self._positions, self._seconds
        self.latest = {
            "train_loss": float(steps.loss),
            "lr": module.last_rate,
            "grad_norm": float(steps.gradient_norm),
        } | {name: value for name, value in speed.items() if value is not None}
        write(trainer, self.latest | steps.logged_values())

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pause()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or trainer.state.fn != TrainerFn.FITTING:
            return
        scores = cast(Logged, pl_module).scores
        if not math.isfinite(scores.get("val_loss", 0.0)):
            raise DivergedError("validation loss", trainer.global_step)
        write(trainer, scores)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pause()

    def state_dict(self) -> dict[str, Any]:
        self._pause()  # A checkpoint is about to be written.
        return {"positions": self._positions, "seconds": self._seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._logged = self._positions, self._seconds = state_dict["positions"], state_dict["seconds"]

    def _lap(self) -> None:
        if self._started is not None:
            now = self._now()
            self._seconds, self._started = self._seconds + now - self._started, now

    def _pause(self) -> None:
        self._lap()
        self._started = None

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()


def write(trainer: Trainer, values: dict[str, float]) -> None:
    """Log values at the number of finished optimizer steps, with the tokens trained on."""
    tokens = int(cast(Logged, trainer.lightning_module).steps.tokens)
    for logger in trainer.loggers:
        logger.log_metrics({"tokens": tokens, **values}, step=trainer.global_step)


# In 16 bits, as an H100 SXM. Lightning does not know the name that its driver gives.
H200_FLOPS = 989.4e12


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """What the maker states for one device, if Lightning knows it."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    with warnings.catch_warnings(action="ignore"):
        return (
            H200_FLOPS
            if name == "NVIDIA H200" and dtype.itemsize == 2
            else get_available_flops(device, dtype)
        )
