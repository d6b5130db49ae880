"""Reads configs and flags into one ordered list, before any parser sees them.

jsonargparse would pass a repeated key and an abbreviated flag in silence, and knows no packaged configs.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attention import require
from lightning_modules.experiment.config_files import parse_yaml, read_config

FLAG = "the command line"
SECTIONS = ("model", "data", "trainer")
# Groups that a bare name selects: `--model.optimizer=adamw` sets `model.optimizer.name`.
NAMED_GROUPS = ("model.attention", "model.optimizer", "model.schedule")
REPEATABLE = ("qa",)
SWITCHES = ("help", "print_config")


@dataclass(frozen=True)
class Assignment:
    """One setting. A flag's value is still text, and None if it has none."""

    key: str
    value: Any
    origin: str


def read_assignments(arguments: Sequence[str]) -> list[Assignment]:
    assignments: list[Assignment] = []
    for key, value in _flags(arguments):
        if key == "config":
            require(value, "--config needs a file, or the name of a packaged config.")
            assignments += assignments_of(read_config(str(value)), str(value))
        elif key in (*SECTIONS, *NAMED_GROUPS) and value and value.lstrip().startswith("{"):
            assignments += assignments_of({key: parse_yaml(value, f"--{key}")}, f"--{key}")
        else:
            assignments += _spelled_out(f"{key}+" if key in REPEATABLE else key, value, FLAG)
    return assignments


def assignments_of(settings: Mapping[str, Any], origin: str) -> list[Assignment]:
    """The settings of one config, whose keys may be nested or dotted."""
    found = [one for key, value in settings.items() for one in _spelled_out(str(key), value, origin)]
    for key, count in Counter(one.key for one in found).items():
        require(count == 1, f"{origin}: {key} is set twice; keep one.")
    # Within a file, a name comes before its arguments wherever it is written.
    return sorted(found, key=lambda one: one.key != "model.attention.name")


def _flags(arguments: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    waiting = [{"-c": "--config", "-h": "--help"}.get(argument, argument) for argument in reversed(arguments)]
    while waiting:
        argument = waiting.pop()
        require(argument.startswith("--"), f"Unexpected {argument!r}: settings are written as --key=value.")
        key, equals, value = argument[2:].partition("=")
        if equals:
            yield key, value
        elif waiting and not waiting[-1].startswith("--") and key not in SWITCHES:
            yield key, waiting.pop()
        else:
            yield key, None


def _spelled_out(key: str, value: Any, origin: str) -> Iterator[Assignment]:
    """Bring the many spellings of a setting, LightningCLI's among them, to its one dotted key."""
    if key.partition(".")[0] in ("model", "data"):
        key = key.replace(".init_args", "")
        key = "model.attention.name" if key == "model.attention.class_path" else key
    if key in SECTIONS and isinstance(value, str) and Path(value).suffix in (".yaml", ".yml", ".json"):
        value, origin = read_config(value), value
        require(key not in value, f"{origin} is a whole config: pass it with --config.")

    if isinstance(value, Mapping) and not (key.startswith("trainer.") or _is_attention_argument(key)):
        for name, inner in value.items():
            yield from _spelled_out(f"{key}.{name}", inner, origin)
    elif key in NAMED_GROUPS:
        yield Assignment(f"{key}.name", value, origin)
    elif key in ("model", "data") and isinstance(value, str):
        yield Assignment(f"{key}.class_path", value, origin)
    elif not (key in SECTIONS and value is None and origin != FLAG):
        yield Assignment(key, value, origin)


def _is_attention_argument(key: str) -> bool:
    return key.startswith("model.attention.")
