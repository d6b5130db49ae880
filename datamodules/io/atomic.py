"""Writes that leave either the old file or the new one, whatever interrupts them."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def staged(path: Path, tag: str = "") -> Iterator[Path]:
    """A place to make a file, a folder or a link, which takes the name `path` once it is whole and on disk.

    A folder can replace only an empty one. What a killed writer left behind is removed, so writers that
    may run at the same time need a lock, or each its own `tag`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # A sibling, since a rename is atomic only within one file system.
    partial = path.with_name(f".{path.name}{tag}.partial")
    _remove(partial)
    try:
        with naming(path):
            yield partial
            for written in filter(Path.is_file, [partial, *partial.rglob("*")]):
                with written.open("rb+") as file:
                    os.fsync(file.fileno())
        partial.replace(path)
    finally:
        _remove(partial)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is whole and on disk."""
    with staged(path) as partial, partial.open("wb") as file:
        yield file


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """The system's error for a failed write does not say which file it was."""
    try:
        yield
    except OSError as error:
        if error.strerror and not error.filename:
            error.filename = str(path)
        raise


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def _remove(path: Path) -> None:
    if path.is_symlink() or path.is_file():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)
