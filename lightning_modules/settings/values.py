"""Gives a value the type of its setting, where that type is plain: a number, text, or a list of those."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np
import yaml

from attention import ConfigError, require
from lightning_modules.settings.assignments import FLAG, Assignment, FlagText
from lightning_modules.settings.config_files import parse_yaml

TEXT = {str, list[str], Path, NoneType}
IN_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}


def members_of(hint: Any) -> tuple[Any, ...]:
    """The types of a union, or this one alone."""
    if get_origin(hint) is Annotated:
        return members_of(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return tuple(dict.fromkeys(one for member in get_args(hint) for one in members_of(member)))
    return (hint,)


def is_plain(kind: Any) -> bool:
    if get_origin(kind) in (list, tuple, Sequence):
        return all(is_plain(one) for hint in get_args(kind) if hint is not ... for one in members_of(hint))
    return kind is Any or kind is Path or kind in IN_WORDS or get_origin(kind) is Literal


def typed(one: Assignment, kinds: Collection[Any]) -> Any:
    """Text may stand for any other value, as it does in a flag."""
    if set(kinds) <= TEXT and set(kinds) - {NoneType}:
        return _text(one, kinds)
    with suppress(ValueError):
        return _converted(one.value, kinds)
    taken = " or ".join(sorted(map(_in_words, kinds)))
    raise ConfigError(f"`{one.key}` is {one.value!r} in {one.origin}, but takes {taken}.")


def flag_list(text: str, as_text: bool = False) -> list[Any] | None:
    """The items of `[a, b]`. None for other text, such as the glob `[ab]*.txt`."""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    try:
        items: list[Any] = parse_yaml(str(text), FLAG)
    except ConfigError:
        return None
    if as_text:
        items = yaml.load(str(text), yaml.BaseLoader)
    return items if not as_text or all(isinstance(item, str) for item in items) else None


def _converted(value: Any, kinds: Collection[Any]) -> Any:
    is_text = type(value) is str and (Any in kinds or set(kinds) <= TEXT)
    if isinstance(value, str) and int in kinds and value.isdecimal():
        return int(value)  # YAML would read 010 as 8.
    if isinstance(value, str) and not is_text:
        with suppress(ValueError):
            if not isinstance(read := parse_yaml(str(value), FLAG), str) and (
                read is not None or value == "null"
            ):
                return _converted(read, kinds)
    value = str(value) if isinstance(value, str | Path) else value
    value = value.item() if isinstance(value, np.generic) else value
    # For the Trainer, 1 is one batch and 1.0 is all of them.
    if int in kinds and type(value) is float and value.is_integer() and (float not in kinds or value > 1):
        return int(value)
    if type(value) in kinds or (isinstance(value, str) and Path in kinds):
        return value
    for kind in kinds:
        origin, inner = get_origin(kind), get_args(kind)
        if origin is Literal and any(type(one) is type(value) and one == value for one in inner):
            return value
        if kind is float and type(value) is int:
            return float(value)
        if origin in (list, tuple, Sequence) and isinstance(value, list | tuple):
            hints = inner if origin is tuple and ... not in inner else inner[:1] * len(value)
            with suppress(ValueError):
                return [_converted(item, members_of(hint)) for item, hint in zip(value, hints, strict=True)]
    if Any in kinds:
        return list(value) if isinstance(value, tuple) else value
    raise ValueError(value)


def _text(one: Assignment, kinds: Collection[Any]) -> Any:
    """It is not read as YAML, in which `#1` is a comment and `~` is null."""
    value = str(one.value) if isinstance(one.value, str | Path) else one.value
    if isinstance(one.value, FlagText):
        if value == "null" and NoneType in kinds:
            return None
        if list[str] in kinds and (items := flag_list(value, as_text=True)) is not None:
            return items
    if isinstance(value, list | tuple) and list[str] in kinds:
        value = [str(item) if isinstance(item, str | Path) else item for item in value]
        valid = all(isinstance(item, str) for item in value)
    else:
        valid = isinstance(value, str) or (value is None and NoneType in kinds)
    require(valid, f"`{one.key}` takes text, and is {value!r} in {one.origin}. Put it in quotes.")
    return [value] if isinstance(value, str) and set(kinds) <= {list[str], NoneType} else value


def _in_words(kind: Any) -> str:
    origin, inner = get_origin(kind), get_args(kind)
    if origin is Literal:
        return "one of " + ", ".join(dict.fromkeys(map(str, inner)))
    if origin in (list, tuple, Sequence):
        size = f" of {len(inner)}" if origin is tuple and ... not in inner else ""
        return f"a list{size} in which each is {' or '.join(map(_in_words, members_of(inner[0])))}"
    return IN_WORDS.get(kind, "text")
