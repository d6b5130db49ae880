"""Attentions by name: built in, registered by a plugin, or installed with an entry point."""

import inspect
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TypeVar
from weakref import WeakSet

from attention.base import Attention
from attention.errors import ConfigError, PluginError, require
from attention.plugins.sources import sources_of

ENTRY_POINTS = "attnlab.attention"
# A parallel layer is named for its parts, as in gqa&mamba2, so that a name tells its plugins.
PARALLEL, BESIDE = "parallel", "&"

Variant = TypeVar("Variant", bound=type[Attention])


@dataclass(frozen=True)
class Entry:
    name: str
    variant: type[Attention]


_registered: dict[str, Entry] = {}
# The built-in attentions whose names a plugin has taken, and the names that none may take.
_replaced: dict[str, Entry] = {}
_reserved: set[str] = set()
# The classes that their own file does not register.
unnamed: WeakSet[type] = WeakSet()


def register(name: str) -> Callable[[Variant], Variant]:
    """Make a subclass of `Attention` available as `model.attention=NAME`."""
    require(
        isinstance(name, str) and _key(name).isalnum(),
        f'A name holds letters, digits, - and _, as in @register("my_attention"), not {name!r}.',
    )

    def add(variant: Variant) -> Variant:
        require(
            inspect.isclass(variant) and issubclass(variant, Attention),
            f"{name!r} must be a subclass of attention.Attention, and {variant!r} is not.",
        )
        sources_of(variant)  # Now, before its files can be edited.
        if _is_replaceable(name) and not is_built_in(variant):
            _replaced[_key(name)] = _registered[_key(name)]
            warnings.warn(f"The plugin {name!r} takes the place of the built-in attention.", stacklevel=2)
        elif (taken := _registered.get(_key(name))) is not None:
            require(
                _is_same(taken.variant, variant),
                f"The name {name!r} is taken by {class_path(taken.variant)}. Choose another.",
            )
        _registered[_key(name)] = Entry(name, variant)
        return variant

    return add


def reserve(*names: str) -> None:
    """Keep plugins from taking these built-in names."""
    _reserved.update(map(_key, names))


def is_reserved(name: str) -> bool:
    return _key(name) in _reserved


def is_built_in(variant: type) -> bool:
    return variant.__module__.startswith("attention.variants.")


def register_unnamed(name: str, variant: type[Attention]) -> None:
    """Register a class that has no `@register`."""
    register(name)(variant)
    unnamed.add(variant)


def available() -> list[str]:
    """The names of all attentions. Installed plugins are listed without being imported."""
    names = {key: point.name for key, point in _entry_points().items()}
    return sorted((names | {key: entry.name for key, entry in _registered.items()}).values())


def is_known(name: str) -> bool:
    return all(_key(one) in _registered or _key(one) in _entry_points() for one in name.split(BESIDE))


def resolve(name: str) -> tuple[str, type[Attention]]:
    """The registered spelling of a name, and its class. Names ignore case, `-` and `_`."""
    if BESIDE in name:
        parts = [resolve(one.strip())[0] for one in name.split(BESIDE)]
        return BESIDE.join(parts), (_replaced.get(PARALLEL) or _registered[PARALLEL]).variant
    if not is_known(name):
        raise ConfigError(
            f"Unknown attention {name!r}. Choose from: {', '.join(available())}. "
            "For one of your own, add `plugin=FILE.py`."
        )
    if _is_free(name) and _key(name) in _entry_points():
        _load(_entry_points()[_key(name)])
    entry = _registered[_key(name)]
    return entry.name, entry.variant


def registered() -> list[Entry]:
    """The attentions that have been imported so far."""
    return list(_registered.values())


def unregister(name: str) -> None:
    """Forget a plugin. A built-in attention whose name it had taken is then back."""
    del _registered[_key(name)]
    if _key(name) in _replaced:
        _registered[_key(name)] = _replaced.pop(_key(name))


def package_of(name: str) -> str | None:
    """The installed package whose entry point has this name."""
    point = _entry_points().get(_key(name))
    return point.dist.name if point is not None and point.dist is not None else None


def class_path(variant: type) -> str:
    return f"{variant.__module__}.{variant.__qualname__}"


def module_file(module: str) -> Path | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return Path(file).resolve() if file else None


def _is_replaceable(name: str) -> bool:
    entry = _registered.get(_key(name))
    return entry is not None and is_built_in(entry.variant) and not is_reserved(name)


def _is_free(name: str) -> bool:
    return _key(name) not in _registered or _is_replaceable(name)


def _is_same(first: type, second: type) -> bool:
    """A class is defined again when a notebook cell runs again, or a plugin imports another or its copy."""
    file, digest = module_file(first.__module__), sources_of(first).digest
    return first.__qualname__ == second.__qualname__ and (
        first.__module__ == second.__module__
        or (file is not None and file == module_file(second.__module__))
        or (digest is not None and digest == sources_of(second).digest)
    )


@cache
def _entry_points() -> dict[str, metadata.EntryPoint]:
    return {_key(point.name): point for point in metadata.entry_points(group=ENTRY_POINTS)}


def _load(point: metadata.EntryPoint) -> None:
    try:
        loaded = point.load()
        if _is_free(point.name):
            register_unnamed(point.name, loaded)
    except Exception as error:
        raise PluginError(
            f"The installed attention {point.name!r} ({point.value}) failed to load."
        ) from error


def _key(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")
