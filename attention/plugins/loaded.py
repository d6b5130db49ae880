"""Reads code from its objects, for a class whose file does not tell what it does, or that has none."""

import ast
import dis
import hashlib
import inspect
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import cache, cached_property, partial
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from attention.plugins.sources import is_library, is_library_object

SCALARS = (str, bytes, bool, int, float, complex, NoneType)
# A list or a dict that the code fills is its log, and no part of what it does.
FILLING = {"append", "extend", "insert", "add", "update", "setdefault", "clear"}


def describe_class(kind: type) -> object:
    """Plain data on its functions' bytecode, and on the values and the user's code that they use."""
    functions = (
        one for parent in kind.__mro__ if not is_library_object(parent) for one in _functions(parent)
    )
    logs = {name for function in functions for name in _filled(function.__code__)}
    seen: dict[int, object] = {}

    def describe(value: Any) -> object:
        if isinstance(value, SCALARS):
            return repr(value)
        if isinstance(value, list | tuple):
            return list(map(describe, value))
        if isinstance(value, set | frozenset):
            return sorted(map(repr, map(describe, value)))
        if id(value) in seen:
            return "as before"
        seen[id(value)] = value
        if isinstance(value, torch.Tensor | np.ndarray):
            return hashlib.sha256(repr(value.tolist()).encode()).hexdigest()
        if isinstance(value, dict):
            return [describe(item) for item in value.items()]
        if inner := _wrapped(value):
            return describe(inner)
        if isinstance(value, ModuleType):
            return value.__name__ if is_library(value.__name__) else ""
        if isinstance(value, type | FunctionType) and not is_library_object(value):
            return describe(_members(value, logs) if isinstance(value, type) else _parts(value, logs))
        own = is_dataclass(value) or not is_library_object(type(value))
        if not isinstance(value, type) and (own or isinstance(value, SimpleNamespace | Namespace)):
            return describe([type(value), getattr(value, "__dict__", None)])
        plain = isinstance(value, torch.dtype | range | slice) or hasattr(value, "__fspath__")
        return repr(value) if plain else getattr(value, "__name__", type(value).__name__)

    return describe(kind)


def agrees_with(module: ModuleType, text: str) -> bool:
    """Whether the module's functions and constants are those of this text."""
    compiled, constants = _compiled(text)
    classes = [
        one for one in vars(module).values() if isinstance(one, type) and one.__module__ == module.__name__
    ]
    owners: list[ModuleType | type] = [module, *classes]
    for owner in owners:
        for function in _functions(owner):
            code = function.__code__
            # A module's other functions are imported, and a class's are written by `dataclass`.
            written = code.co_filename == module.__file__ or (
                owner is not module and "<str" not in code.co_filename
            )
            if written and not is_library_object(function) and _instructions(code) not in compiled:
                return False
        for name, value in constants.get("" if owner is module else owner.__name__, {}).items():
            if type(now := vars(owner).get(name, value)) in SCALARS and now != value:
                return False
    return True


@cache
def _compiled(text: str) -> tuple[set[str], dict[str, dict[str, Any]]]:
    """The instructions of its functions, and the constants of its classes and, under "", of the module."""
    tree = ast.parse(text)
    owners: list[Any] = [tree, *(node for node in tree.body if isinstance(node, ast.ClassDef))]
    constants: dict[str, dict[str, Any]] = {}
    for owner in owners:
        stored = [n.id for n in ast.walk(owner) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
        for node in owner.body:
            match node:
                case ast.Assign([ast.Name(name)], ast.Constant(value)) | ast.AnnAssign(
                    ast.Name(name), _, ast.Constant(value)
                ) if stored.count(name) == 1:
                    constants.setdefault(getattr(owner, "name", ""), {})[name] = value
    return set(map(_instructions, _nested(compile(tree, "", "exec", dont_inherit=True)))), constants


def _members(kind: type, logs: set[str]) -> list[object]:
    def counts(name: str, value: Any) -> bool:
        is_pythons = name.startswith(("__", "_abc_")) and not isinstance(value, FunctionType)
        return not is_pythons and name not in logs

    return [kind.__bases__, [item for item in sorted(vars(kind).items()) if counts(*item)]]


def _parts(function: FunctionType, logs: set[str]) -> list[object]:
    code, outer = function.__code__, function.__globals__
    names = sorted({name for one in _nested(code) for name in one.co_names})
    loaded = {step.argval for one in _nested(code) for step in dis.Bytecode(one) if "GLOBAL" in step.opname}
    values = {name: outer[name] for name in sorted(loaded) if name in outer}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if "empty" not in repr(cell):
            values[name] = cell.cell_contents
    for module in [one for one in values.values() if isinstance(one, ModuleType)]:
        if not is_library(module.__name__):
            values |= {f".{name}": vars(module)[name] for name in names if name in vars(module)}
    used = [item for item in values.items() if item[0] not in logs | _filled(code)]
    return [_instructions(code), function.__defaults__, function.__kwdefaults__, used]


def _wrapped(value: Any) -> list[Any]:
    """What a descriptor, or a library's decorator, stands for."""
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property | partial):
        return [value.func, getattr(value, "args", None), getattr(value, "keywords", None)]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    own = isinstance(value, FunctionType) and not is_library_object(value)
    inner = None if own else inspect.getattr_static(value, "__wrapped__", None)
    return [] if inner is None or isinstance(value, type) else [value.__wrapped__]


def _functions(owner: type | ModuleType) -> Iterator[FunctionType]:
    for value in list(vars(owner).values()):
        for one in (value, *_wrapped(value)):
            if isinstance(one, FunctionType):
                yield one


def _filled(code: CodeType) -> set[str]:
    """The names that the code assigns outside itself, or whose containers it fills."""
    steps = [step for one in _nested(code) for step in dis.Bytecode(one)]
    named = [(n, step.argval) for n, step in enumerate(steps) if isinstance(step.argval, str)]
    found = {name for (n, name), (m, method) in pairwise(named) if m == n + 1 and method in FILLING}
    found |= {name for n, name in named if "STORE_SUBSCR" in [step.opname for step in steps[n + 2 : n + 3]]}
    return found | {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")} - {
        name for one in _nested(code) for name in one.co_cellvars
    }


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@cache
def _instructions(code: CodeType) -> str:
    """Without lines, file and docstring."""

    def argument(value: Any) -> str:
        if isinstance(value, CodeType):
            return _instructions(value)
        return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)

    steps = [f"{step.opname} {argument(step.argval)}" for step in dis.Bytecode(code)]
    return repr([code.co_varnames, code.co_argcount, code.co_kwonlyargcount, steps])
