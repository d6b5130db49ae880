"""The digests that format 1 gave a plugin's code."""

import ast
from collections.abc import Mapping
from typing import Any

from attention.plugins.origin import origin_if_loaded, plugins_in, sources_of_all
from attention.plugins.sources import code_of, hash_of


def earlier_digests(name: str) -> list[str | None]:
    """Of a loaded attention: 0.2 hashed all of its files, and 0.1 only the file of the class."""
    sources = sources_of_all(plugins_in(name))
    if sources.digest is None:
        return [None]
    # 0.1 put `pass` for each docstring. The file may have had none then.
    tree = ast.parse(text := sources.files[sources.main])
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            node.body[0] = ast.Pass()
    return [sources.digest, hash_of(ast.unparse(tree)), hash_of(code_of(text))]


def todays_digest(name: str, stored: str | None) -> str | None:
    """The stored digest as it is now computed, if the attention is loaded and has the same code."""
    origin = origin_if_loaded(name)
    return origin.digest if origin and stored and stored in earlier_digests(name) else stored


def upgraded_origin(name: str, stored: Mapping[str, Any] | None) -> dict[str, Any] | None:
    return None if stored is None else dict(stored) | {"digest": todays_digest(name, stored["digest"])}
