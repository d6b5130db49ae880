"""The settings that an experiment takes over from a checkpoint or a pretrained MODEL."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attention import require
from lightning_modules.checkpoints.format import BEFORE_DECAY, KEY, LAST, find_checkpoint, read_checkpoint
from lightning_modules.checkpoints.loading import StoredModel, open_model
from lightning_modules.settings.assignments import Assignment, assignments_of, last_values
from lightning_modules.settings.conversion import SOURCE, for_conversion

DEFAULT_CLASSES = {"model": "LanguageModel", "data": "Corpus"}
TRAINER_KEYS = ("max_steps", "gradient_clip_val", "gradient_clip_algorithm", "precision")
RULED = ("model.shape.head_dim", "model.shape.ffn_width", "model.attention.", "model.document_mask")


@dataclass(frozen=True)
class Inheritance:
    """The given assignments after the stored ones.

    Attributes:
        owner: The name of the checkpoint or MODEL.
    """

    assignments: list[Assignment]
    model: StoredModel | None = None
    owner: str = ""


def inherit(given: list[Assignment], command: str) -> Inheritance:
    last = last_values(given)
    checkpoint = _checkpoint(last, command)
    require(
        command != "fit" or not (last.get(SOURCE) and last.get("model.pretrained")),
        "A conversion starts from the MODEL that it converts. Leave `model.pretrained` out.",
    )
    if (
        source := last.get(SOURCE)
        if command == "fit" or not (checkpoint or last.get("model.pretrained"))
        else None
    ):
        given = for_conversion(given, open_model(str(source)), str(source))
    if not (checkpoint or last.get("model.pretrained")):
        return Inheritance(given)

    reference = str(checkpoint or last["model.pretrained"])
    model = open_model(reference)
    architecture = model.architecture.resolved().to_dict()
    del architecture["vocab_size"]
    before = assignments_of(_run_settings(checkpoint, last, command), reference) if checkpoint else []
    before += assignments_of({"model": architecture | {"document_mask": model.document_mask}}, reference)
    # A None that leaves its value to a rule, as in another run's config, leaves it to the stored model.
    stored = {one.key for one in before if one.key.startswith(RULED)}
    given = [one for one in given if one.key not in stored or last_values([one])[one.key] is not None]
    after = [Assignment("model.pretrained", checkpoint, reference)] if checkpoint and command != "fit" else []
    return Inheritance(before + given + after, model, reference)


def _checkpoint(last: dict[str, Any], command: str) -> str | None:
    """`--ckpt_path`, or for an evaluation the run in `--run_dir`."""
    named, folder, pretrained = last.get("ckpt_path"), last.get("run_dir"), last.get("model.pretrained")
    in_folder = (
        command != "fit"
        and folder
        and any(Path(folder, name).expanduser().exists() for name in (LAST, BEFORE_DECAY))
    )
    if not named and not in_folder:
        return None
    # A run's own config names the MODEL or checkpoint that it started from, which is not the one to score.
    if in_folder and named == _config(folder).get("ckpt_path"):
        named = None
    checkpoint = str(named or folder)
    if pretrained in (None, checkpoint, _config(checkpoint).get("model", {}).get("pretrained")):
        return checkpoint
    require(not named, "Give either `ckpt_path` or `model.pretrained`, not both.")
    return None


def _run_settings(checkpoint: str, last: dict[str, Any], command: str) -> dict[str, Any]:
    config = _config(checkpoint)
    settings = {"seed_everything": config.get("seed_everything", 0)}
    for section, default in DEFAULT_CLASSES.items():
        stored = config.get(section, {}).get("class_path", default)
        chosen = last.get(f"{section}.class_path")
        # Importing a class runs its module, which only the user may ask for.
        require(
            chosen or "." not in stored, f"{checkpoint} was trained with {stored}. Pass --{section}={stored}."
        )
        if chosen in (None, stored):
            settings[section] = config.get(section, {})
    if command != "fit" and "data.source" in last and "limit" in settings.get("data", {}):
        settings["data"] = settings["data"] | {"limit": None}  # It was the size of another file's sample.
    if command != "fit" and "data.source" in last and "weights" in settings.get("data", {}):
        settings["data"] = settings["data"] | {"weights": None}
    if command == "fit":
        # Classes from elsewhere than torch must be named again, for the same reason.
        classes = {key: config.get(key) or {} for key in ("optimizer", "lr_scheduler")}
        settings |= {
            key: one for key, one in classes.items() if one.get("class_path", "").startswith("torch.optim.")
        }
        settings["trainer"] = {
            key: value for key, value in config.get("trainer", {}).items() if key in TRAINER_KEYS
        }
    return settings


def _config(checkpoint: Any) -> dict[str, Any]:
    return dict(read_checkpoint(find_checkpoint(checkpoint))[KEY]["config"])
