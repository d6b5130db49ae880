"""Decides where a `fit` starts, and refuses to continue a run under other settings."""

import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from attention import ConfigError, require
from datamodules.io.atomic import staged
from lightning_modules.checkpoints.format import (
    BEFORE_DECAY,
    KEY,
    Checkpoint,
    find_checkpoint,
    read_checkpoint,
)
from lightning_modules.checkpoints.plugin_copy import copy_hint, require_plugin
from lightning_modules.checkpoints.settings import Conflict
from lightning_modules.checkpoints.sharded import make_replaceable
from lightning_modules.experiment.branching import parent_of
from lightning_modules.experiment.experiment import Experiment
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.state import state_of
from lightning_modules.migrations.experiments import has_other_first_weights, recognised
from lightning_modules.records.record import (
    BASE_WEIGHTS,
    HELD_OUT,
    PARENT,
    PLUGIN,
    PRECISION,
    STEPS,
    TEACHER,
    TOKENIZER,
    TOKENS,
    TRAINING_TEXT,
    Record,
)

REMEDY = "Restore that, or start a new run in another `run_dir`."
INPUTS_IN_WORDS = {
    BASE_WEIGHTS: "The weights of the MODEL that it starts from are not those that {} started from.",
    PARENT: "{} is of a branch, and continues with the `branch_from` that it began with.",
    TEACHER: "{} was trained with another teacher, or that one's weights have changed.",
} | dict.fromkeys(
    (TOKENS, TRAINING_TEXT, HELD_OUT, TOKENIZER),
    "The text of `data.source` or `data.validation`, its split or its tokenizer is not that of {}.",
)


@dataclass(frozen=True)
class Start:
    """Where a run starts.

    Attributes:
        checkpoint: None for a new run.
        finished: The folder already holds this run's result.
        stopped_early: `EarlyStopping` ended the run at this checkpoint.
        extended: The checkpoint is of a run with fewer steps.
        branching: It is of the parent of this run.
    """

    checkpoint: Path | None = None
    step: int = 0
    finished: bool = False
    stopped_early: bool = False
    extended: bool = False
    branching: bool = False


def keep_precision(experiment: Experiment, folder: RunFolder) -> None:
    """A run that left its precision to the machine goes on with the one that it began in."""
    earlier = folder.read_config() if folder.holds_training() else None
    if not earlier or experiment.config[PRECISION] or earlier["trainer"]["precision"]:
        return
    if (record := folder.read_record()) and record.settings[PRECISION] in ("32-true", "bf16-mixed"):
        experiment.precision = experiment.trainer_settings["precision"] = record.settings[PRECISION]


def find_start(experiment: Experiment, folder: RunFolder, wanted: Record) -> Start:
    """If `wanted` has no inputs yet, those are not compared."""
    named, own = experiment.run.ckpt_path, _latest(folder)
    path = own or (named and find_checkpoint(named))
    if not path:
        start = _without_checkpoint(experiment, folder, wanted)
        if start.finished or not experiment.run.branch_from:
            return start
        return Start(parent_of(experiment, wanted), experiment.model.first_step, branching=True)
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
    require(
        not has_other_first_weights(stored, experiment.model),
        f"{path} is from an earlier attnlab, which overwrote the first weights that the constructor of "
        f"{experiment.attention} sets. Start a new run in another `run_dir`.",
    )
    same_name = stored["architecture"]["attention"]["name"] == experiment.attention
    if same_name and not (stored["plugin"] and experiment.model.origin):
        # One name may be built in for one side, and a plugin's for the other.
        require_plugin(experiment.attention, stored["plugin"], path)
    earlier = (own and folder.read_record()) or _record_in(stored, wanted)
    extended = wanted.settings[STEPS] > earlier.settings[STEPS]
    hint = copy_hint(stored["plugin"], path) if stored["plugin"] and earlier.code != wanted.code else ""
    _require_same(experiment, wanted, earlier, path, [STEPS] * extended, hint)
    if extended:
        path, checkpoint = _before_decay(experiment, path, checkpoint)
    # An extension that is under way has put the shorter run's summary aside.
    if finished := bool(own) and not extended and state_of(folder).has_result:
        _require_answers(earlier, wanted, folder)
    stopped_early = not extended and stored.get("stopped_early", False)
    return Start(path, checkpoint["global_step"], finished, stopped_early, extended)


def _record_in(stored: dict[str, Any], wanted: Record) -> Record:
    """A Trainer of the user's own wrote no settings. Its module compares the network as it loads them."""
    if stored["record"]:
        return Record(**stored["record"])
    code = {PLUGIN: stored["plugin"]["digest"]} if stored["plugin"] else {}
    return replace(wanted, code=wanted.code | code, inputs=wanted.inputs | {TOKENS: stored["data"]})


def _require_same(
    experiment: Experiment, wanted: Record, earlier: Record, owner: Path, ignoring: list[str], hint: str = ""
) -> None:
    earlier = earlier.with_defaults(experiment.config.parser.default_values, wanted)
    earlier = recognised(earlier if wanted.inputs else replace(earlier, inputs={}), wanted, experiment.model)
    keys = earlier.differences(wanted, ignoring)
    if settings := [key for key in keys if key in wanted.settings | earlier.settings]:
        # The arguments of another attention only follow from its name.
        named = [key for key in settings if key in wanted.settings and key in earlier.settings] or settings
        values = {key: (wanted.settings.get(key), earlier.settings.get(key)) for key in named}
        raise Conflict(values, str(owner), REMEDY, experiment.config.origins)
    for key in keys:
        code = f"code of the attention {experiment.attention}" if key == PLUGIN else key
        changed = INPUTS_IN_WORDS.get(key, f"The {code} has changed since {{}} was written.")
        raise ConfigError(f"{changed.replace('{}', str(owner))} {REMEDY} {hint * (key == PLUGIN)}".strip())


def _require_answers(earlier: Record, wanted: Record, folder: RunFolder) -> None:
    require(
        not (names := earlier.unanswered(wanted)),
        f"{folder.path} is finished, and was not scored on these questions of {', '.join(names)}. "
        "`lightning validate` scores it on them, given the same `qa`.",
    )


def _latest(folder: RunFolder) -> Path | None:
    return next((path for path in (folder.checkpoint, folder.path / BEFORE_DECAY) if path.exists()), None)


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


def extend_from(shorter: RunFolder, experiment: Experiment, folder: RunFolder) -> bool:
    """Give a new folder the checkpoint from which `fit` would extend a shorter run, if that has one.

    The shorter run stays as it is.
    """
    own = _latest(shorter)
    if own is None or folder.holds_training() or experiment.config["lr_scheduler"]:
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


def _without_checkpoint(experiment: Experiment, folder: RunFolder, wanted: Record) -> Start:
    folder.require_unused_or("steps")
    if not state_of(folder).has_result:
        return Start()
    if (earlier := folder.read_record()) is None:
        raise ConfigError(
            f"{folder.config} is missing or damaged, so the finished run there cannot be compared. {REMEDY}"
        )
    _require_same(experiment, wanted, earlier, folder.summary, [])
    _require_answers(earlier, wanted, folder)
    return Start(finished=True)
