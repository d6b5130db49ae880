"""What was given: configs and flags as one ordered list of settings, each with its origin.

jsonargparse would pass a repeated key and an abbreviated flag in silence, and knows no packaged configs.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from attention import require
from lightning_modules.settings.config_files import parse_yaml, read_config

FLAG = "the command line"
SECTIONS = ("model", "data", "trainer")
# Groups that a bare name selects: `--model.optimizer=adamw` sets `model.optimizer.name`.
NAMED_GROUPS = ("model.attention", "model.optimizer", "model.schedule")
# Their mappings are values, and not further settings.
MAPPINGS = ("trainer.", "model.attention.", "optimizer", "lr_scheduler")
# A config of LightningCLI's may have a section for each.
COMMANDS = ("fit", "validate", "test", "predict")
REPEATABLE = ("qa",)
SWITCHES = ("help", "print_config")
TRUE_IF_BARE = ("skip_check", "allow_changed_code")
# The section of a run's config that lists the values that were worked out from others.
DERIVED = "derived"


class FlagText(str):
    """A flag's value, which is not yet known to be a number, a list or text."""


@dataclass(frozen=True)
class Assignment:
    """One setting. A flag without a value has None.

    Attributes:
        stored: It comes from a model's checkpoint or folder, and so may be a stranger's.
    """

    key: str
    value: Any
    origin: str
    stored: bool = False


def read_assignments(arguments: Sequence[str], command: str = "fit") -> list[Assignment]:
    """The settings of these flags, and of the configs that they name."""
    assignments: list[Assignment] = []
    for key, value in split_flags(arguments):
        if key == "config":
            require(value, "--config needs a file, or the name of a packaged config.")
            assignments += assignments_of(read_config(str(value)), str(value), command)
        elif key in (*SECTIONS, *NAMED_GROUPS) and value and value.lstrip().startswith("{"):
            assignments += assignments_of({key: parse_yaml(str(value), f"--{key}")}, f"--{key}")
        else:
            assignments += _spelled_out(f"{key}+" if key in REPEATABLE else key, value, FLAG)
    return assignments


def assignments_of(settings: Mapping[str, Any], origin: str, command: str = "fit") -> list[Assignment]:
    """The settings of one config, whose keys may be nested or dotted."""
    common = {str(key): value for key, value in settings.items() if key not in (*COMMANDS, DERIVED)}
    found = [one for key, value in common.items() for one in _spelled_out(key, value, origin)]
    for key, count in Counter(one.key for one in found).items():
        require(count == 1, f"{origin}: {key} is set twice; keep one.")
    section, derived = settings.get(command, settings.get("fit")) or {}, settings.get(DERIVED) or {}
    require(
        isinstance(section, Mapping) and isinstance(derived, Mapping),
        f"{origin}: a section such as `fit` must hold `key: value` lines.",
    )
    # Unless it was edited, a derived value is worked out again, and so follows a later change of width.
    found = [
        Assignment(one.key, None, origin) if one.key in derived and derived[one.key] == one.value else one
        for one in found
    ]
    # Within a file, a name comes before its arguments wherever it is written.
    found.sort(key=lambda one: one.key != "model.attention.name")
    return found + (assignments_of(section, origin) if section else [])


def stored_assignments(settings: Mapping[str, Any], origin: str) -> list[Assignment]:
    return [replace(one, stored=True) for one in assignments_of(settings, origin)]


def split_flags(arguments: Sequence[str], positional: str = "") -> Iterator[tuple[str, FlagText | None]]:
    """Each flag's key and value. Other words are values for the key `positional`, if there is one."""
    waiting = list(reversed(arguments))
    while waiting:
        argument = waiting.pop()
        argument = {"-c": "--config", "-h": "--help"}.get(argument, argument)
        key, equals, value = argument[2:].partition("=")
        if not argument.startswith("--"):
            require(positional, f"Unexpected {argument!r}: settings are written as --key=value.")
            yield positional, FlagText(argument)
        elif equals:
            yield key, FlagText(value)
        elif key in TRUE_IF_BARE and not (waiting and waiting[-1].lower() in ("true", "false")):
            yield key, FlagText("true")
        elif (
            waiting
            and not waiting[-1].startswith("--")
            and waiting[-1] not in ("-c", "-h")
            and key not in SWITCHES
        ):
            yield key, FlagText(waiting.pop())
        else:
            yield key, None


def _spelled_out(key: str, value: Any, origin: str) -> Iterator[Assignment]:
    """Bring the many spellings of a setting, LightningCLI's among them, to its one dotted key."""
    if key.partition(".")[0] in ("model", "data"):
        key = key.replace(".init_args", "")
        key = "model.attention.name" if key == "model.attention.class_path" else key
    if key in SECTIONS and isinstance(value, str) and Path(value).suffix in (".yaml", ".yml", ".json"):
        value, origin = read_config(value), str(value)
        require(key not in value, f"{origin} is a whole config: pass it with --config.")

    if isinstance(value, Mapping) and not key.startswith(MAPPINGS):
        for name, inner in value.items():
            yield from _spelled_out(f"{key}.{name}", inner, origin)
    elif key in NAMED_GROUPS:
        yield Assignment(f"{key}.name", value, origin)
    elif key in ("model", "data") and isinstance(value, str | type):
        yield Assignment(f"{key}.class_path", value, origin)
    elif not (key in SECTIONS and value is None and origin != FLAG):
        yield Assignment(key, value, origin)


def last_values(assignments: Sequence[Assignment]) -> dict[str, Any]:
    """For the few text settings that are needed before the parser can be built."""
    return {
        one.key: None if isinstance(one.value, FlagText) and one.value == "null" else one.value
        for one in assignments
    }
