"""An attention and its arguments as plain data: the form that configs and checkpoints store."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from attention.base import Attention, selection_of
from attention.errors import ConfigError, require
from attention.parallel import Parallel
from attention.plugins.hybrid import hybrid_name, is_hybrid, names_in
from attention.plugins.indexer import index_of
from attention.plugins.members import require_interface
from attention.plugins.registry import BESIDE, PARALLEL, resolve
from attention.spec import LayerSpec

LAYERS, OF = "layers", "of"
MOST_PARTS = 8


@dataclass(frozen=True)
class Recipe:
    """A registered name, and the constructor's arguments after `spec`.

    A hybrid is named for its pattern, as `3xgated_deltanet+gqa`. Its one argument, `layers`, lists the
    entries of that pattern.
    """

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, value: "str | Mapping[str, Any] | Recipe | Sequence[Any]") -> "Recipe":
        """Read `"lrkv"`, `{"name": "lrkv", "rank": 8}` or a list of those, and fill in the defaults."""
        if isinstance(value, Recipe):
            value = value.to_dict()
        if (entries := entries_of(value)) is not None:
            return cls.repeating([cls.parse(entry) for entry in entries])
        arguments = dict(value) if isinstance(value, Mapping) else {"name": value}
        require("name" in arguments, f"The attention {arguments} needs a name.")
        name, variant = resolve(str(arguments.pop("name")))
        require_arguments(name, arguments)
        if issubclass(variant, Parallel):
            parts = [cls.parse(one) for one in parts_given({"name": name} | arguments)]
            return cls(BESIDE.join(one.name for one in parts), {OF: [one.to_dict() for one in parts]})
        arguments = parameters_of(variant) | arguments
        for key, given in arguments.items():
            require(
                given is not inspect.Parameter.empty, f"The attention {name} needs `model.attention.{key}`."
            )
        return cls(name, arguments)

    @classmethod
    def repeating(cls, pattern: Sequence["Recipe"]) -> "Recipe":
        """The hybrid in which these attentions take turns over the layers."""
        if len(pattern) == 1:
            return pattern[0]
        return cls(hybrid_name([one.name for one in pattern]), {LAYERS: [one.to_dict() for one in pattern]})

    @property
    def pattern(self) -> list["Recipe"]:
        """The attentions that repeat over the layers. Outside a hybrid, that is this one."""
        if not is_hybrid(self.name):
            return [self]
        return [
            Recipe(entry["name"], {key: value for key, value in entry.items() if key != "name"})
            for entry in self.arguments[LAYERS]
        ]

    def at(self, layer: int) -> "Recipe":
        pattern = self.pattern
        return pattern[layer % len(pattern)]

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, **self.arguments}

    def build(self, spec: LayerSpec) -> Attention:
        own = self.at(spec.layer)
        variant = resolve(own.name)[1]
        attention = variant(spec, **own.arguments)
        require_interface(attention)
        if selection_of(attention):
            serves = spec.owns_memory and not torch.is_inference_mode_enabled()
            with torch.inference_mode(False):
                probed = attention if serves else variant(replace(spec, owns_memory=True), **own.arguments)
                attention._index = index_of(probed)
        return attention


def entries_of(value: Any) -> list[Any] | None:
    """The entries of a hybrid that is given as a list, by its name, or as it is stored. None for others."""
    settings = value if isinstance(value, Mapping) else {"name": value}
    entries = settings.get("name")
    if isinstance(entries, str) and is_hybrid(entries):
        entries = settings.get(LAYERS) or names_in(entries)
    elif not isinstance(entries, list | tuple):
        return None
    refuse_hybrid_arguments(settings.keys() - {"name", LAYERS})
    require(
        isinstance(entries, list | tuple) and entries,
        f"A hybrid needs a list of one or more attentions, and has {entries!r}.",
    )
    for entry in entries:
        name = entry.get("name") if isinstance(entry, Mapping) else entry
        require(
            isinstance(name, type | Recipe) or (isinstance(name, str) and not is_hybrid(name)),
            f"Each entry of `model.attention` is one name, or a mapping with a name, and not {entry!r}.",
        )
    return list(entries)


def parts_given(parallel: Mapping[str, Any]) -> list[Any]:
    """The entries of a parallel layer's `of`, or those that its name spells."""
    name, variant = resolve(parallel["name"])
    parts = parallel.get(OF, name.split(BESIDE) if BESIDE in name else parameters_of(variant)[OF])
    require(
        isinstance(parts, list | tuple) and 2 <= len(parts) <= MOST_PARTS,
        f"`model.attention.of` lists 2 to {MOST_PARTS} attentions, as in [gqa, mamba2], and is {parts!r}.",
    )
    for part in parts:
        own = part.get("name") if isinstance(part, Mapping) else part
        require(
            isinstance(own, type)
            or (isinstance(own, str) and not {*own} & {"+", BESIDE} and own != PARALLEL),
            f"Each part of a parallel layer is one attention, or a mapping with its name, and not {part!r}.",
        )
    return list(parts)


def refuse_hybrid_arguments(keys: Iterable[str]) -> None:
    if key := min(keys, default=None):
        raise ConfigError(
            f"`model.attention.{key}` does not say which attention of the hybrid it is for. "
            f"Give it inside the list, as in [NAME, {{name: NAME, {key}: VALUE}}]."
        )


def require_arguments(name: str, arguments: Iterable[str]) -> None:
    """Refuse an argument that this attention does not take."""
    taken = parameters_of(resolve(name)[1])
    for key in arguments:
        require(
            key in taken,
            f"The attention {name} has no argument {key!r}. It takes: {', '.join(taken) or 'none'}.",
        )


def parameters_of(variant: type, skip: int = 1) -> dict[str, Any]:
    """A constructor's arguments and defaults, through `**kwargs` to its parents'. It skips `spec`."""
    defaults: dict[str, Any] = {}
    for parent in variant.__mro__:
        if "__init__" not in vars(parent):
            continue
        parameters = list(inspect.signature(vars(parent)["__init__"]).parameters.values())[1 + skip :]
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        defaults |= {p.name: p.default for p in named if p.name not in defaults}
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return defaults
