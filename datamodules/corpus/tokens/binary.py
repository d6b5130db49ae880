"""Files of token ids, as nanoGPT and llm.c write them.

| Written by | Header | Ids |
|---|---|---|
| nanoGPT | None | uint16 |
| llm.c, for GPT-2 | 256 int32: 20240520, 1, the number of tokens | uint16 |
| llm.c, for Llama 3 | 256 int32: 20240801, 7, the number of tokens | uint32 |
"""

import codecs
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.corpus.sources import Files, RemoteFiles, Source
from datamodules.errors import DataError
from datamodules.io.compression import COMPRESSED_SUFFIXES, format_suffix, open_bytes
from datamodules.io.remote import RemoteFile

HEADER_BYTES = 1024
LLM_C = {(20240520, 1): "<u2", (20240801, 7): "<u4"}

File = Path | RemoteFile


def token_files(source: Source) -> list[File]:
    return [
        file for file in files_of(source) if format_suffix(Path(file.name)) == ".bin" and not _is_text(file)
    ]


def files_of(source: Source) -> Sequence[File]:
    if isinstance(source, Files):
        return source.paths
    return source.files if isinstance(source, RemoteFiles) else ()


def _is_text(file: File) -> bool:
    """Read as ids, text would train without an error."""
    if not isinstance(file, Path):
        return False
    with open_bytes(file) if _is_compressed(file) else file.open("rb") as opened:
        head = codecs.getincrementaldecoder("utf-8")("replace").decode(opened.read(2**16))
    return bool(head) and not re.search("[\0\ufffd]", head)


def _is_compressed(file: File) -> bool:
    """By its name, since ids can look like any signature."""
    return Path(file.name.lower()).suffix in COMPRESSED_SUFFIXES


def unpacked_size(file: File) -> int:
    if not _is_compressed(file):
        return file.stat().st_size if isinstance(file, Path) else file.size
    with opened_ids(file) as ids:
        return ids.nbytes


@contextmanager
def opened_ids(file: File) -> Iterator[NDArray[Any]]:
    with ExitStack() as stack:
        path = file if isinstance(file, Path) else stack.enter_context(file.local_copy())
        if _is_compressed(file):
            packed, path = path, Path(stack.enter_context(TemporaryDirectory()), path.stem)
            with open_bytes(packed) as source, path.open("wb") as copy:
                shutil.copyfileobj(source, copy)
        yield _ids_in(path, file if isinstance(file, Path) else file.name)


def _ids_in(path: Path, name: object) -> NDArray[Any]:
    size, head = path.stat().st_size, np.fromfile(path, "<i4", 3).tolist()
    if dtype := LLM_C.get(tuple(head[:2])):
        if size <= HEADER_BYTES or size != HEADER_BYTES + head[2] * np.dtype(dtype).itemsize:
            raise DataError(
                f"{name} does not hold the tokens that its header counts. Copy or prepare it again."
            )
        return np.memmap(path, dtype, "r", HEADER_BYTES)
    if head and 20240000 < head[0] < 20250000 and not np.fromfile(path, "<i4", 256)[8:].any():
        raise DataError(f"{name} has a header of llm.c's, but not that of a file of tokens. Leave it out.")
    if not size or size % 2:
        raise DataError(f"{name} is empty or cut short. Copy or prepare it again.")
    ids = np.memmap(path, "<u2", "r")
    if len(ids) > 64 and ids[1 : 2**16 : 2].max() <= 3 < ids[: 2**16].max():
        raise DataError(
            f"{name} has no header, so it must hold uint16 ids as nanoGPT's do, but its ids have "
            "more bits. Save it with llm.c's header."
        )
    return ids
