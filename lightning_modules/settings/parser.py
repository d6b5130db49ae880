"""The parser of every command: jsonargparse, with text left as it is and mistakes in one line."""

import argparse
import json
import re
import sys
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin

import yaml
from jsonargparse import ArgumentParser

from attention import ConfigError, require
from lightning_modules.settings.assignments import FLAG, Assignment, FlagText
from lightning_modules.settings.config_files import EXPONENT, parse_yaml, suggestion
from lightning_modules.trainer import as_list

TEXT = {str, list[str], Path, NoneType}
# jsonargparse lists every member of a union type that the value failed.
UNION_NOISE = re.compile(
    r"Parser |(- )?Does not validate against .*? Errors: (- )?| - Expected a <class 'NoneType'>"
    r"| Given value type: .*"
)
IN_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}


class Parser(ArgumentParser):
    """Signatures and docstrings give it its flags."""

    def __init__(self, command: str = "", description: str = "", **options: Any) -> None:
        defaults: dict[str, Any] = {
            "prog": f"lightning {command}",
            "description": description,
            "allow_abbrev": False,
        }
        super().__init__(**defaults | options)
        self.exit_on_error = False

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise argparse.ArgumentError(None, UNION_NOISE.sub("", " ".join(message.split()))[:600]) from ex

    def read(self, assignments: Sequence[Assignment]) -> dict[str, Any]:
        """Every setting by its dotted key, as plain data: the last value that was given, else the default."""
        if any(one.key.rpartition(".")[2] == "help" and not self._owner(one.key) for one in assignments):
            self.print_help()
            sys.exit(0)
        flags: list[str] = []
        texts: dict[str, Any] = {}
        for one in assignments:
            key = one.key.removesuffix("+")
            if key not in self.types and not self._owner(key):
                hint = suggestion(key, self.types) or f" `{self.prog} --help` lists them."
                raise ConfigError(f"Unknown setting {key} in {one.origin}.{hint}")
            require(
                one.value is not None or one.origin != FLAG or key.endswith(".help"),
                f"--{key} needs a value.",
            )
            if self._is_text(key) or (self.types.get(key) == {Any} and type(one.value) is str):
                value = _text(one, self.types[key])
                earlier = texts.get(key, self.get_default(key)) if one.key.endswith("+") else None
                texts[key] = [*as_list(earlier), *as_list(value)] if one.key.endswith("+") else value
            else:
                texts.pop(key, None)
                flags.append(
                    f"--{key}"
                    if key.endswith(".help") and one.value is None
                    else f"--{one.key}={self._flag_value(one)}"
                )
        try:
            return self._parse(flags) | texts
        except argparse.ArgumentError as error:
            raise ConfigError(self._explained(str(error), assignments)) from error

    def _parse(self, flags: list[str]) -> dict[str, Any]:
        """Parsing the defaults takes most of the time, and flags with plain values do not need them."""
        given = dict(flag[2:].partition("=")[::2] for flag in flags)
        only_plain = bool(given) and all(self._is_plain(key, value) for key, value in given.items())
        found = self.parse_args(flags, defaults=not only_plain)
        nested = json.loads(self.dump(found, "json", skip_unset=False, skip_validation=True))
        values = {key: _lookup(nested, key) for key in (given if only_plain else self.types)}
        return deepcopy(self.default_values) | values if only_plain else values

    def build(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The same settings, with an object for each `class_path` and `init_args`."""
        typed = {key: value for key, value in values.items() if key in self.types and not self._is_text(key)}
        typed = {
            key: value
            for key, value in typed.items()
            if value is not None and self.types[key] != {Any} and not self.types[key] <= IN_WORDS.keys()
        }
        objects = self.instantiate(self.parse_object(typed, defaults=False))
        return dict(values) | {key: objects[key] for key in typed if key in objects}

    @cached_property
    def default_values(self) -> dict[str, Any]:
        return self.read([])

    @cached_property
    def types(self) -> dict[str, set[Any]]:
        """The types that each setting may have. Read only after all arguments are added."""
        hints = {action.dest: getattr(action, "_typehint", None) for action in self._actions}
        return {
            key: set(get_args(hint)) if get_origin(hint) in (Union, UnionType) else {hint}
            for key, hint in hints.items()
            if hint is not None and not key.endswith(".help")
        }

    def _is_plain(self, key: str, value: str) -> bool:
        """Whether this value cannot name a class, whose arguments would have defaults of their own."""
        return key in self.types and (
            value == "null" or value.isdecimal() or all(map(_in_words, self.types[key]))
        )

    def _is_text(self, key: str) -> bool:
        return self.types.get(key, {None}) <= TEXT

    def _owner(self, key: str) -> str | None:
        """The class or mapping that a key lies below. What it holds is jsonargparse's to check."""
        return next((name for name in self.types if key.startswith(f"{name}.")), None)

    def _explained(self, message: str, assignments: Sequence[Assignment]) -> str:
        """jsonargparse's message in plain words, where the setting takes plain values."""
        for one in reversed(assignments):
            taken = [_in_words(kind) for kind in self.types.get(one.key, ())]
            if f'key "{one.key}"' in message and taken and all(taken):
                return (
                    f"`{one.key}` is {one.value!r} in {one.origin}, but takes {' or '.join(sorted(taken))}."
                )
        return message

    def _flag_value(self, one: Assignment) -> str:
        value, types = one.value, self.types.get(one.key, set())
        number = float(value) if isinstance(value, str) and EXPONENT.match(value) else value
        # For the Trainer, 1 is one batch and 1.0 is all of them.
        if (
            int in types
            and isinstance(number, float)
            and number.is_integer()
            and (float not in types or number > 1)
        ):
            return str(int(number))
        return str(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _in_words(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "one of " + ", ".join(dict.fromkeys(map(str, get_args(kind))))
    return IN_WORDS.get(get_origin(kind) or kind, "")


def _text(one: Assignment, types: set[Any]) -> Any:
    """jsonargparse would read text as YAML, in which `#1` is a comment and `~` is null."""
    value = str(one.value) if isinstance(one.value, str | Path) else one.value
    if isinstance(one.value, FlagText):
        if value == "null" and NoneType in types:
            return None
        if list[str] in types and (items := flag_list(value, as_text=True)) is not None:
            return items
    if isinstance(value, list | tuple) and list[str] in types:
        value = [str(item) if isinstance(item, str | Path) else item for item in value]
        valid = all(isinstance(item, str) for item in value)
    else:
        valid = isinstance(value, str) or (value is None and NoneType in types)
    require(valid, f"`{one.key}` takes text, and is {value!r} in {one.origin}. Put it in quotes.")
    return [value] if isinstance(value, str) and types <= {list[str], NoneType} else value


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


def _lookup(nested: Any, key: str) -> Any:
    for part in key.split("."):
        nested = nested.get(part)
    return nested
