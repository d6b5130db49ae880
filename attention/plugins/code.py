"""Identifies a user's class by the code that was loaded, and loads a module again after an edit."""

import importlib
import json
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from attention.plugins.isolation import FILE_MODULE, package_holding
from attention.plugins.loaded import agrees_with, describe_class
from attention.plugins.sources import (
    ATTNLAB,
    Sources,
    hash_of,
    is_library,
    is_library_object,
    is_reachable,
    module_files,
    read_source,
    sources_of,
)

# Their classes go by name, so that an upgrade does not orphan a run.
FRAMEWORKS = (*ATTNLAB, "lightning", "lightning_fabric", "pytorch_lightning", "torch")


def code_digest(kind: type) -> str | None:
    """Of a callback, a LightningModule or the like. None for a class of attnlab, Lightning or torch."""
    if is_library_object(kind):
        if kind.__module__.partition(".")[0] in FRAMEWORKS:
            return None
        # The rest of an installed package may be vast.
        text = read_source(Path(getattr(sys.modules[kind.__module__], "__file__", None) or ""))
        return Sources({"installed.py": text or ""}, ["installed"]).digest
    # A script also holds the settings of its runs, which must be free to change.
    in_script = any(parent.__module__ in ("__main__", "__mp_main__") for parent in kind.__mro__)
    return sources_of(kind).digest if is_as_in_its_files(kind) and not in_script else loaded_digest(kind)


def loaded_digest(*kinds: type) -> str:
    """Of their bytecode, which differs between versions of Python, and of the values that it refers to."""
    return hash_of(json.dumps(list(map(describe_class, kinds))))


def is_as_in_its_files(kind: type) -> bool:
    """False for a class from a notebook or a function's body, and for one patched after its import."""
    sources = sources_of(kind)
    files = sources.files
    run_by_us = kind.__module__.startswith((FILE_MODULE, "transformers_modules."))
    if not files or run_by_us or package_holding(kind.__module__):
        return bool(files)
    own = sys.modules.get(kind.__module__)
    if own is None or not is_reachable(kind) or f"class {kind.__name__}" not in files[sources.main]:
        return False
    modules = {path: _module_of(path) for path in files} | {sources.main: own}
    return all(agrees_with(one, files[path]) for path, one in modules.items() if one and _is_plain(one))


def reload_if_edited(name: str) -> None:
    """Bring an imported module of the user's, and those that it imports, up to date with their files."""
    if name not in sys.modules or name == "__main__" or is_library(name):
        return
    files = module_files(name, always=False)[1]
    loaded = [(one, text) for path, text in files.items() if (one := _module_of(path)) and _is_plain(one)]
    if all(read_source(Path(str(one.__file__))) in (text, None) for one, text in loaded):
        return
    # Twice, since a module may take a name from one that is reloaded after it.
    for module, _ in loaded[::-1] * min(len(loaded), 2):
        # Cached bytecode misses an edit made within a second of the last one.
        Path(importlib.util.cache_from_source(str(module.__file__))).unlink(missing_ok=True)
        importlib.reload(module)


def _module_of(path: str) -> ModuleType | None:
    module = sys.modules.get(path.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
    return module if str(getattr(module, "__file__", "")).endswith(path) else None


def _is_plain(module: ModuleType) -> bool:
    """Whether it was compiled from its file as that is. pytest, for one, rewrites it."""
    return type(getattr(module, "__loader__", None)) is SourceFileLoader
