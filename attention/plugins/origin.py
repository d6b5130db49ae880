"""Where an attention came from, with the copy of its code that checkpoints, run folders and exports keep."""

import io
import sys
import tokenize
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from attention.errors import require
from attention.plugins import registry
from attention.plugins.code import is_as_in_its_files, loaded_digest
from attention.plugins.hybrid import attentions_in
from attention.plugins.isolation import FILE_MODULE, Files, package_holding
from attention.plugins.sources import Sources, is_library, sources_of

SINGLE_FILE = "attention_plugin.py"
MAX_COPY_BYTES = 1_000_000

_SINGLE = '''"""The stored source files of the attention {name}. Importing this file runs them."""

from attention.plugins.loading import load_sources

FILES = {{
{files}}}

{calls}'''


@dataclass(frozen=True)
class Origin:
    """Where a plugin's attention came from.

    Attributes:
        source: The value for the setting `plugin`: an absolute path, or a class path.
        package: The installed package, if an entry point names the attention.
        digest: A hash of the code in the user's own files, without comments and docstrings. For a class
            that no file describes, as in a notebook, a hash of its loaded code.
        files: A copy of those files, by relative path. The first is the one to name as `plugin`. Empty for
            an installed library, and for such a class.
        others: The `source` of each further plugin in a hybrid.
    """

    source: str
    package: str | None = None
    digest: str | None = None
    files: Files = field(default_factory=dict, compare=False, repr=False)
    others: Sequence[str] = ()

    @property
    def remedy(self) -> str:
        """What to do when the attention is missing."""
        if self.package:
            return f"Install the package {self.package}."
        return f"Pass {' and '.join(f'`plugin={source}`' for source in (self.source, *self.others))}."

    @property
    def is_too_large(self) -> bool:
        copies = [text for path, text in self.files.items() if path != SINGLE_FILE] or self.files.values()
        return sum(len(text.encode()) for text in copies) > MAX_COPY_BYTES

    def to_dict(self) -> dict[str, Any]:
        """As a checkpoint stores it."""
        return asdict(self) | ({"files": {}} if self.is_too_large else {})

    def encoded_files(self) -> dict[Path, bytes]:
        """The copy as it is written to a folder. A checkpoint may be a stranger's, so paths are checked."""
        for path in map(Path, self.files):
            inside = not path.anchor and ".." not in path.parts and path.suffix == ".py"
            require(inside, f"The stored copy of the plugin names a file outside its folder: {path}.")
        return {Path(path): encode_source(text) for path, text in self.files.items()}


def plugins_in(name: str) -> dict[str, type]:
    """The plugins' classes by name: this attention's, or those of the entries of a hybrid."""
    found = dict(map(registry.resolve, attentions_in(name)))
    return {name: variant for name, variant in found.items() if not registry.is_built_in(variant)}


def origin_of(name: str) -> Origin | None:
    """Where the attention with this name came from, or all plugins of a hybrid. None if it is built in."""
    if not (plugins := plugins_in(name)):
        return None
    (first, variant), sources, files = next(iter(plugins.items())), sources_of_all(plugins), {}
    source, *others = dict.fromkeys(map(_source, plugins.values()))
    in_files = all(map(is_as_in_its_files, plugins.values()))
    digest = sources.digest if in_files else loaded_digest(*plugins.values())
    if in_files and (others or source.endswith(".py") or not is_library(variant.__module__)):
        files = {sources.main: sources.files[sources.main]} | sources.files
        if not _loads_as_a_file(plugins, sources):
            files = {SINGLE_FILE: single_file(name)} | {p: t for p, t in files.items() if p != SINGLE_FILE}
    return Origin(source, None if others else registry.package_of(first), digest, files, tuple(others))


def single_file(name: str) -> str:
    """The text of one file that registers this attention and needs none of the user's other files."""
    plugins = plugins_in(name)
    sources = sources_of_all(plugins)
    if len(sources.files) == 1 and _loads_as_a_file(plugins, sources):
        return sources.files[sources.main]
    entries = []
    for path, text in sources.files.items():
        lines = "".join(f"        {line!r}\n" for line in text.splitlines(keepends=True) or [""])
        entries.append(f"    {path!r}: (\n{lines}    ),\n")
    calls = [
        f"load_sources(__name__, FILES, {sources_of(variant).modules!r}, {one!r}, {variant.__qualname__!r})\n"
        for one, variant in plugins.items()
    ]
    return _SINGLE.format(name=name, files="".join(entries), calls="".join(calls))


def encode_source(text: str) -> bytes:
    """In the encoding that the file's first lines declare."""
    return text.encode(tokenize.detect_encoding(io.BytesIO(text.encode(errors="replace")).readline)[0])


def origin_if_loaded(name: str) -> Origin | None:
    """`origin_of`, for a stored name whose plugin may not be there."""
    return origin_of(name) if all(map(registry.is_known, attentions_in(name))) else None


def sources_of_all(plugins: dict[str, type]) -> Sources:
    """The code of all these classes together. There is none if one of them has no file."""
    each = [sources_of(variant) for variant in plugins.values()]
    if len(each) == 1:
        return each[0]
    files: Files = {}
    for path, text in (item for one in each for item in one.files.items()):
        require(
            files.setdefault(path, text) == text,
            f"The hybrid's plugins have two different files called {path}, and a run keeps their copies "
            "in one folder. Rename one.",
        )
    modules = list(dict.fromkeys(module for one in each for module in one.modules))
    return Sources(files, modules) if all(one.files for one in each) else Sources()


def _loads_as_a_file(plugins: dict[str, type], sources: Sources) -> bool:
    registers = all(variant not in registry.unnamed for variant in plugins.values())
    return len(sources.modules) == 1 and "/" not in sources.main and registers


def _source(variant: type) -> str:
    package = package_holding(variant.__module__)
    module = sys.modules.get(package.name if package else variant.__module__)
    file = getattr(module, "__file__", None)
    from_file = package or variant.__module__.startswith((FILE_MODULE, "__main__"))
    return str(Path(file).resolve()) if file and from_file else registry.class_path(variant)
