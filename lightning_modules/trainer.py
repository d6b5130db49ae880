"""Lightning's Trainer, with attnlab's defaults and with intervals counted in optimizer steps."""

import os
import warnings
from typing import Any

import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch import callbacks as stock
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.plugins import CheckpointIO

from attention import ConfigError, require
from datamodules.roles import Role
from lightning_modules.callbacks.progress import ProgressLines
from lightning_modules.checkpoints.format import AtomicCheckpointIO
from lightning_modules.distributed.fsdp import FullySharded
from lightning_modules.hardware.devices import best_device, fastest_precision, gpu_has_bf16
from lightning_modules.settings.plain import as_list

DEFAULTS: dict[str, Any] = {
    "max_steps": 200,
    "gradient_clip_val": 1.0,
    "log_every_n_steps": 10,
    "check_val_every_n_epoch": None,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    # Parameters that FSDP gathers in inference mode could not be trained afterwards.
    "inference_mode": False,
}
# Lightning's arguments cannot be annotated, so their roles stand here.
ROLES = dict.fromkeys(
    (
        *("accelerator", "strategy", "devices", "num_nodes", "accumulate_grad_batches", "max_time"),
        *("deterministic", "benchmark", "detect_anomaly"),
    ),
    Role.ROUNDING,
) | dict.fromkeys(
    (
        *("logger", "log_every_n_steps", "val_check_interval", "num_sanity_val_steps", "profiler"),
        *("enable_checkpointing", "enable_progress_bar", "enable_model_summary", "enable_autolog_hparams"),
        *("barebones", "default_root_dir", "model_registry"),
    ),
    Role.SHOWN,
)
# The callbacks and plugins that only watch a run, or save it. Any other may say so by its `role`.
WATCHERS = (
    *(ProgressBar, Checkpoint, stock.ModelSummary, stock.Timer, stock.LearningRateMonitor),
    *(stock.DeviceStatsMonitor, stock.ThroughputMonitor, ClusterEnvironment, CheckpointIO),
)
SHORT_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
# Lightning's others would run, but lose the results in spawned processes or misweigh the gradients.
STRATEGIES = ("auto", "ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false")
EPOCH_SETTINGS = (
    "max_epochs",
    "min_epochs",
    "check_val_every_n_epoch",
    "limit_train_batches",
    "overfit_batches",
)
LEAST = {"accumulate_grad_batches": 1, "num_nodes": 1, "gradient_clip_val": 0, "log_every_n_steps": 0}
LEAST |= {"min_steps": 0, "limit_val_batches": 0, "limit_test_batches": 0, "limit_predict_batches": 0}
# Lightning counts these in micro-batches.
COUNTED_IN_STEPS = ("val_check_interval", "limit_val_batches")
# Warnings about Lightning's own code, or about choices that attnlab makes on purpose.
NEEDLESS_WARNINGS = (
    r".*isinstance\(treespec, LeafSpec\)",
    "You have overridden `transfer_batch_to_device`",
    # A block's memory may be a view. It is only read, and the block's hook also hangs on its first output.
    r"FSDP2-wrapped module \(.*Block\) returned a view tensor",
)


def ignore_needless_warnings() -> None:
    for pattern in NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", pattern)


def make_trainer(
    sharded_checkpoints: bool = False, fsdp_reduce_once: bool = False, **settings: Any
) -> Trainer:
    """Takes the arguments of `lightning.Trainer`.

    `val_check_interval` counts optimizer steps and `limit_val_batches` whole batches, so that neither
    depends on the accumulation. Precision is bf16-mixed on a GPU that has it, and fp32 elsewhere;
    `auto` also takes bf16 on a CPU that has instructions for it. The strategy `fsdp` is FSDP2, and the
    first two arguments apply to it alone.
    """
    ignore_needless_warnings()
    settings = DEFAULTS | settings
    _check(settings)
    accumulation = settings.get("accumulate_grad_batches", 1)
    for name in COUNTED_IN_STEPS:
        if isinstance(settings.get(name), int):
            settings[name] *= accumulation

    if settings.get("accelerator", "auto") == "auto":
        settings["accelerator"] = best_device()
    precision = settings.get("precision")
    if precision == "auto" or (precision is None and settings["accelerator"] in ("cuda", "gpu")):
        settings["precision"] = fastest_precision(settings["accelerator"])

    strategy = settings.get("strategy", "auto")
    if str(strategy).lower() in ("fsdp", "fsdp2"):
        settings["strategy"] = FullySharded(sharded_checkpoints, fsdp_reduce_once)
    elif isinstance(strategy, str):
        require(
            strategy.lower() in STRATEGIES,
            f"`trainer.strategy={strategy}` is an invalid strategy here. Choose from: auto, ddp, fsdp.",
        )

    plugins = settings["plugins"] = as_list(settings.get("plugins"))
    if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
        plugins.append(AtomicCheckpointIO())
    if not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        plugins += cluster_environment()
    callbacks = settings["callbacks"] = as_list(settings.get("callbacks"))
    if settings.get("enable_progress_bar") is not False and not any(
        isinstance(c, ProgressBar) for c in callbacks
    ):
        callbacks.append(ProgressLines())
    # Lightning's default ModelCheckpoint waits for the end of an epoch.
    settings["enable_checkpointing"] = any(isinstance(callback, Checkpoint) for callback in callbacks)
    try:
        return Trainer(**settings)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise ConfigError(f"The trainer's settings cannot work: {error}") from error


def precision_of(given: Any, accelerator: Any) -> str:
    """What a Trainer will take. For a GPU on another machine, that is bf16."""
    if given:
        return SHORT_PRECISIONS.get(str(given), str(given))
    elsewhere = accelerator in ("cuda", "gpu") and not torch.cuda.is_available()
    return "bf16-mixed" if elsewhere or (accelerator != "cpu" and gpu_has_bf16()) else "32-true"


def _check(settings: dict[str, Any]) -> None:
    """Lightning takes these values, and then trains wrongly or not at all."""
    for name in EPOCH_SETTINGS:
        require(
            settings.get(name) is None or (name in ("min_epochs", "overfit_batches") and not settings[name]),
            f"`trainer.{name}` does not apply: batches run on without epochs. "
            "Use `trainer.max_steps` and `trainer.val_check_interval`.",
        )
    for name, least in LEAST.items():
        value = settings.get(name)
        require(value is None or value >= least, f"`trainer.{name}` must be at least {least}, not {value}.")
    interval = settings.get("val_check_interval")
    require(
        not isinstance(interval, int | float) or (isinstance(interval, int) and interval > 0),
        f"`trainer.val_check_interval` is a whole number of steps, not {interval}.",
    )


def cluster_environment() -> list[Any]:
    """Under SLURM, where Lightning's own choice would requeue on a signal without waiting for a save.

    It would also take an allocation of one task for a launch of one rank, whatever devices are asked for.
    """
    if TorchElasticEnvironment.detect() or not SLURMEnvironment.detect():
        return []
    return [
        LightningEnvironment() if os.environ["SLURM_NTASKS"] == "1" else SLURMEnvironment(auto_requeue=False)
    ]
