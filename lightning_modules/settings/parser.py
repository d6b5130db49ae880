"""The parser of every command. jsonargparse reads signatures, writes the help, and builds named classes."""

import argparse
import json
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property, reduce
from operator import or_
from pathlib import Path
from typing import Any, NoReturn

from jsonargparse import ArgumentParser

from attention import ConfigError, require
from lightning_modules.settings.assignments import FLAG, Assignment
from lightning_modules.settings.config_files import suggestion
from lightning_modules.settings.plain import as_list, flatten, nest, plain
from lightning_modules.settings.values import is_plain, members_of, typed

# jsonargparse lists every member of a union type that the value failed.
UNION_NOISE = re.compile(
    r"Parser |(- )?Does not validate against .*? Errors: (- )?| - Expected a <class 'NoneType'>"
    r"| Given value type: .*"
)
# A class path in JSON, but for those that a stored config may have.
FOREIGN_CLASS = re.compile(
    r'"(?!torch\.(optim|nn)(\.[a-z_]+){0,2}\.[A-Z]\w*"|lightning\.pytorch\.callbacks\.EarlyStopping")'
    r'(?P<path>[^\W\d][\w]*(\.\w+)+)"'
)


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

    def format_help(self, *arguments: Any) -> str:
        """Shows each type without its role."""
        for action in self._actions:
            if "Annotated" in str(hint := getattr(action, "_typehint", None)):
                action._typehint = reduce(or_, members_of(hint))  # type: ignore[attr-defined]
        return super().format_help(*arguments)

    def read(self, assignments: Sequence[Assignment]) -> dict[str, Any]:
        """Every setting by its dotted key, as plain data: the last value that was given, else the default."""
        if any(one.key.rpartition(".")[2] == "help" and not self._owner(one.key) for one in assignments):
            self.print_help()
            sys.exit(0)
        values = deepcopy(self.default_values)
        classes: dict[str, list[Assignment]] = {}
        for one in assignments:
            if (key := self._owner(one.key) or one.key.removesuffix("+")) not in self.types:
                hint = suggestion(key, self.types) or f" `{self.prog} --help` lists them."
                raise ConfigError(f"Unknown setting {key} in {one.origin}.{hint}")
            needs_value = one.origin == FLAG and not one.key.endswith(".help")
            require(one.value is not None or not needs_value, f"--{one.key} needs a value.")
            if key != one.key and Any in self.types[key]:
                earlier = flatten(values[key]) if isinstance(values[key], Mapping) else {}
                values[key] = nest(earlier | {one.key.removeprefix(f"{key}."): typed(one, [Any])})
            elif self._names_a_class(one, key):
                # A later class refines an earlier one, as in LightningCLI, but replaces a stored model's own.
                kept = [old for old in classes.get(key, ()) if key != one.key or not _foreign_class(old)]
                classes[key] = [*kept, one]
            elif one.key.endswith("+"):
                own = Assignment(key, as_list(values[key]) + as_list(self._item(one, key)), one.origin)
                values[key] = typed(own, self.types[key])
            else:
                classes.pop(key, None)
                values[key] = typed(one, list(filter(is_plain, self.types[key])))
        return values | self._read_classes([one for group in classes.values() for one in group])

    def build(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The same settings, with an object for each `class_path` and `init_args`."""
        objects = {
            key: value
            for key, value in values.items()
            if value is not None
            and any(
                not is_plain(kind) or re.search("tuple|Path", str(kind)) for kind in self.types.get(key, ())
            )
        }
        built = self.instantiate(self.parse_object(objects, defaults=False))
        return dict(values) | {key: built[key] for key in objects if key in built}

    @cached_property
    def types(self) -> dict[str, tuple[Any, ...]]:
        """The types that each setting may have. Read only after all arguments are added."""
        hints = {action.dest: getattr(action, "_typehint", None) for action in self._actions}
        return {key: members_of(hint) for key, hint in hints.items() if hint and not key.endswith(".help")}

    @cached_property
    def default_values(self) -> dict[str, Any]:
        return self._parsed([], list(self.types))

    def _names_a_class(self, one: Assignment, key: str) -> bool:
        """Whether jsonargparse must read it. A strategy is a word, as ddp, or a class, as DDPStrategy."""
        if all(map(is_plain, kinds := self.types[key])) and one.key.removesuffix("+") == key:
            return False
        with suppress(ConfigError):
            value = typed(one, list(filter(is_plain, kinds)) or [type(None)])
            return one.key != key or (isinstance(value, str) and bool(re.search(r"[A-Z.]", value)))
        return True

    def _item(self, one: Assignment, key: str) -> Any:
        """What `key+` appends: a list, or one value."""
        with suppress(ConfigError):
            return typed(one, self.types[key])
        return [one.value]

    def _read_classes(self, given: Sequence[Assignment]) -> dict[str, Any]:
        flags = []
        for one in given:
            if path := _foreign_class(one):
                raise ConfigError(f"{one.origin} was trained with {path}. Give `{one.key}` again.")
            value = json.loads(_as_json(one)) if isinstance(one.value, str | type) else _as_json(one)
            asks_for_help = one.value is None and one.key.endswith(".help")
            flags.append(f"--{one.key}" if asks_for_help else f"--{one.key}={value}")
        keys = [self._owner(one.key) or one.key.removesuffix("+") for one in given]
        return self._parsed(flags, keys) if flags else {}

    def _parsed(self, flags: list[str], keys: Sequence[str]) -> dict[str, Any]:
        try:
            parsed = self.parse_args(flags)
        except argparse.ArgumentError as error:
            raise ConfigError(str(error)) from error
        nested = json.loads(self.dump(parsed, "json", skip_unset=False, skip_validation=True))
        return {key: reduce(dict.get, key.split("."), nested) for key in keys}

    def _owner(self, key: str) -> str | None:
        """The class or mapping that a key lies below. What it holds is jsonargparse's to check."""
        parents = (key[: dot.start()] for dot in re.finditer(r"\.", key))
        return next((name for name in parents if name in self.types), None)


def _as_json(one: Assignment) -> str:
    return json.dumps(plain(one.value), ensure_ascii=False, default=_class_path)


def _foreign_class(one: Assignment) -> str | None:
    """Importing a class runs its module, which the user may ask for, and a stored config may not."""
    found = FOREIGN_CLASS.search(_as_json(one)) if one.stored else None
    return found["path"] if found else None


def _class_path(value: Any) -> str:
    require(
        isinstance(value, type | Path),
        f"A config holds data, and no {type(value).__name__} object. Give its class, or a mapping of "
        "`class_path` and `init_args`.",
    )
    return f"{value.__module__}.{value.__qualname__}" if isinstance(value, type) else str(value)
