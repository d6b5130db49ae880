"""The settings that an experiment takes over from a checkpoint or a pretrained MODEL."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attention import require
from lightning_modules import trainer
from lightning_modules.checkpoints.format import BEFORE_DECAY, KEY, LAST, find_checkpoint, read_checkpoint
from lightning_modules.models import StoredModel, open_model
from lightning_modules.settings.assignments import Assignment, last_values, stored_assignments
from lightning_modules.settings.conversion import SOURCE, for_conversion
from lightning_modules.settings.plain import as_list, flatten
from lightning_modules.settings.run_text import with_run_text

PRETRAINED = "model.pretrained"
DEFAULT_CLASSES = {"model": "LanguageModel", "data": "Corpus"}
EVALUATIONS = ("validate", "test", "predict")
# These define no experiment, and are not of one machine.
KEPT_BY_A_BRANCH = (
    *("trainer.log_every_n_steps", "trainer.val_check_interval", "trainer.accumulate_grad_batches"),
    *("micro_batch_size", "checkpoint_every", "keep_every", "sample_prompts", "sample_tokens", "wandb"),
)
RULED = (
    "model.shape.head_dim",
    "model.shape.ffn_width",
    "model.attention.",
    "model.document_mask",
    "model.init",
)


@dataclass(frozen=True)
class Inheritance:
    """The given assignments after the stored ones.

    Attributes:
        own_text: The validation text is to be the one that the stored model's run held out.
    """

    assignments: list[Assignment]
    model: StoredModel | None = None
    own_text: bool = False


def inherit(given: list[Assignment], command: str) -> Inheritance:
    last, scoring = last_values(given), command in EVALUATIONS
    if branch := command == "fit" and last.get("branch_from"):
        require(not last.get("ckpt_path"), "Give either `branch_from` or `ckpt_path`, not both.")
        # The weights of a mixture belong to its sources.
        given = [Assignment("data.weights", None, "a branch on other text")] * ("data.source" in last) + given
    checkpoint = branch_point(branch, last.get("run_dir")) if branch else _checkpoint(last, command)
    reference = checkpoint or last.get(PRETRAINED)
    require(
        command != "fit" or not (last.get(SOURCE) and last.get(PRETRAINED)),
        "A conversion starts from the MODEL that it converts. Leave `model.pretrained` out.",
    )
    if (source := last.get(SOURCE)) and (command == "fit" or not reference):
        given = for_conversion(given, original := open_model(str(source)), str(source))
        given, own_text = with_run_text(given, original, str(source), scoring)
        if not reference:
            return Inheritance(given, own_text=own_text)
    if not reference:
        return Inheritance(given)

    model, reference = open_model(str(reference)), str(reference)
    # A run on questions or on recall has no text to fall back on.
    on_its_own = scoring and "class_path" in model.config.get("data", {}) and not _names_data(last)
    before = _run_settings(model, reference, last, command) if checkpoint or on_its_own else []
    if branch:
        own = {key: value for key, value in flatten(model.config).items() if key in KEPT_BY_A_BRANCH}
        before += stored_assignments(own, reference)
    network = model.architecture.resolved().to_dict() | {"document_mask": model.document_mask}
    del network["vocab_size"]
    before += stored_assignments({"model": network}, reference)
    # A None that leaves its value to a rule, as in another run's config, leaves it to the stored model.
    stored = {one.key for one in before if one.key.startswith(RULED)}
    given = [one for one in given if one.key not in stored or last_values([one])[one.key] is not None]
    if checkpoint and command == "fit":
        return Inheritance(before + given, model)
    given, own_text = with_run_text(given, model, reference, scoring)
    return Inheritance([*before, *given, Assignment(PRETRAINED, reference, reference)], model, own_text)


def branch_point(parent: object, folder: object) -> str:
    """A branch that has a checkpoint of its own no longer needs its parent."""
    begun = folder and any(Path(str(folder), name).expanduser().exists() for name in (LAST, BEFORE_DECAY))
    find_checkpoint(str(folder if begun else parent))
    require(
        not begun or _config(folder).get("branch_from") == str(parent),
        f"{folder} holds a run of its own, which `branch_from` would overwrite. Choose another `run_dir`.",
    )
    return str(folder if begun else parent)


def _names_data(last: dict[str, Any]) -> bool:
    return any(last.get(f"data.{key}") for key in ("class_path", "source", "validation"))


def _checkpoint(last: dict[str, Any], command: str) -> str | None:
    """`--ckpt_path`, or for an evaluation the run in `--run_dir`."""
    named, folder, pretrained = last.get("ckpt_path"), last.get("run_dir"), last.get(PRETRAINED)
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


def _run_settings(model: StoredModel, reference: str, last: dict[str, Any], command: str) -> list[Assignment]:
    """All but the attention, whose stored name could be that of a file."""
    config = model.config
    settings = {"seed_everything": config.get("seed_everything", 0)}
    for section, default in DEFAULT_CLASSES.items():
        if last.get(f"{section}.class_path") in (None, config.get(section, {}).get("class_path", default)):
            settings[section] = dict(config.get(section, {}))
    if command != "fit" and "data.source" in last and "limit" in settings.get("data", {}):
        settings["data"]["limit"] = None  # It was the size of another file's sample.
    if command == "fit":
        stored = config.get("trainer", {})
        settings |= {key: config[key] for key in ("optimizer", "lr_scheduler") if config.get(key)}
        settings["trainer"] = {
            key: value
            for key, value in stored.items()
            if key not in trainer.ROLES
            if not isinstance(value, dict | list)
        }
        stoppers = [
            one for one in as_list(stored.get("callbacks")) if one["class_path"].endswith(".EarlyStopping")
        ]
        if stoppers and not any(key.startswith("trainer.callbacks") for key in last):
            settings["trainer"] |= {"callbacks": stoppers, "val_check_interval": stored["val_check_interval"]}
    return [
        one for one in stored_assignments(settings, reference) if not one.key.startswith("model.attention")
    ]


def _config(checkpoint: Any) -> dict[str, Any]:
    return dict(read_checkpoint(find_checkpoint(checkpoint))[KEY]["config"])
