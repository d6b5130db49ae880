"""Attentions by name."""

from collections.abc import Callable
from typing import TypeVar

from attention.base import Attention
from attention.errors import ConfigError

Variant = TypeVar("Variant", bound=type[Attention])

_registered: dict[str, tuple[str, type[Attention]]] = {}


def register(name: str) -> Callable[[Variant], Variant]:
    """Make a subclass of `Attention` available as `--model.attention=NAME`."""

    def add(variant: Variant) -> Variant:
        if _key(name) in _registered:
            raise ConfigError(f"The name {name!r} is taken. Choose another.")
        _registered[_key(name)] = name, variant
        return variant

    return add


def available() -> list[str]:
    """The names of all attentions."""
    return sorted(name for name, _ in _registered.values())


def resolve(name: str) -> tuple[str, type[Attention]]:
    """The registered spelling of a name, and its class. Names ignore case, `-` and `_`."""
    if _key(name) not in _registered:
        raise ConfigError(f"Unknown attention {name!r}. Choose from: {', '.join(available())}.")
    return _registered[_key(name)]


def _key(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")
