"""What `data.source` may name: local or remote files, data sets on the hub, or the standard library."""

import json
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from datamodules.cache import DiskCache, digest
from datamodules.corpus.documents import DocumentUnit, Piece, from_blocks, from_lines, from_rows
from datamodules.corpus.held_out import Documents
from datamodules.errors import DataError
from datamodules.io.compression import format_suffix
from datamodules.io.delimited import find_dialect
from datamodules.io.files import other_splits
from datamodules.io.hub import hub_dataset, hub_errors, require_on_hub
from datamodules.io.records import Columns, Record, as_text
from datamodules.io.remote import RemoteFile
from datamodules.io.retrying import retried
from datamodules.io.tables import ARROW, DELIMITED, opens_as_json, read_table, table_suffix
from datamodules.io.text import read_lines, whole_lines

# How much of a hub stream the held-out part and the tokenizer's sample are drawn from.
STREAM_HEAD_BYTES = 64_000_000
STANDARD_LIBRARY_BYTES = 3_000_000
# Files are grouped into about so many parts, which processes can read side by side.
PARTS, SMALLEST_PART_BYTES = 64, 16_000_000
# A column that is empty so often is not the one that was meant.
MOSTLY_EMPTY, FEWEST_JUDGED_ROWS = 0.9, 10

File = TypeVar("File")


@dataclass(frozen=True)
class Reading:
    """How stored rows and lines become documents. The names of the fields are a part of cache keys."""

    column: str = "text"
    encoding: str | None = None
    rule: DocumentUnit = "auto"

    @property
    def columns(self) -> Columns:
        return Columns((self.column,), "Set `data.column` to the one with the text.", ("id",), only=True)

    def texts(self, records: Iterable[Record]) -> Iterator[str]:
        rows = missing = 0
        for place, values, typed in records:
            found = self.column in values or not (values or typed)
            value = values.get(self.column if found else self.columns.find(values, place))
            try:
                text = as_text(value)
            except ValueError as error:
                raise DataError(f"{place}: {error}. Repair that row, or check `data.column`.") from None
            rows, missing = rows + bool(values), missing + bool(values and not text)
            yield text
        if rows >= FEWEST_JUDGED_ROWS and missing >= MOSTLY_EMPTY * rows:
            raise DataError(
                f"`{self.column}` is empty in {missing:,} of the {rows:,} rows up to {place}. Set "
                "`data.column` to the one with the text, or remove those rows."
            )


@dataclass(frozen=True)
class Files:
    name: str
    paths: tuple[Path, ...]
    reading: Reading
    # Which are tables. Finding out takes as long as reading a small file, and each file is read twice.
    _tables: dict[Path, bool] = field(default_factory=dict, compare=False, repr=False)
    streamed: ClassVar[bool] = False

    def survey_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    def identity(self, cache: DiskCache) -> object:
        content, reading = cache.content_digest(self.paths), asdict(self.reading)
        key = [content, reading, [path.name for path in self.paths]]
        return content, cache.remembered("formats", key, lambda: list(map(self._format, self.paths))), reading

    def parts(self) -> list[Self]:
        sizes = [path.stat().st_size for path in self.paths]
        return [
            replace(
                self, paths=paths, _tables={one: self._tables[one] for one in paths if one in self._tables}
            )
            for paths in _grouped(self.paths, sizes)
        ]

    def pieces(self) -> Iterator[Piece]:
        reading = self.reading
        for path in self.paths:
            if self._is_table(path):
                records = read_table(path, reading.columns, reading.encoding)
                yield from from_rows(reading.texts(records), reading.rule)
            elif reading.rule == "auto" or reading.rule == "file":
                yield from from_blocks(read_lines(path, reading.encoding, in_blocks=True), reading.rule)
            else:
                yield from from_lines(read_lines(path, reading.encoding), reading.rule)

    def _is_table(self, path: Path) -> bool:
        if path not in self._tables:
            self._tables[path] = self._holds_rows(path)
        return self._tables[path]

    def _holds_rows(self, path: Path) -> bool:
        """By its name, or else by a first line that is a row of JSONL. A `.txt` row must have the column."""
        if table_suffix(path) or not opens_as_json(path, self.reading.encoding):
            return bool(table_suffix(path))
        try:
            row = json.loads(next(filter(str.strip, whole_lines(path, self.reading.encoding))))
        except (ValueError, RecursionError):
            return False
        return format_suffix(path) != ".txt" or (isinstance(row, dict) and self.reading.column in row)

    def _format(self, path: Path) -> str:
        """How the file is read, for the cache key.

        Version 0.1 misread some files, and its tokens for them must not be reused. So such a file gets a
        format that 0.1 did not have, or is refused here, before the cache is looked up.
        """
        encoding, suffix = self.reading.encoding, table_suffix(path)
        if suffix in DELIMITED and opens_as_json(path, encoding):
            return ".jsonl"
        if suffix in DELIMITED and (dialect := find_dialect(path, self.reading.columns, encoding)):
            rows = (line.split(dialect.delimiter) for line in dialect.lines(path, encoding))
            return f"{suffix}{' corrected' * (not dialect.quoted or any(map(dialect.repeats_header, rows)))}"
        if encoding and suffix not in ARROW:
            deque(read_lines(path, encoding, in_blocks=True), maxlen=0)
        return suffix or (".jsonl" if self._is_table(path) else "text")


@dataclass(frozen=True)
class RemoteFiles:
    name: str
    files: tuple[RemoteFile, ...]
    reading: Reading
    streamed: ClassVar[bool] = False

    def survey_bytes(self) -> int:
        return sum(file.size for file in self.files)

    def identity(self, cache: DiskCache) -> object:
        return [(file.address, file.version) for file in self.files], asdict(self.reading)

    def parts(self) -> list[Self]:
        return [replace(self, files=files) for files in _grouped(self.files, [f.size for f in self.files])]

    def pieces(self) -> Iterator[Piece]:
        for file in self.files:
            with file.local_copy() as path:
                yield from Files(self.name, (path,), self.reading).pieces()


def _grouped(files: Sequence[File], sizes: Sequence[int]) -> list[tuple[File, ...]]:
    """A file always opens a document, so each group can be read without the others."""
    groups: list[list[File]] = []
    target, room = max(sum(sizes) // PARTS, SMALLEST_PART_BYTES), 0
    for file, size in zip(files, sizes, strict=True):
        if room <= 0:
            groups.append([])
            room = target
        groups[-1].append(file)
        room -= size
    return list(map(tuple, groups))


@dataclass(frozen=True)
class HubDataset:
    name: str
    subset: str | None
    split: str
    revision: str | None
    reading: Reading
    streamed: ClassVar[bool] = True

    def survey_bytes(self) -> int:
        return STREAM_HEAD_BYTES

    def identity(self, cache: DiskCache) -> object:
        # By name, not content, so that a prepared cache is found without the network.
        return asdict(self)

    def pinned(self) -> Self:
        """At today's commit, so that parts which are read hours apart belong together."""
        return replace(self, revision=require_on_hub(self.name, self.revision) or self.revision)

    def parts(self) -> list["HubFiles"]:
        """One for each of its files, unless a document may span rows."""
        whole = self._whole
        if whole.reading.rule not in ("auto", "line"):
            return [whole]
        return [replace(whole, files={number: rows}) for number, rows in whole.files.items()]

    def pieces(self) -> Iterator[Piece]:
        return self._whole.pieces()

    @cached_property
    def _whole(self) -> "HubFiles":
        options = {"split": self.split, "revision": self.revision, "streaming": True}
        with hub_dataset(self.name, self.subset, **options) as rows:
            count = rows.num_shards
            files = {number + 1: rows.shard(count, number, contiguous=True) for number in range(count)}
        reading = self.reading
        if reading.rule == "auto" and self.name.lower() == "salesforce/wikitext":
            reading = replace(reading, rule="file")  # Its rows are lines.
        return HubFiles(self.name, self.revision, files, reading)


@dataclass(frozen=True)
class HubFiles:
    """`files` has the streamed rows of each, by its number."""

    name: str
    revision: str | None
    files: dict[int, Any]
    reading: Reading

    def pieces(self) -> Iterator[Piece]:
        return from_rows(self.reading.texts(self._records()), self.reading.rule)

    def _records(self) -> Iterator[Record]:
        for file, rows in self.files.items():
            place = f"{self.name}, file {file}"
            with hub_errors(self.name, self.revision):
                for number, row in enumerate(retried(partial(iter, rows), place), 1):
                    yield Record(f"{place}, row {number}", row)


Source = Files | RemoteFiles | HubDataset | Documents
Part = Files | RemoteFiles | HubFiles | Documents


def content_of(source: Source, cache: DiskCache) -> str:
    """Of the source's bytes, wherever they lie and however they are read. A hub's goes by its name."""
    if isinstance(source, Files):
        return cache.content_digest(source.paths)
    if isinstance(source, RemoteFiles):
        return digest([file.sha256 or file.version for file in source.files])
    return source.name


def require_one_split(sources: Sequence[Source], validation: Sequence[Source]) -> None:
    """A downloaded data set keeps its test split beside its training split."""

    def paths(source: Source) -> list[Path]:
        if isinstance(source, RemoteFiles):
            return [Path(file.address) for file in source.files]
        return list(source.paths) if isinstance(source, Files) else []

    named = {path.resolve() for source in validation for path in paths(source)}
    for source in sources:
        for other in other_splits(paths(source)):
            if other.resolve() not in named:
                raise DataError(
                    f"{source.name} holds {other}, which is not meant for training. Give `data.source` only "
                    "the files to train on, as a list or as a glob such as 'folder/*train*'."
                )


def standard_library(rule: DocumentUnit) -> Files:
    """The running Python's top-level modules, in order of name, up to a few megabytes."""
    paths, size = [], 0
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        size += path.stat().st_size
        if size > STANDARD_LIBRARY_BYTES:
            break
        paths.append(path)
    if not paths:
        raise DataError("This Python has no standard library source. Name some text with `data.source`.")
    return Files("the standard library", tuple(paths), Reading(rule=rule))


def read_sources(sources: Sequence[Source]) -> Iterator[Piece]:
    for source in sources:
        empty = True
        for piece in source.pieces():
            empty = empty and not piece.text.strip()
            yield piece
        if empty:
            raise empty_source(source)


def empty_source(source: Source) -> DataError:
    return DataError(f"{source.name} is empty. Name a file or folder that holds text.")
