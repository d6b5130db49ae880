"""The copy of a plugin that a run keeps. It is written and pointed to, and runs only if the user names it."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from attention import ConfigError, Origin, require
from attention.plugins.origin import MAX_COPY_BYTES, SINGLE_FILE, origin_if_loaded
from datamodules.cache import default_folder, digest
from datamodules.io.atomic import replacing
from lightning_modules.records import caveats
from lightning_modules.records.caveats import Caveats

FOLDER = "plugin"

_allowed = ContextVar("changed code is allowed", default=False)


def keep_copy(origin: Origin | None, run: Path) -> None:
    """Write the plugin's files into a run's folder, or write them again if they are damaged."""
    if origin is None:
        return
    if origin.is_too_large:
        warnings.warn(
            f"The run keeps no copy of its plugin, whose files have more than {MAX_COPY_BYTES:,} bytes.",
            stacklevel=2,
        )
    else:
        _write(origin, run / FOLDER)


def files_in_the_way(origin: Origin | None, run: Path) -> list[str]:
    """What `keep_copy` would overwrite, relative to the run's folder."""
    return [f"{FOLDER}/{path}" for path in _outdated(origin, run / FOLDER)] if origin else []


def is_copy(plugin: str) -> bool:
    """Whether this value of `plugin` names a file of a run's copy."""
    folder = Path(plugin).expanduser().resolve().parent
    return folder.name == FOLDER and (folder.parent / "config.yaml").exists()


@contextmanager
def allowing_changed_code(allowed: bool = True) -> Iterator[None]:
    """Within this, a model may be opened although its code has changed. Its numbers then carry a caveat."""
    token = _allowed.set(allowed or _allowed.get())
    try:
        yield
    finally:
        _allowed.reset(token)


def allow_changed_code() -> None:
    """The same for the rest of a command."""
    _allowed.set(True)


def changed_code(what: str, model: str | Path, remedy: str) -> Caveats:
    """Refuses old weights under new code, unless the user has asked for that."""
    require(
        _allowed.get(),
        f"The code of {what} has changed since {model} was trained. {remedy} To run the new code on the old "
        "weights, pass `allow_changed_code`.",
    )
    return caveats.changed_code(what)


def require_plugin(name: str, stored: Mapping[str, Any] | None, model: str | Path) -> Caveats:
    """Say how to supply a stored model's attention if it is missing. Nothing that the model names is run."""
    loaded = origin_if_loaded(name)
    if stored is None:
        require(
            loaded is None,
            f"{model} uses the built-in attention {name!r}, whose name a plugin has taken. Rename that.",
        )
        return {}
    if loaded is None:
        origin = Origin(**stored)
        remedy = origin.remedy
        if Path(origin.source) != Path(model).expanduser() / SINGLE_FILE:  # An export names its own copy.
            remedy = f"{remedy} {copy_hint(stored, model)}".strip()
        raise ConfigError(f"{model} uses the attention {name!r}, which is a plugin. {remedy}")
    if stored["digest"] in (None, loaded.digest):
        return {}
    hint = copy_hint(stored, model) or "It keeps no copy of that code, so restore the plugin."
    return changed_code(f"the attention {name!r}", model, hint)


def copy_hint(stored: Mapping[str, Any], model: str | Path) -> str:
    """A sentence that names the stored copy. If no run folder has it whole, it is unpacked into the cache."""
    origin, path = Origin(**stored), Path(model).expanduser()
    if not origin.files:
        return ""
    beside = (path / FOLDER, path.parent.parent / FOLDER, path)  # For a run, its checkpoint and an export.
    folder = next((one for one in beside if not _outdated(origin, one)), None)
    if folder is None:
        folder = default_folder().expanduser() / "plugins" / digest(origin.files)
        try:
            _write(origin, folder)
        except OSError as error:
            return f"Its copy of the code cannot be unpacked into {folder}: {error.strerror}."
    main = folder / next(iter(origin.files))
    return f"To use its copy of the code that trained it, pass `plugin={main}` instead."


def _outdated(origin: Origin, folder: Path) -> dict[Path, bytes]:
    """The files of the copy that this folder lacks, or holds with other content."""
    files = origin.encoded_files()
    for path in list(files):
        with suppress(OSError):
            if (folder / path).read_bytes() == files[path]:
                del files[path]
    return files


def _write(origin: Origin, folder: Path) -> None:
    for path, content in _outdated(origin, folder).items():
        with replacing(folder / path) as file:
            file.write(content)
