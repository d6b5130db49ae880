"""From what was given to a complete config, in one step. The command and Python both come through here."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

from lightning.pytorch import LightningDataModule

from attention import Attention, require, resolve
from attention.plugins.registry import class_path
from datamodules import Corpus
from datamodules.batching import global_seed
from datamodules.io.secrets import conceal
from datamodules.roles import Role
from lightning_modules.decoder_module import DecoderModule
from lightning_modules.language_model import LanguageModel
from lightning_modules.settings import choices
from lightning_modules.settings.assignments import Assignment
from lightning_modules.settings.attention_choice import NAME, choose_attention
from lightning_modules.settings.config import Config, role_of
from lightning_modules.settings.inheritance import inherit
from lightning_modules.settings.schema import experiment_parser


def resolve_settings(given: Sequence[Assignment], command: str) -> Config:
    """Put what was given over a stored model's settings, and those over the defaults."""
    plugins, given = choices.load_plugins(given)
    inherited = inherit(given, command)
    name, pattern, assignments = choose_attention(inherited.assignments)
    assignments = choices.choose_dtype(assignments, inherited.model, command)
    assignments = choices.choose_accumulation(choices.choose_precision(assignments))
    model = choices.choose_class(assignments, "model", LanguageModel, DecoderModule, "lightning_modules")
    data = choices.choose_class(assignments, "data", Corpus, LightningDataModule, "datamodules")
    # A stored config is data. It does not say where anything is written.
    assignments = [one for one in assignments if not (one.stored and _is_a_place(one, model, data))]
    origins = {one.key.removesuffix("+"): one.origin for one in [*inherited.assignments, *assignments]}

    parser = experiment_parser(command, model, data, Attention if pattern else resolve(name)[1])  # type: ignore[arg-type]
    values = parser.read(
        [one for one in assignments if one.key not in ("model.class_path", "data.class_path")]
    )
    values |= {"plugin": plugins, NAME: name} | pattern
    for section, chosen in (("model", model), ("data", data)):
        if chosen not in (LanguageModel, Corpus):
            values[f"{section}.class_path"] = _class_path(chosen)
    if values["seed_everything"] is True:  # As LightningCLI reads it.
        values["seed_everything"] = global_seed()
    # As from an unset variable in a shell script.
    for key in ("run_dir", "ckpt_path", "branch_from", "model.pretrained", "model.teacher"):
        require(values.get(key) != "", f"`{key}` is empty. Name a path, or leave it out.")
    stored = inherited.model
    if stored and stored.architecture.window is not None and values.get("model.window", "absent") is None:
        values["model.window"] = [None]  # To the module, None means the stored window.
    return Config(
        MappingProxyType(conceal(values)), MappingProxyType(origins), model, data, parser, inherited.own_text
    )


def _is_a_place(one: Assignment, model: type, data: type) -> bool:
    return role_of(one.key.removesuffix("+"), model, data) is Role.SHOWN and isinstance(one.value, str)


def _class_path(chosen: Any) -> str:
    """attnlab's own classes go by name, so that their modules are free to move."""
    own = chosen.__module__.partition(".")[0] in ("lightning_modules", "datamodules")
    return str(chosen.__name__) if own else class_path(chosen)
