"""Decides where a `fit` starts, and refuses to continue a run under other settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attention import require
from lightning_modules.checkpoint import KEY, find_checkpoint, read_checkpoint
from lightning_modules.experiment.experiment import Experiment
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.settings import flatten, refuse_conflicts

# These change how the work is done or where its inputs lie, and not its result.
FREE = (
    "model.kernel",
    "model.compile",
    "model.activation_checkpointing",
    "data.num_workers",
    "data.cache_dir",
    "data.source",
    "data.validation",
)
FIXED_OF_TRAINER = ("max_steps", "precision", "gradient_clip_val", "gradient_clip_algorithm")
REMEDY = "Restore those settings, or start a new run in another --run_dir."


@dataclass(frozen=True)
class Start:
    """Where a run starts.

    Attributes:
        checkpoint: None for a new run.
        data: The fingerprint of the tokens that the checkpoint was trained on.
        finished: The folder already holds this run's result.
    """

    checkpoint: Path | None = None
    step: int = 0
    data: str | None = None
    finished: bool = False


def find_start(experiment: Experiment, folder: RunFolder) -> Start:
    settings, named = experiment.settings, experiment.settings["ckpt_path"]
    path = folder.checkpoint if folder.checkpoint.exists() else named and find_checkpoint(named)
    if not path:
        return _without_checkpoint(settings, folder)
    checkpoint = read_checkpoint(path)
    stored, step = checkpoint[KEY], checkpoint["global_step"]
    require(
        # A run that began from `named` has moved on to its own checkpoints.
        not named or named == stored["config"].get("ckpt_path") or find_checkpoint(named).samefile(path),
        f"{folder.path} holds a run of its own, which --ckpt_path would overwrite. Choose another --run_dir.",
    )
    refuse_conflicts(_fixed(settings), _fixed(stored["config"]), str(path), REMEDY)
    origin, earlier = experiment.model.origin, stored["plugin"]
    require(
        not (origin and earlier) or origin.digest == earlier["digest"],
        f"The code of the attention {experiment.attention} has changed since {path} was written. "
        "Restore it, or start a new run in another --run_dir.",
    )
    finished = path == folder.checkpoint and folder.summary.exists()
    return Start(path, step, stored["data"], finished)


def require_same_data(experiment: Experiment, start: Start) -> None:
    require(
        start.data in (None, experiment.model.data.fingerprint()),
        f"The text of data.source or data.validation is not what {start.checkpoint} was trained with. "
        "Restore it, or start a new run in another --run_dir.",
    )


def _without_checkpoint(settings: dict[str, Any], folder: RunFolder) -> Start:
    if not folder.summary.exists():
        return Start()
    earlier = folder.read_config()
    require(
        earlier is not None and "steps" in folder.read_summary(),
        f"{folder.path} holds the results of another command. Choose another --run_dir.",
    )
    paths = ("data.source", "data.validation")  # There is no fingerprint to go by.
    refuse_conflicts(_fixed(settings, paths), _fixed(earlier or {}, paths), str(folder.config), REMEDY)
    return Start(finished=True)


def _fixed(settings: dict[str, Any], also: tuple[str, ...] = ()) -> dict[str, Any]:
    return {
        key: value
        for key, value in flatten(settings).items()
        if key in (*also, "seed_everything", *(f"trainer.{name}" for name in FIXED_OF_TRAINER))
        or (key.startswith(("model.", "data.")) and key not in FREE)
    }
