"""A stream of tokens on disk: EOT, a document, EOT, a document, ..., EOT.

| File | Holds |
|---|---|
| `NAME.ids` | each token, as uint16 or uint32 |
| `NAME.sizes` | the bytes of text that each token stands for, as uint8 |
| `NAME.excess` | pairs of int64, a place and the rest of its size, for the rare size above 255 |
| `NAME.starts` | the place of each EOT that opens a document, as int64 |
| `NAME.json` | the counts and a digest |
"""

import bisect
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datamodules.cache import DiskCache, digest, file_digest
from datamodules.io.locks import Use
from datamodules.tokenizer.streaming import Encoded, Integers

PARTS = ("ids", "sizes", "excess", "starts")
LARGEST_SIZE = 255


@dataclass(frozen=True)
class Header:
    tokens: int
    """Every token but the first, which is the number of targets."""
    documents: int
    bytes: int
    dtype: str
    digest: str
    file_sizes: list[int]


class Segment(NamedTuple):
    """A stretch of a stream.

    Attributes:
        starts: The places of the EOTs that open documents.
        dropped: Bytes after the last of those that the tokenizer dropped whole. The next EOT stands for them.
    """

    ids: Integers
    sizes: Integers
    starts: Integers
    dropped: int = 0

    @classmethod
    def of(cls, pieces: Iterable[Encoded], eos_id: int) -> "Segment":
        ids, sizes = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        starts, count, dropped = [], 0, 0
        for piece in pieces:
            if piece.opens:
                starts.append(count)
                ids.append(np.array([eos_id]))
                sizes.append(np.array([dropped]))
                dropped = 0
            ids.append(piece.ids)
            sizes.append(piece.sizes)
            count += piece.opens + len(piece.ids)
            dropped += 0 if len(piece.ids) else piece.total
        return cls(np.concatenate(ids), np.concatenate(sizes), np.array(starts, np.int64), dropped)


def write_tokens(
    stem: Path, segments: Iterable[Segment], eos_id: int, vocabulary: int, limit: int | None = None
) -> Header:
    """Writes the stream, and stops within a document once it holds `limit` targets."""
    dtype = "<u2" if vocabulary <= 2**16 else "<u4"
    paths, most = part_paths(stem), sys.maxsize if limit is None else limit + 1
    count = documents = size = dropped = 0
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("wb")) for path in paths]

        def append(ids: Integers, sizes: Integers, starts: Integers) -> None:
            nonlocal count, documents, size
            ids, sizes, starts = ids[: most - count], sizes[: most - count], starts[starts < most - 1 - count]
            large = np.flatnonzero(sizes > LARGEST_SIZE)
            excess = np.stack([count + large, sizes[large].astype(np.int64) - LARGEST_SIZE], axis=1)
            parts = (ids, np.minimum(sizes, LARGEST_SIZE), excess, count + starts)
            for file, part, kind in zip(files, parts, (dtype, "u1", "<i8", "<i8"), strict=True):
                file.write(part.astype(kind, copy=False).tobytes())
            count, documents, size = count + len(ids), documents + len(starts), size + int(sizes.sum())

        for ids, sizes, starts, more in segments:
            if dropped and len(starts):
                sizes = sizes.astype(np.int64)
                sizes[starts[0]] += dropped
                dropped = 0
            append(ids, sizes, starts)
            dropped += more
            if count == most:
                break
        append(np.array([eos_id]), np.array([dropped]), np.empty(0, np.int64))

    content = digest([file_digest(path) for path in paths])
    header = Header(count - 1, documents, size, dtype, content, [path.stat().st_size for path in paths])
    stem.with_suffix(".json").write_text(json.dumps(asdict(header)))
    return header


def read_header(stem: Path) -> Header:
    return Header(**json.loads(stem.with_suffix(".json").read_text()))


def part_paths(stem: Path) -> list[Path]:
    return [stem.with_suffix(f".{part}") for part in PARTS]


def damaged_part(stem: Path, cache: DiskCache) -> Path | None:
    """A file that was removed, cut or overwritten. It is `NAME.*` if only their joint digest shows it."""
    paths, path = part_paths(stem), stem.with_suffix(".json")
    try:
        header = read_header(stem)
        for path, size in zip(paths, header.file_sizes, strict=True):
            if path.stat().st_size != size:
                return path
        path = stem.with_suffix(".*")
        return None if cache.verify(paths, header.digest) else path
    except (OSError, TypeError, ValueError):
        return path


class TokenStream:
    """The files, memory-mapped."""

    def __init__(self, stem: Path) -> None:
        self.stem = stem
        self._use = Use(stem.with_suffix(".json"))
        self.header = read_header(stem)
        self.ids = self._map("ids", self.header.dtype)
        self.sizes = self._map("sizes", "u1")
        self._starts = self._map("starts", "<i8")
        self._excess = self._map("excess", "<i8").reshape(-1, 2)

    def _map(self, part: str, dtype: str) -> NDArray[Any]:
        path = self.stem.with_suffix(f".{part}")
        return np.memmap(path, dtype, mode="r") if path.stat().st_size else np.empty(0, dtype)

    def __reduce__(self) -> tuple[type["TokenStream"], tuple[Path]]:
        # Pickling a memory map would send a spawned worker the whole corpus.
        return TokenStream, (self.stem,)

    def starts(self, begin: int, end: int) -> Integers:
        """The places in `[begin, end)` at which a document opens."""
        low, high = np.searchsorted(self._starts, [begin, end])
        return np.asarray(self._starts[low:high])

    def documents(self) -> Iterator[list[int]]:
        """The ids of each document, without EOT."""
        return (ids.tolist() for ids in self.mapped_documents())

    def mapped_documents(self) -> list[Integers]:
        """The same as views of the file."""
        return [
            self.ids[begin + 1 : end] for begin, end in pairwise([*self._starts.tolist(), self.header.tokens])
        ]

    def bytes(self, begin: int, end: int) -> int:
        """The bytes of text that the tokens in `[begin, end)` stand for."""
        low, high = (bisect.bisect_left(self._excess[:, 0], place) for place in (begin, end))
        return int(self.sizes[begin:end].sum()) + int(self._excess[low:high, 1].sum())
