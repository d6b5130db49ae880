"""Loads the plugins that a user names."""

import hashlib
import inspect
import re
import sys
from collections.abc import Sequence
from importlib import import_module, invalidate_caches, util
from operator import attrgetter
from pathlib import Path
from types import ModuleType

from attention.base import Attention
from attention.errors import ConfigError, PluginError, require
from attention.kernels import BACKENDS
from attention.plugins import registry
from attention.plugins.code import reload_if_edited
from attention.plugins.hybrid import hybrid_name, is_hybrid, names_in
from attention.plugins.isolation import FILE_MODULE, Files, IsolatedPackage
from attention.plugins.policies import POLICIES
from attention.plugins.sources import files_beside, is_library

# What each plugin file's module was made from. After an edit, it is run again.
_files_run: dict[str, Files] = {}


def load_plugin(reference: str | Path) -> list[str]:
    """Run a `FILE.py`, or import a module or a class path. Returns the names of the attentions in it."""
    reference = str(reference)
    if reference.endswith(".py") or Path(reference).expanduser().is_file():
        return _names_in(_run_file(Path(reference).expanduser().resolve()), reference)
    require(
        all(part.isidentifier() for part in reference.split(".")), f"There is no plugin file {reference}."
    )
    parent, _, leaf = reference.rpartition(".")
    found = getattr(_import(parent), leaf, None) if parent else None
    if found is None or inspect.ismodule(found):
        return _names_in(_import(reference), reference)
    return [_name_of(found)]


def name_for(reference: str | type[Attention]) -> str:
    """The registered name for what a user gave: a name, a class, or a class path, which this imports."""
    if not isinstance(reference, str):
        return _name_of(reference)
    if "." not in reference and is_hybrid(reference):
        return hybrid_name([registry.resolve(name)[0] for name in names_in(reference)])
    if "." not in reference:
        return registry.resolve(reference)[0]
    names = load_plugin(reference)
    require(names, f"{reference} holds kernels or policies, and no attention. Pass it as `plugin`.")
    require(len(names) == 1, f"{reference} holds {', '.join(names)}. Pass it as `plugin`, and name one.")
    return names[0]


def load_sources(package: str, files: Files, modules: Sequence[str], name: str, variant: str) -> None:
    """Run stored files inside the module `package`, and register the last module's class `variant`.

    Exports and run folders call this, so its name and arguments must stay.
    """
    module = _run_isolated(package, files, modules, Path(str(sys.modules[package].__file__)).with_suffix(""))
    if not any(
        one.name == name and one.variant.__module__ == module.__name__ for one in registry.registered()
    ):
        registry.register_unnamed(name, attrgetter(variant)(module))


def _run_file(path: Path) -> ModuleType:
    require(path.is_file(), f"There is no plugin file {path}.")
    require(path.suffix == ".py", f"A plugin is a Python file, and {path} does not end in .py.")
    # The module gets a unique name, since the file may well be called attention.py.
    name = FILE_MODULE + hashlib.sha256(bytes(path)).hexdigest()[:12]
    search_last(path.parent)
    invalidate_caches()
    try:
        stem, files, importable = files_beside(path)
        if name not in sys.modules or _files_run.get(name) != files:
            _forget(name)
            specification = util.spec_from_file_location(name, path)
            assert specification is not None
            module = sys.modules[name] = util.module_from_spec(specification)
            _files_run[name] = files
            # Plain imports where they give the right files: a callback may share a module with the plugin.
            if importable:
                # Compiled here, since cached bytecode misses an edit made within a second of the last one.
                exec(compile(path.read_bytes(), path, "exec"), vars(module))
            else:
                _run_isolated(name, files, [stem], path.parent)
    except (Exception, SystemExit) as error:
        _forget(name)
        raise PluginError(f"The plugin {path} failed to load.") from error
    main = sys.modules.get(f"{name}.{path.stem}")
    return main if main is not None and main.__file__ == str(path) else sys.modules[name]


def _forget(name: str) -> None:
    """A plugin file's modules and attentions."""
    for loaded in [one for one in sys.modules if one.startswith(name)]:
        del sys.modules[loaded]
    for entry in registry.registered():
        if entry.variant.__module__.startswith(name):
            registry.unregister(entry.name)


def _run_isolated(package: str, files: Files, modules: Sequence[str], folder: Path) -> ModuleType:
    tops = {Path(path).parts[0].removesuffix(".py") for path in files}
    # In a plugin called attention.py, `import attention` still means attnlab's.
    own = tops - {module for module in modules if is_library(module)}
    IsolatedPackage(package, files, folder, own).install()
    return [import_module(f"{package}.{module}") for module in modules][-1]


def _import(name: str) -> ModuleType:
    search_last(Path.cwd())
    try:
        reload_if_edited(name)
        return import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise ConfigError(
                f"There is no module or class {name}. Install it, or pass `plugin=FILE.py`."
            ) from None
        raise PluginError(f"The plugin {name} failed to load.") from error


def search_last(folder: Path) -> None:
    """Make a folder's modules importable, where they can never shadow an installed package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _names_in(module: ModuleType, reference: str) -> list[str]:
    prefix, file = f"{module.__name__}.", registry.module_file(module.__name__)

    def is_inside(kind: type) -> bool:
        same_file = file is not None and registry.module_file(kind.__module__) == file
        return same_file or f"{kind.__module__}.".startswith(prefix)

    names = [entry.name for entry in registry.registered() if is_inside(entry.variant)]
    require(
        names or any(map(is_inside, [*map(type, BACKENDS.values()), *POLICIES.values()])),
        f'{reference} registers no attention. Put @register("name") above its class.',
    )
    return names


def _name_of(variant: type[Attention]) -> str:
    """The class's registered name. If it has none, it is registered under its own, in snake case."""
    for entry in registry.registered():
        if entry.variant is variant:
            return entry.name
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", getattr(variant, "__name__", "unnamed")).lower()
    registry.register_unnamed(name, variant)
    return name
