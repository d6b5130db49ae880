"""The resolved settings of an experiment, which nothing changes afterwards."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from attention import origin_of, resolve
from attention.plugins.hybrid import is_hybrid
from attention.plugins.recipe import LAYERS, parameters_of
from attention.plugins.registry import is_known
from datamodules.corpus.datamodule import DEFAULT_VOCABULARY
from lightning_modules.checkpoints.arguments import architecture_of
from lightning_modules.checkpoints.settings import flatten
from lightning_modules.optim.optimizer import DEFAULT_LR
from lightning_modules.settings.assignments import DERIVED

# What a learning rate of None meant to the release that stored it so.
FORMAT_1_LR = {"muon": 0.015, "adamw": 0.004}


@dataclass(frozen=True)
class Config:
    """Every setting by its dotted key. What is read from it is a copy.

    Attributes:
        explicit: What was given, and the defaults. A None here may leave its value to a rule.
        derived: The values of those rules, such as `model.shape.head_dim`.
        origins: For each setting that was given, where.
        defaults: What each would be if nothing were given.
    """

    explicit: Mapping[str, Any]
    derived: Mapping[str, Any]
    origins: Mapping[str, str]
    defaults: Mapping[str, Any]

    def __getitem__(self, key: str) -> Any:
        return deepcopy(self.derived.get(key, self.explicit[key]))

    def nested(self, derived: bool = True) -> dict[str, Any]:
        """As in `config.yaml`, or with None for each derived value."""
        if not derived:
            return nest(deepcopy(dict(self.explicit)))
        return nest({key: self[key] for key in self.explicit}) | {DERIVED: dict(self.derived)}


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """`{"a.b": 1}` to `{"a": {"b": 1}}`."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, leaf = key.split(".")
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
        level[leaf] = value
    return nested


def derive(settings: Mapping[str, Any], rates: Mapping[str, float] = DEFAULT_LR) -> dict[str, Any]:
    """The value of each None among these nested settings that stands for a rule, by dotted key.

    A seed of None stays, since it means `seed_everything`. So do the settings that the machine decides.
    """
    model, data = settings.get("model", {}), settings.get("data", {})
    optimizer = model.get("optimizer", {}).get("name")
    values: dict[str, Any] = {"model.document_mask": True, "model.optimizer.lr": rates.get(optimizer)}
    if "shape" in model:
        built_in = _is_built_in(model["attention"])
        architecture = architecture_of(model["attention"] if built_in else None, model["shape"], {}, None)
        values |= flatten(architecture.resolved().to_dict(), "model.")
    if (
        "class_path" not in data
        and not data.get("tokenizer")
        and not any(map(model.get, ("pretrained", "teacher", "source")))
    ):
        values["data.vocab_size"] = DEFAULT_VOCABULARY
    flat = flatten(settings)
    return {
        key: value for key, value in values.items() if value is not None and flat.get(key, "absent") is None
    }


def completed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config by dotted key, with the derived values that a released one lacks."""
    flat = flatten({key: value for key, value in settings.items() if key != DERIVED})
    model = settings.get("model", {})
    if is_hybrid(model.get("attention", {}).get("name", "")):
        # A config keeps a hybrid's entries as they were given, since they are one value.
        flat[f"model.attention.{LAYERS}"] = [
            architecture_of(entry, model["shape"], {}, None).resolved().attention.to_dict()
            if _is_built_in(entry)
            else entry
            for entry in model["attention"][LAYERS]
        ]
    return flat if DERIVED in settings else flat | derive(settings, FORMAT_1_LR)


def _is_built_in(attention: Mapping[str, Any]) -> bool:
    """A stored config may name a plugin that is not loaded, or that has a built-in attention's name."""
    if not is_known(name := attention["name"]) or origin_of(name) is not None:
        return False
    return attention.keys() - {"name"} <= parameters_of(resolve(name)[1]).keys()
