"""Decides where a `fit` starts, and refuses to continue a run under other settings."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from attention import ConfigError, require
from datamodules import Corpus
from datamodules.io.atomic import staged
from datamodules.progress import say
from decoder.construction import depends_on_constructor
from lightning_modules.checkpoints.format import (
    BEFORE_DECAY,
    KEY,
    Checkpoint,
    find_checkpoint,
    read_checkpoint,
)
from lightning_modules.checkpoints.plugin_copy import copy_hint, has_changed, require_plugin
from lightning_modules.checkpoints.settings import refuse_conflicts
from lightning_modules.checkpoints.sharded import make_replaceable
from lightning_modules.experiment.experiment import Experiment
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.state import state_of
from lightning_modules.settings.config import completed

# These change how the work is done or where its inputs lie, and not its result.
FREE = (
    "model.kernel",
    "model.compile",
    "model.activation_checkpointing",
    "data.num_workers",
    "data.cache_dir",
)
PATHS = ("data.source", "data.validation", "data.train")
FIXED_OF_TRAINER = ("max_steps", "precision", "gradient_clip_val", "gradient_clip_algorithm")
REMEDY = "Restore that, or start a new run in another `run_dir`."


@dataclass(frozen=True)
class Start:
    """Where a run starts.

    Attributes:
        checkpoint: None for a new run.
        data: The fingerprint of the tokens that the checkpoint was trained on.
        finished: The folder already holds this run's result.
        stopped_early: `EarlyStopping` ended the run at this checkpoint.
        check_skipped: Some of the steps so far were taken with `skip_check`.
        extended: The checkpoint is of a run with fewer steps.
    """

    checkpoint: Path | None = None
    step: int = 0
    data: str | None = None
    finished: bool = False
    stopped_early: bool = False
    check_skipped: bool = False
    extended: bool = False


def find_start(experiment: Experiment, folder: RunFolder) -> Start:
    settings, named = experiment.settings, experiment.settings["ckpt_path"]
    own = next((path for path in (folder.checkpoint, folder.path / BEFORE_DECAY) if path.exists()), None)
    path = own or (named and find_checkpoint(named))
    if not path:
        return _without_checkpoint(experiment, folder)
    checkpoint = read_checkpoint(path)
    stored = checkpoint[KEY]
    require(
        # A run that began from `named` has moved on to its own checkpoints.
        not named or named == stored["config"].get("ckpt_path") or find_checkpoint(named).samefile(path),
        f"{folder.path} holds a run of its own, which `ckpt_path` would overwrite. Choose another `run_dir`.",
    )
    require(
        "optimizer_states" in checkpoint,
        f"{path} holds weights only, so its run cannot continue. Start from them with `model.pretrained`.",
    )
    _require_same_code(experiment, stored, path)
    if stored["architecture"]["attention"]["name"] == experiment.attention:
        require_plugin(
            experiment.attention, stored["plugin"], path
        )  # One name may be built in, or a plugin's.
    _require_same_first_weights(experiment, stored, path)
    given, earlier = _fixed(settings), _as_of_today(_fixed(stored["config"]), experiment)
    steps = given["trainer.max_steps"]
    extended = steps > earlier.get("trainer.max_steps", steps)
    if extended:
        del given["trainer.max_steps"]
    refuse_conflicts(given, earlier, str(path), REMEDY, experiment.config.origins)
    if extended:
        path, checkpoint = _before_decay(experiment, path, checkpoint)
    # An extension that is under way has put the shorter run's summary aside.
    finished = bool(own) and not extended and state_of(folder).has_result
    stopped_early = not extended and stored.get("stopped_early", False)
    return Start(
        path,
        checkpoint["global_step"],
        stored["data"],
        finished,
        stopped_early,
        stored.get("check_skipped", False),
        extended,
    )


def require_same_data(experiment: Experiment, start: Start) -> None:
    data = experiment.model.data
    if start.data in (None, data.fingerprint()):
        return
    require(
        isinstance(data, Corpus) and start.data == data.released_fingerprint(),
        f"The text of `data.source` or `data.validation` is not that of {start.checkpoint}. {REMEDY}",
    )
    rank_zero_only(say)(
        f"Warning: an earlier attnlab wrote {start.checkpoint}, and opened documents with the end of text. "
        "They now open with the model's own prefix, such as BOS, so the run's earlier losses are not "
        "comparable. `validate` scores it again."
    )


def set_aside_shorter_run(folder: RunFolder, start: Start) -> None:
    """Keep what an extension would overwrite, under names that end in its number of steps."""
    steps = read_checkpoint(folder.checkpoint)["global_step"] if folder.checkpoint.exists() else 0
    with suppress(ConfigError, FileNotFoundError):  # A damaged summary is written again at the end.
        steps = folder.read_summary().get("steps", steps)
        if folder.metrics.exists():
            shutil.copy(folder.metrics, folder.path / f"metrics-{steps}.csv")
        folder.summary.replace(folder.path / f"summary-{steps}.json")
    if start.checkpoint and folder.checkpoint.exists() and steps > start.step:
        # Copies, so that the folder has a last checkpoint at every moment.
        _copy(folder.checkpoint, folder.checkpoint.with_name(f"step-{steps}.ckpt"))
        _copy(start.checkpoint, folder.checkpoint)
    elif start.extended and start.checkpoint == folder.checkpoint:
        if (folder.path / f"summary-{steps}.json").exists():
            _copy(folder.checkpoint, folder.checkpoint.with_name(f"step-{steps}.ckpt"))
        # The longer run's decay may begin at this very step, and it saves only after later ones.
        _copy(folder.checkpoint, folder.path / BEFORE_DECAY)


def branch_from(shorter: RunFolder, experiment: Experiment, folder: RunFolder) -> bool:
    """Give a new folder the checkpoint from which `fit` would extend a shorter run, if that has one.

    The shorter run stays as it is.
    """
    own = next((path for path in (shorter.checkpoint, shorter.path / BEFORE_DECAY) if path.exists()), None)
    if own is None or folder.holds_training() or experiment.settings["lr_scheduler"]:
        return False
    try:
        source, _ = _before_decay(experiment, own, read_checkpoint(own))
    except ConfigError:  # Training from the start gives the same result.
        return False
    # The checkpoint goes first, since it marks the log as a run's and not the user's.
    with staged(folder.path / BEFORE_DECAY) as partial:
        (shutil.copytree if source.is_dir() else shutil.copy)(source, partial)
    if shorter.metrics.exists():
        shutil.copy(shorter.metrics, folder.metrics)
    return True


def _copy(checkpoint: Path, target: Path) -> None:
    for path in (checkpoint, target):
        make_replaceable(path)
    with staged(target) as partial:
        shutil.copy(checkpoint, partial, follow_symlinks=False)


def _before_decay(experiment: Experiment, path: Path, checkpoint: Checkpoint) -> tuple[Path, Checkpoint]:
    """The latest checkpoint that a longer run would have passed through too."""
    schedule, steps = experiment.model.schedule, checkpoint[KEY]["config"]["trainer"]["max_steps"]
    require(
        schedule.name == "stable_decay",
        f"`trainer.max_steps` was {steps}, and a cosine schedule cannot be extended: "
        f"every rate depends on it. {REMEDY}",
    )
    if checkpoint["global_step"] <= schedule.decay_start(steps):
        return path, checkpoint
    kept = path.with_name(BEFORE_DECAY.name)
    require(kept.exists(), f"A larger `trainer.max_steps` needs {kept}, which is missing. {REMEDY}")
    return kept, read_checkpoint(kept)


def _require_same_code(experiment: Experiment, stored: dict[str, Any], path: Path) -> None:
    earlier = stored["plugin"]
    if experiment.model.origin and has_changed(experiment.attention, earlier):
        raise ConfigError(
            f"The code of the attention {experiment.attention} has changed since {path} was written. "
            f"{REMEDY} {copy_hint(earlier, path)}".strip()
        )


def _require_same_first_weights(experiment: Experiment, stored: dict[str, Any], path: Path) -> None:
    """Only the release that overwrote a constructor's values wrote checkpoints without a `seed`."""
    model = experiment.model
    require(
        "seed" in stored or model.pretrained or not depends_on_constructor(model.architecture),
        f"{path} is from an earlier attnlab, which overwrote the first weights that the constructor of "
        f"{experiment.attention} sets. Start a new run in another `run_dir`.",
    )


def _without_checkpoint(experiment: Experiment, folder: RunFolder) -> Start:
    folder.require_unused_or("steps")
    if not state_of(folder).has_result:
        return Start()
    earlier = folder.read_config()
    require(
        earlier,
        f"{folder.config} is missing or damaged, so the finished run there cannot be compared. {REMEDY}",
    )
    # With no fingerprint to go by, the paths must agree.
    given, stored = (
        _fixed(experiment.settings, FREE),
        _as_of_today(_fixed(earlier or {}, FREE), experiment),
    )
    refuse_conflicts(given, stored, str(folder.config), REMEDY, experiment.config.origins)
    if digest := folder.read_summary().get("plugin_digest"):
        _require_same_code(experiment, {"plugin": {"source": "", "digest": digest}}, folder.summary)
    return Start(finished=True)


def _as_of_today(earlier: dict[str, Any], experiment: Experiment) -> dict[str, Any]:
    """A setting of the network that a run's release did not have yet had its default there."""
    if earlier.get("model.attention.name") != experiment.attention:
        return earlier
    network = ("model.shape.", "model.attention.", "model.teacher", "model.trainable")
    return {
        key: value for key, value in experiment.config.defaults.items() if key.startswith(network)
    } | earlier


def _fixed(settings: dict[str, Any], free: tuple[str, ...] = FREE + PATHS) -> dict[str, Any]:
    classes = {key: settings.get(key) for key in ("optimizer", "lr_scheduler")} if settings else {}
    return classes | {
        key: value
        for key, value in completed(settings).items()
        if key in ("seed_everything", *(f"trainer.{name}" for name in FIXED_OF_TRAINER))
        or (key.startswith(("model.", "data.")) and key not in free)
    }
