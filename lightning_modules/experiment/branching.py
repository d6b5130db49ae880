"""`branch_from`: a new run that goes on from another's checkpoint, under settings that may differ."""

import shutil
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from attention import require
from datamodules.progress import say
from lightning_modules.checkpoints.format import KEY, find_checkpoint, read_checkpoint
from lightning_modules.checkpoints.settings import Conflict
from lightning_modules.experiment.experiment import Experiment
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.optim.schedule import Schedule
from lightning_modules.records.record import CALLBACKS, STEPS, Record

# The optimizer's state would not fit another value of these.
FIXED = ("model.class_path", "model.trainable", "model.optimizer.name", "optimizer", "lr_scheduler")
REMEDY = "A branch keeps that. To keep only the weights, start from them with `model.pretrained`."


def parent_of(experiment: Experiment, wanted: Record) -> Path:
    """The checkpoint, if this experiment can go on from it."""
    checkpoint = read_checkpoint(path := find_checkpoint(str(experiment.run.branch_from)))
    step, steps = checkpoint["global_step"], wanted.settings[STEPS]
    require(
        "optimizer_states" in checkpoint, f"{path} holds weights only. Start from it with `model.pretrained`."
    )
    require(steps > step, f"{path} is at step {step}, and `trainer.max_steps` counts those too. Give more.")
    theirs = (checkpoint[KEY]["record"] or {}).get("settings", {})
    if values := {
        key: (wanted.settings[key], theirs[key])
        for key in FIXED
        if theirs.get(key, wanted.settings.get(key)) != wanted.settings.get(key)
    }:
        raise Conflict(values, str(path), REMEDY, experiment.config.origins)
    require(
        not theirs.get(CALLBACKS) or any(key.startswith(CALLBACKS) for key in experiment.config.origins),
        f"{path} was trained with callbacks. Give them again, or `{CALLBACKS}=[]` to go on without them.",
    )
    return path


class Branching(Callback):
    """Starts the log with the parent's, and keeps the branch's own rates, which loading would overwrite."""

    def __init__(self, parent: Path) -> None:
        self.parent, self._groups = parent, list[list[dict[str, Any]]]()

    def copy_log(self, folder: RunFolder) -> None:
        if (theirs := RunFolder(self.parent.parent.parent).metrics).exists():
            shutil.copy(theirs, folder.metrics)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._groups = [[dict(group) for group in one.param_groups] for one in trainer.optimizers]

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.lr_scheduler_configs:  # It has the rates in its own state.
            return
        before = trainer.optimizers[0].param_groups[0].get("lr_factor")
        for optimizer, own in zip(trainer.optimizers, self._groups, strict=True):
            for group, settings in zip(optimizer.param_groups, own, strict=True):
                group.clear()
                group.update(settings)
        schedule: Schedule = pl_module.schedule
        now = schedule.factor(trainer.global_step, trainer.max_steps)
        if before is not None and abs(now - before) > 0.25 and trainer.is_global_zero:
            say(f"At the branch, the learning rate jumps from {before:.0%} of its peak to {now:.0%}.")
