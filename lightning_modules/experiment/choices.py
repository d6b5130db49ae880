"""Settles which classes an experiment uses, since those decide what its other settings are."""

from collections.abc import Sequence
from importlib import import_module
from typing import TypeVar

from attention import ConfigError, require, resolve
from attention.recipe import parameters_of
from lightning_modules.experiment.assignments import Assignment

Base = TypeVar("Base")

ATTENTION = "model.attention."


def choose_attention(assignments: Sequence[Assignment]) -> tuple[str, list[Assignment]]:
    """The last attention named, and the assignments without its name and without earlier ones' arguments."""
    name, named = "mha", False
    kept: list[Assignment] = []
    for one in assignments:
        if one.key != f"{ATTENTION}name":
            kept.append(one)
            continue
        require(isinstance(one.value, str), f"model.attention needs a name ({one.origin}).")
        chosen = resolve(one.value)[0]
        if named and chosen != name:
            # An argument that the earlier attention does not take was meant for this one.
            earlier = {ATTENTION + argument for argument in parameters_of(resolve(name)[1])}
            kept = [other for other in kept if other.key not in earlier]
        name, named = chosen, True
    return name, kept


def choose_class(
    assignments: Sequence[Assignment], section: str, default: type[Base], base: type, package: str
) -> type[Base]:
    """The class that `section.class_path` names: a dotted path, or a name in the package."""
    paths = [one.value for one in assignments if one.key == f"{section}.class_path"]
    if not paths:
        return default
    module, _, name = str(paths[-1]).rpartition(".")
    try:
        chosen: type[Base] = getattr(import_module(module or package), name)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"Cannot find the {section} class {paths[-1]!r}: {error}.") from error
    require(
        isinstance(chosen, type) and issubclass(chosen, base),
        f"The {section} class {paths[-1]!r} must be a {base.__name__}.",
    )
    return chosen
