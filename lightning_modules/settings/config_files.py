"""Finds configs by path or packaged name, and reads YAML strictly."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from attention import ConfigError, require
from lightning_modules.migrations import is_current
from lightning_modules.migrations.configs import upgraded_config

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000
EXPONENT = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")

# The first lines and the last of a run's config.yaml. Any part of a config is a config, so a cut must show.
RUN_HEADER = "# Every setting of this attnlab run. Pass this file to --config to repeat it.\n"
RUN_NOTE = "# While this line is here, the file counts as cut short without its last line.\n"
RUN_FORMAT = "# Format: {}\n"
RUN_END = "# End of the settings.\n"

# A wheel carries the configs inside this package. A checkout has them at its top.
_PACKAGE = Path(__file__).parents[1]
PACKAGED = next(f for f in (_PACKAGE / "packaged_configs", _PACKAGE.parent / "configs") if f.is_dir())


def packaged_configs() -> dict[str, Path]:
    """Each packaged config by its name, such as `attention/mla`."""
    return {
        path.relative_to(PACKAGED).with_suffix("").as_posix(): path
        for path in sorted(PACKAGED.rglob("*.yaml"))
    }


def find_config(reference: str) -> Path:
    """A file if there is one by that name, else a packaged config."""
    path, packaged = Path(reference).expanduser(), packaged_configs()
    if path.exists() and not path.is_dir():
        return path
    name = reference.removesuffix(".yaml")
    require(
        name in packaged,
        f"There is no file or packaged config {reference!r}.{suggestion(name, packaged)} "
        "`lightning list` shows the packaged ones.",
    )
    return packaged[name]


def read_config(reference: str) -> dict[str, Any]:
    path = find_config(reference)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    require(len(content) <= MAX_BYTES, f"{path} is larger than a config may be ({MAX_BYTES:,} bytes).")
    text = content.decode("utf-8-sig", errors="replace")
    require(
        not is_cut_short(text),
        f"{path} is cut short. Restore it, or delete its second line if you shortened it yourself.",
    )
    settings = parse_yaml(content, str(path))
    require(settings is not None, f"The config {path} is empty.")
    require(isinstance(settings, dict), f"The config {path} must hold `key: value` lines.")
    return as_of_today(settings, text, path) if text.startswith(RUN_HEADER.strip()) else dict(settings)


def as_of_today(settings: dict[str, Any], text: str, path: Path) -> dict[str, Any]:
    """The settings in a run's config.yaml of any format."""
    found = re.search(RUN_FORMAT.format(r"(\d+)").strip(), text)
    return settings if is_current(int(found[1]) if found else 1, path) else upgraded_config(settings)


def is_cut_short(text: str) -> bool:
    return RUN_NOTE.strip() in text and RUN_END.strip() not in text


def parse_yaml(content: str | bytes, origin: str) -> Any:
    """Like `yaml.safe_load`, but it refuses a repeated key and reads `3e-4` as a number."""
    try:
        value = yaml.load(content, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{origin}{line}: {error.problem}.") from error
    except yaml.YAMLError as error:
        raise ConfigError(f"{origin} is not YAML text. Save it as UTF-8.") from error
    _check_size(value, origin)
    return value


def dump_yaml(value: Any) -> str:
    """Text that `parse_yaml` reads as the same value."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence with the closest choice, or nothing."""
    close = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""


class _StrictLoader(yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            problem = f"settings are nested more than {MAX_DEPTH} deep"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"the key {key.value!r} appears twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node


class _Dumper(yaml.SafeDumper):
    """Quotes the text `1e3`, which the loader would read as a number."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Only double quotes keep every kind of line break as it is.
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if data.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.represent_str)

for _side in (_StrictLoader, _Dumper):
    _side.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT, list("-+0123456789."))
# A date stays the text that was written, as in a folder named 2026-01-31.
_StrictLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _check_size(value: Any, origin: str) -> None:
    """Aliases let a short file stand for a huge or endless value."""
    level, count = [value], 1
    for _ in range(MAX_DEPTH):
        groups = [
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        ]
        count += sum(map(len, groups))
        require(count <= MAX_VALUES, f"{origin} expands to more than {MAX_VALUES:,} values.")
        level = [item for group in groups for item in group]
    require(not level, f"{origin}: settings are nested more than {MAX_DEPTH} deep.")
