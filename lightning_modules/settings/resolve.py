"""From what was given to a complete config, in one step. The command and Python both come through here."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from types import MappingProxyType
from typing import Any

from lightning.pytorch import LightningDataModule

from attention import Attention, require, resolve
from attention.plugins.registry import class_path
from datamodules import Corpus
from lightning_modules.checkpoints.arguments import architecture_of
from lightning_modules.checkpoints.settings import require_same_weights
from lightning_modules.decoder_module import DecoderModule
from lightning_modules.language_model import LanguageModel
from lightning_modules.settings import choices
from lightning_modules.settings.assignments import Assignment
from lightning_modules.settings.attention_choice import NAME, choose_attention
from lightning_modules.settings.config import Config, derive, nest
from lightning_modules.settings.inheritance import inherit
from lightning_modules.settings.parser import Parser
from lightning_modules.settings.schema import RunSettings, experiment_parser


@dataclass(frozen=True)
class Resolved:
    """A config, with the classes that it names and the parser that can build its other objects."""

    config: Config
    model: type[DecoderModule]
    data: type[LightningDataModule]
    parser: Parser


def resolve_settings(given: Sequence[Assignment], command: str) -> Resolved:
    """Put what was given over a stored model's settings, and those over the defaults."""
    plugins, given = choices.load_plugins(given)
    inherited = inherit(given, command)
    name, pattern, assignments = choose_attention(inherited.assignments)
    assignments = choices.choose_dtype(assignments, inherited.model, command)
    assignments = choices.choose_accumulation(choices.choose_precision(assignments))
    model = choices.choose_class(assignments, "model", LanguageModel, DecoderModule, "lightning_modules")
    data = choices.choose_class(assignments, "data", Corpus, LightningDataModule, "datamodules")
    assignments = [one for one in assignments if one.key not in ("model.class_path", "data.class_path")]

    parser = experiment_parser(command, model, data, Attention if pattern else resolve(name)[1])  # type: ignore[arg-type]
    values: dict[str, Any] = parser.read(assignments) | {"plugin": plugins, NAME: name} | pattern
    for section, chosen in (("model", model), ("data", data)):
        if chosen not in (LanguageModel, Corpus):
            values[f"{section}.class_path"] = _class_path(chosen)
    if values["seed_everything"] is True:  # As LightningCLI reads it.
        values["seed_everything"] = int(os.environ.get("PL_GLOBAL_SEED", 0))
    RunSettings(**{field.name: values[field.name] for field in fields(RunSettings)})

    for key in (
        "run_dir",
        "ckpt_path",
        "model.pretrained",
        "model.teacher",
    ):  # As from an unset variable in a shell script.
        require(values.get(key) != "", f"`{key}` is empty. Name a path, or leave it out.")

    origins = {one.key.removesuffix("+"): one.origin for one in inherited.assignments}
    if (stored := inherited.model) is not None:
        if stored.architecture.window is not None and values.get("model.window", "absent") is None:
            values["model.window"] = [None]  # To the module, None means the stored window.
        wanted = nest(values)["model"]
        sections = (wanted.get("shape", {}), wanted.get("layer_groups", {}), wanted.get("window"))
        architecture = architecture_of(wanted["attention"], *sections, stored.architecture)
        require_same_weights(architecture, stored.architecture, inherited.owner, origins)
    config = Config(*map(MappingProxyType, (values, derive(nest(values)), origins, parser.default_values)))
    return Resolved(config, model, data, parser)


def _class_path(chosen: Any) -> str:
    """attnlab's own classes go by name, so that their modules are free to move."""
    own = chosen.__module__.partition(".")[0] in ("lightning_modules", "datamodules")
    return str(chosen.__name__) if own else class_path(chosen)
