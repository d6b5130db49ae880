"""The sweep file of a comparison. With the copies beside it, it continues in any place."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from attention import require
from attention.plugins.origin import encode_source
from attention.plugins.sources import files_beside
from datamodules.cache import digest
from datamodules.io.atomic import replacing, write_text
from datamodules.io.secrets import conceal, map_text
from datamodules.progress import say
from lightning_modules.experiment.publishing import publishing
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.settings.config_files import dump_yaml, packaged_configs, read_config
from lightning_modules.settings.plain import as_list
from studies.sweep.file import HERE

FILE, COPIES = "sweep.yaml", "inputs"
HEADER = (
    "# Written by `lightning compare` ({digest}). This is an ordinary sweep file, which you may edit.\n"
    "# The same command then follows your edits, as does `lightning sweep --config THIS_FILE --run_dir "
    "ITS_FOLDER`.\n"
)
# The settings that only name what is read, and those whose every value runs code or names a place to write.
READ_ONLY = re.compile(r"(source|validation|train|text|tasks|qa|tokenizer|pretrained|teacher|convert|label)$")
ACTING = re.compile(r"\b(base|plugins?|callbacks|logger|profiler|\w*_dir|\w*path)\b")


@dataclass(frozen=True)
class ComparisonFile:
    """`content` names the user's own plugin and config files, and the file names their copies."""

    content: dict[str, Any]
    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / FILE

    @property
    def was_written(self) -> bool:
        """Whether the folder has this command's file, edited or not."""
        return self._found().partition("\n")[0] in [text.partition("\n")[0] for text in self._texts]

    def edited(self) -> dict[str, Any] | None:
        """Its content, if the user has edited what the same command wrote."""
        if self._found() in self._texts or not self.was_written:
            return None
        originals = {copy: original for original, copy in self._copies.items()}
        content = dict(map_text(lambda text: originals.get(text, text), read_config(str(self.path))))
        # The folder may be a stranger's.
        added = sorted(set(_acting(content)) - set(_acting(self.content)))
        require(
            not added,
            f"{self.path} has been edited to run or write {', '.join(added)}, which this command does not "
            f"name. If you trust the file, run: lightning sweep --config {self.path} --run_dir {self.folder}",
        )
        say(f"Following your edits of {self.path}.")
        return content

    def write(self, keep_edits: bool) -> None:
        if self._copies:
            with publishing(self.folder / COPIES, keep_earlier=False) as draft:
                for original, copy in self._copies.items():
                    _copy(Path(original), draft.path / copy.removeprefix(f"{HERE}{COPIES}/"))
        if not keep_edits:
            body = self._found().split("\n", HEADER.count("\n"))[-1]
            if self._found() != _with_header(body):  # It is the user's own, or has their edits.
                RunFolder(self.folder).rename_users_files([FILE])
            write_text(self.path, _text(self._portable))

    @cached_property
    def _copies(self) -> dict[str, str]:
        """Each gets a folder, since two may have one name."""
        named = [*as_list(self.content.get("set", {}).get("plugin")), *as_list(self.content.get("base"))]
        files = [name for name in dict.fromkeys(named) if Path(name).expanduser().is_file()]
        return {name: f"{HERE}{COPIES}/{number}/{Path(name).name}" for number, name in enumerate(files, 1)}

    @property
    def _portable(self) -> dict[str, Any]:
        return dict(map_text(lambda text: self._copies.get(text, text), self.content))

    @property
    def _texts(self) -> tuple[str, str]:
        """The second is this command's file where it names the originals."""
        return _text(self._portable), _text(self.content)

    def _found(self) -> str:
        return self.path.read_text(encoding="utf-8-sig", errors="replace") if self.path.is_file() else ""


def _copy(original: Path, target: Path) -> None:
    if original.suffix != ".py":
        write_text(target, dump_yaml(conceal(read_config(str(original)))))
        return
    stem, files, _ = files_beside(original)
    for name, text in files.items():
        with replacing(target if name == f"{stem}.py" else target.parent / name) as file:
            file.write(encode_source(text))


def _acting(value: Any, key: str = "") -> Iterator[str]:
    """The values that name code, a config or a place to write."""
    if isinstance(value, Mapping | list):
        for name, inner in value.items() if isinstance(value, Mapping) else ((None, one) for one in value):
            yield from _acting(inner, key if name is None else f"{key}.{name}")
    elif isinstance(value, str) and value not in packaged_configs():
        # An arm may have any name.
        setting = re.sub(r"^(\.recall|\.synthetic)?\.arms\.[^.]*", "", key)
        names_code = not READ_ONLY.search(setting) and re.search(r"\.[^\W\d]|[{]", value)
        if ACTING.search(setting) or names_code or (key == ".synthetic.tasks" and re.search("[./]", value)):
            yield value


def _text(content: dict[str, Any]) -> str:
    return _with_header(dump_yaml(content))


def _with_header(body: str) -> str:
    return HEADER.format(digest=digest(body)[:10]) + body
