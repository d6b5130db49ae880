"""Finds the user's own source files that an attention needs, and hashes their code."""

import ast
import hashlib
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from importlib import util
from importlib.machinery import ModuleSpec
from operator import attrgetter
from pathlib import Path
from types import FunctionType
from weakref import WeakKeyDictionary

from attention.plugins.isolation import FILE_MODULE, Files, file_of, imported_by_call, package_holding

ATTNLAB = ("attention", "cli", "datamodules", "decoder", "lightning_modules", "studies")
# In the flags of a class that was made as Python ran.
HEAP_TYPE = 1 << 9

# From a module's name to its file's relative path and text. None if it is not one of the user's own.
Reader = Callable[[str], tuple[str, str] | None]

_BEFORE_IMPORT: dict[Path, str] = {}


@dataclass(frozen=True)
class Sources:
    """The code of one attention.

    Attributes:
        files: The text of each file, by the relative path that makes it importable.
        modules: What to import so that the class exists. Its own module is the last.
    """

    files: Files = field(default_factory=dict)
    modules: list[str] = field(default_factory=list)

    @property
    def main(self) -> str:
        """The file of the class itself."""
        return file_of(self.modules[-1], self.files) or ""

    @property
    def digest(self) -> str | None:
        """Of the code alone. No file imports `modules`, so their names do not count either."""
        first = [file_of(module, self.files) or "" for module in self.modules]
        others = {path: code_of(text) for path, text in self.files.items() if path not in first}
        code = json.dumps([[code_of(self.files[path]) for path in first], others], sort_keys=True)
        return hash_of(code) if self.files else None


_found: WeakKeyDictionary[type, Sources] = WeakKeyDictionary()


def sources_of(variant: type) -> Sources:
    """Read once, when the class is registered, since a later edit does not change the code that runs."""
    if variant not in _found:
        files: Files = {}
        modules: list[str] = []
        for parent in variant.__mro__:
            name, found = module_files(parent.__module__, always=parent is variant)
            if parent is variant and not found:
                break
            if not found.items() <= files.items():  # A parent need not be imported: `resolve` gives one too.
                modules.insert(0, name)
                files |= {
                    path if files.get(path, text) == text else f"{name}/{path}": text
                    for path, text in found.items()
                }
        _found[variant] = Sources(files, modules)
    return _found[variant]


def files_beside(path: Path) -> tuple[str, Files, bool]:
    """A plugin file's module name and files, and whether a plain `import` would give it these very ones."""
    name, text = _module_name(path), util.decode_source(path.read_bytes())
    files = _with_imports(f"{name}.py", text, partial(_read, folder=path.parent))
    return name, files, files == _with_imports(f"{name}.py", text, _read)


def is_library(name: str) -> bool:
    """Whether this module is part of attnlab, of Python or of an installed package."""
    top = name.partition(".")[0]
    if top in ATTNLAB or top in sys.stdlib_module_names:
        return True
    root = _root_of(top)
    return root is not None and not {"site-packages", "dist-packages"}.isdisjoint(root.parts)


def is_library_object(value: type | FunctionType) -> bool:
    """The same of a class or a function. One that `exec` made may carry any module's name."""
    if isinstance(value, FunctionType):
        name = value.__globals__.get("__name__", "")
        return getattr(sys.modules.get(name), "__dict__", None) is value.__globals__ and _is_installed(name)
    is_compiled = not value.__flags__ & HEAP_TYPE
    named_freely = value.__module__ == "builtins" and not is_reachable(value)
    return is_compiled or (_is_installed(value.__module__) and not named_freely)


def is_reachable(kind: type) -> bool:
    """Whether its module has it under its name."""
    with suppress(AttributeError, KeyError):
        return attrgetter(kind.__qualname__)(sys.modules[kind.__module__]) is kind
    return False


def read_source(path: Path) -> str | None:
    with suppress(OSError, SyntaxError, ValueError):
        return util.decode_source(path.read_bytes())
    return None


def _is_installed(module: str) -> bool:
    """`python -m pytest` and the like put an installed file under the name of a notebook's module."""
    return module != "__main__" and is_library(module)


def module_files(name: str, always: bool) -> tuple[str, Files]:
    """The name that imports a loaded module, and its files. `always` takes an installed package's too."""
    if (package := package_holding(name)) is not None:
        name = name.removeprefix(f"{package.name}.")
        return name, _closure(name, package.read)
    file = getattr(sys.modules.get(name), "__file__", None)
    if not file or name.partition(".")[0] in ATTNLAB:
        return name, {}
    if name.startswith((FILE_MODULE, "__main__", "__mp_main__", "transformers_modules.")):
        text, name = _text(Path(file), name), _module_name(Path(file))
        return name, {} if text is None else _with_imports(f"{name}.py", text, _read)
    return name, _closure(name, partial(_read, installed=name.partition(".")[0] if always else None))


def _module_name(path: Path) -> str:
    return path.stem.replace(".", "_")


def _closure(name: str, read: Reader) -> Files:
    found = read(name)
    return {} if found is None else _with_imports(*found, read)


def _with_imports(path: str, text: str, read: Reader) -> Files:
    """This file, and those that it imports, directly or not, at the top or inside a function."""
    files, waiting = {path: text}, [path]
    while waiting:
        path = waiting.pop()
        for name in _imports(path, files[path]):
            if (found := read(name)) is not None and found[0] not in files:
                files[found[0]] = found[1]
                waiting.append(found[0])
    return files


@lru_cache(maxsize=256)
def _imports(path: str, text: str) -> list[str]:
    """Every name that may be a module which this file needs, with the packages above each."""
    package = path.split("/")[:-1]

    def named(node: ast.AST) -> Iterator[list[str]]:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            base += node.module.split(".") if node.module else []
            yield from ([*base, alias.name] for alias in node.names)
        elif (name := imported_by_call(node)) is not None:
            yield name.split(".")

    names = [package, *(parts for node in ast.walk(_parse(text)) for parts in named(node))]
    return sorted({".".join(parts[: end + 1]) for parts in names for end in range(len(parts))} - {""})


def _read(name: str, folder: Path | None = None, installed: str | None = None) -> tuple[str, str] | None:
    """The module that `import` gives, or else the one in `folder` as it is on disk now."""
    top = name.partition(".")[0]
    if top != installed and is_library(top):
        return None
    beside = folder is not None and ((folder / f"{top}.py").is_file() or any(folder.glob(f"{top}/**/*.py")))
    root = folder if beside else _root_of(top)
    for path in (f"{name.replace('.', '/')}/__init__.py", f"{name.replace('.', '/')}.py"):
        if root is not None and (text := _text(root / path, None if beside else name)) is not None:
            return path, text
    return None


def _root_of(top: str) -> Path | None:
    """The folder from which `import` takes this top-level module. Nothing is imported."""
    with suppress(ImportError, ValueError):
        if (spec := util.find_spec(top)) is not None:
            places = [*(spec.submodule_search_locations or ()), spec.origin]
            return Path(places[0]).parent if places[0] else None
    return None


def _text(path: Path, module: str | None) -> str | None:
    """A file's text. A module that is already imported keeps the text that was first seen for it."""
    if (text := read_source(path)) is None:
        return None
    spec: ModuleSpec | None = getattr(sys.modules.get(module or ""), "__spec__", None)
    if spec is None:
        if module:  # A function may import it later, and the file be edited after that.
            _BEFORE_IMPORT[path] = text
        return text
    # On the spec, which `importlib.reload` replaces.
    return str(vars(spec).setdefault("attnlab_text", _BEFORE_IMPORT.pop(path, text)))


def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):  # It fails with its own traceback if it is ever imported.
        return ast.Module([], [])


@lru_cache(maxsize=256)
def code_of(text: str) -> str:
    """The text without comments, docstrings and layout."""
    tree = _parse(text)
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [one for one in body if not _does_nothing(one)] or [ast.Pass()]
    return ast.unparse(tree)


def _does_nothing(node: ast.stmt) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def hash_of(code: str) -> str:
    return hashlib.sha256(code.encode()).hexdigest()[:16]
