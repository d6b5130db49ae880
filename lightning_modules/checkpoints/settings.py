"""Compares settings with those that a checkpoint or a pretrained model has stored."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from attention import ConfigError, Recipe, origin_of, resolve
from attention.plugins.hybrid import is_hybrid
from attention.plugins.recipe import LAYERS, parameters_of
from attention.plugins.registry import is_known
from decoder import Architecture, Shape
from decoder.description import weight_shapes
from lightning_modules.settings.plain import flatten

# These change what a network computes, and leave the meaning of its weights as it is.
WEIGHTLESS = ("model.window", "model.shape.rope_", "model.shape.norm_eps", "model.init")


class Conflict(ConfigError):
    """Settings that were given one value, and have another where they are stored.

    Args:
        values: The given and the stored value of each.
        owner: Where the stored values come from.
        origins: Where each given value comes from. One that is not listed is a default.
    """

    def __init__(
        self,
        values: Mapping[str, tuple[Any, Any]],
        owner: str,
        remedy: str,
        origins: Mapping[str, str] | None = None,
    ) -> None:
        def source(key: str) -> str:
            return "as given" if origins is None else f"in {origins[key]}" if key in origins else "by default"

        sentences = [
            f"`{key.removesuffix('.name')}` is {json.dumps(given, ensure_ascii=False)} {source(key)}, "
            f"but {json.dumps(stored, ensure_ascii=False)} in {owner}."
            for key, (given, stored) in values.items()
        ]
        super().__init__(" ".join([*sentences, remedy]))
        self.parts = values, owner, remedy


def refuse_conflicts(given: Mapping[str, Any], stored: Mapping[str, Any], owner: str, remedy: str) -> None:
    """Raise if a flat setting that both sides know has two values."""
    if values := {key: (one, stored[key]) for key, one in given.items() if stored.get(key, one) != one}:
        raise Conflict(values, owner, remedy)


def require_same_weights(wanted: Architecture, stored: Architecture, owner: str) -> None:
    """Refuse an architecture that the stored weights were not trained for."""
    remedy = "Trained weights cannot take another architecture: remove the setting, or give it their value."
    # Before resolving, so that sizes which only follow from a conflict are not named.
    fixed = {key: value for key, value in _fixed(wanted).items() if value is not None}
    refuse_conflicts(fixed, _fixed(stored.resolved()), owner, remedy)
    refuse_conflicts(_fixed(wanted.resolved()), _fixed(stored.resolved()), owner, remedy)
    # A plugin's argument may do nothing but set the first weights, and would then be ignored.
    if wanted.attention != stored.attention and (
        origin_of(stored.attention.name) or weight_shapes(wanted) != weight_shapes(stored)
    ):
        given, kept = (
            flatten(a.resolved().attention.arguments, "model.attention.") for a in (wanted, stored)
        )
        refuse_conflicts(given, kept, owner, remedy)


def _fixed(architecture: Architecture) -> dict[str, Any]:
    settings = architecture.to_dict() | {"attention": {"name": architecture.attention.name}}
    return {
        key: value for key, value in flatten(settings, "model.").items() if not key.startswith(WEIGHTLESS)
    }


def resolved_network(model: Mapping[str, Any]) -> dict[str, Any]:
    """A config's attention and shape by dotted key, with a number for each size left to a rule."""
    if "shape" not in model:
        return {}
    shape, attention = Shape(**model["shape"]), model["attention"]

    def resolved(entry: Mapping[str, Any]) -> dict[str, Any]:
        if not is_built_in(entry):
            return dict(entry)
        return Architecture(Recipe.parse(entry), 1, shape).resolved().attention.to_dict()

    if is_hybrid(attention["name"]):
        attention = attention | {LAYERS: list(map(resolved, attention[LAYERS]))}
    sizes = asdict(shape) | {"head_dim": shape.head_size, "ffn_width": shape.ffn_size}
    return flatten({"attention": resolved(attention), "shape": sizes}, "model.")


def is_built_in(attention: Mapping[str, Any]) -> bool:
    """A stored config may name a plugin that is not loaded, or that has a built-in attention's name."""
    if not is_known(name := attention["name"]) or origin_of(name) is not None:
        return False
    return attention.keys() - {"name"} <= parameters_of(resolve(name)[1]).keys()
