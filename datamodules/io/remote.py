"""Files at an fsspec address, such as s3://bucket/folder or gs://bucket/*.parquet."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import fsspec

from datamodules.cache import file_digest
from datamodules.errors import DataError, first_line
from datamodules.io.files import is_visible, without_strays
from datamodules.io.retrying import retried
from datamodules.io.secrets import HIDDEN, conceal, reveal

# What stores call a file's checksum. Without one, a time stamp can miss an edit, so the content is hashed.
CHECKSUMS = {"etag", "md5hash", "crc32c", "content-md5", "digest", "sha", "blob_id"}
# More would take too long at each start, so larger sources go by their sizes and times.
MOST_HASHED_BYTES = 256_000_000


@dataclass(frozen=True)
class RemoteFile:
    """It is sent to other processes, so it holds addresses without their secrets.

    Attributes:
        source: The address that it was found under.
        version: Changes whenever the file does.
        sha256: Of its content, where that was read.
    """

    source: str
    address: str
    size: int
    version: str
    sha256: str = ""

    @property
    def name(self) -> str:
        return _local_form(self.address).name

    @contextmanager
    def local_copy(self) -> Iterator[Path]:
        """So that it is read exactly as a local file is, and a failed download has given no text yet."""
        with tempfile.TemporaryDirectory(prefix="attnlab-") as folder:
            copy = Path(folder, self.name)
            with _errors(self.address):
                system, _ = fsspec.core.url_to_fs(reveal(self.source))
                list(retried(lambda: [system.get_file(reveal(self.address), str(copy))], self.address))
            try:
                yield copy
            except DataError as error:
                raise DataError(str(error).replace(str(copy), self.address)) from error


def is_address(name: str) -> bool:
    return "://" in name


def find_remote(address: str, setting: str) -> list[RemoteFile]:
    """A file, a folder or a glob gives the files that it would give on a local disk, in the same order."""
    address = conceal(address)
    if HIDDEN in reveal(address):
        raise DataError(f"`{setting}` is {address}, whose secret is never stored. Give the whole address.")
    with _errors(address):
        system, path = fsspec.core.url_to_fs(reveal(address))
        matches = [path] if system.exists(path) else _glob(system, path)
        paths = {_local_form(file): file for match in matches for file in _files_in(system, match)}
        kept = without_strays(sorted(paths), address, lambda one: system.size(paths[one]))
        found = {paths[one]: system.info(paths[one]) for one in kept}
        files = [_described(system, address, file, about) for file, about in found.items()]
    if not files:
        raise DataError(f"`{setting}`: no file matches {address}. Give a file, a folder or a glob.")
    checksummed = all(CHECKSUMS & {key.lower() for key in about} for about in found.values())
    too_large = sum(file.size for file in files) > MOST_HASHED_BYTES
    return files if checksummed or too_large else list(map(_hashed, files))


def _glob(system: Any, pattern: str) -> list[str]:
    """Unlike Python's, fsspec's wildcards match hidden files, such as a notebook's checkpoints."""
    named = [part for part in pattern.split("/") if part.startswith(".")]

    def is_wanted(part: str) -> bool:
        return not part.startswith(".") or any(fnmatchcase(part, one) for one in named)

    return [path for path in system.glob(pattern) if all(map(is_wanted, path.split("/")))]


def _described(system: Any, source: str, path: str, about: dict[str, Any]) -> RemoteFile:
    # Over HTTP, `ukey` depends on the address alone.
    version = [system.ukey(path), *map(about.get, ("size", "ETag", "Last-Modified"))]
    return RemoteFile(source, conceal(system.unstrip_protocol(path)), about["size"] or 0, str(version))


def _hashed(file: RemoteFile) -> RemoteFile:
    with file.local_copy() as path:
        content = file_digest(path)
    return replace(file, version=content, sha256=content)


def _files_in(system: Any, path: str) -> list[str]:
    if system.isfile(path):
        return [path]
    # Object stores list a folder's marker as a file whose name ends in a slash.
    inside = (file for file in system.find(path) if not file.endswith("/"))
    return [file for file in inside if all(map(is_visible, file.removeprefix(path).split("/")))]


def _local_form(path: str) -> Path:
    return Path(path.partition("?")[0] if is_address(path) else path)


@contextmanager
def _errors(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each file system has errors of its own.
        raise DataError(
            f"Cannot read {address}: {first_line(error)}. Check the address and your credentials, and that "
            "fsspec's package for it is installed, such as s3fs or gcsfs."
        ) from None  # The cause would print the whole address.
