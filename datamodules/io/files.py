"""Finding the files that a path, a folder or a glob names, without those that only accompany the data."""

import glob
import os
import re
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

from datamodules.errors import DataError
from datamodules.io.compression import format_suffix
from datamodules.io.tables import table_suffix
from datamodules.progress import say

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
SYSTEM_FILES = {"__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini"}
# Whole names, in lower case, of what a download keeps beside its data.
PAPERWORK = re.compile(
    r"(licen[cs]e(-[\w-]+)?|copying|notice|authors|citation|manifest)(\.txt|\.md|\.rst)?"
    r"|_success|requirements\.txt|(md5|sha\d+|check)sums?(\.\w+)?|.*\.(md5|sha\d+|crc|sig|asc|cff|bib|lock)"
    r"|(dataset_(dict|infos?)|state|manifest|(dataset-)?metadata|datapackage|croissant)\.json"
)
README = re.compile(r"(readme|changelog|dataset_card)(\.\w+)?")
CODE = re.compile(r".*\.(py|sh|bat|ps1|pl|r)")
TOOLING = re.compile(rf"makefile|{CODE.pattern}|.*\.(ipynb|ya?ml|toml|cfg|ini|log|png|jpe?g|svg|pdf)")
# Scripts that fetch or prepare data are shorter than this.
SCRIPT_BYTES = 16_000
FOR_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
NOT_FOR_TRAINING = re.compile(r"(?<![a-z])(dev|eval|val|valid|validation|test)(?![a-z])", re.IGNORECASE)


def find_files(name: str, setting: str) -> list[Path]:
    """The files in a fixed order, or none if `name` is a hub id. A local path wins over a hub id."""
    path = Path(name).expanduser()
    matches = [path] if path.exists() else list(map(Path, glob.iglob(str(path), recursive=True)))  # noqa: PTH207
    files = sorted({file for match in matches for file in (_walk(match) if match.is_dir() else [match])})
    if matches and not files:
        raise DataError(f"{name} holds no files. Name a file, or a folder with data in it.")
    named_as_file = table_suffix(path) or format_suffix(path) in (".txt", ".md")
    if not matches and (named_as_file or not HUB_ID.fullmatch(name)):
        raise DataError(
            f"`{setting}`: no file matches {name} (looking from {Path.cwd()}). "
            "Give a file, a folder, a glob, or a hub id in the form OWNER/NAME."
        )
    for file in files:
        if not file.is_file():
            raise DataError(f"{file} is a broken link, a pipe or a device. Name regular files only.")
    return without_strays(files, name, lambda file: file.stat().st_size)


def without_strays(files: list[Path], name: str, size: Callable[[Path], int]) -> list[Path]:
    if strays := _strays(files, size):
        listed = ", ".join(file.name for file in sorted(strays)[:8]) + ", ..." * (len(strays) > 8)
        say(f"Skipped {len(strays):,} of the files in {name}, which are not data: {listed}")
    return [file for file in files if file not in strays]


def _walk(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise DataError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")

    files: list[Path] = []
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = sorted(
            name for name in folders if is_visible(name) and Path(parent, name).resolve() not in visited
        )
        files += [Path(parent, name) for name in names if is_visible(name)]
    return files


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in SYSTEM_FILES


def _strays(files: list[Path], size: Callable[[Path], int]) -> set[Path]:
    """Scripts are strays beside tables or among text files. In a folder of source code, they are the data."""
    paperwork, readmes, tooling = (
        {file for file in files if pattern.fullmatch(file.name.lower())}
        for pattern in (PAPERWORK, README, TOOLING)
    )
    rest = set(files) - paperwork - readmes - tooling
    code = sum(size(file) for file in tooling if CODE.fullmatch(file.name.lower()))
    if code > SCRIPT_BYTES and all(total < code for total in accumulate(map(size, rest))):
        return paperwork | {file for file in tooling if not CODE.fullmatch(file.name.lower())}
    if any(table_suffix(file) or format_suffix(file) == ".jl" for file in rest):
        return paperwork | readmes | tooling
    texts = {file for file in rest if re.fullmatch(r"(\.txt|\.\d+)?", format_suffix(file))}
    return paperwork | tooling if texts and len(texts) >= len(tooling | (rest - texts)) else set()


def other_splits(files: list[Path]) -> list[Path]:
    """Those for validation or testing, where most files are named as splits and some are for training."""
    data = [file for file in files if not CODE.fullmatch(file.name.lower())]
    root = os.path.commonpath([file.absolute().parent for file in data]) if data else ""
    names = {file: str(file.absolute().relative_to(root)) for file in data}
    training = {file for file in data if FOR_TRAINING.search(names[file])}
    others = [file for file in data if file not in training and NOT_FOR_TRAINING.search(names[file])]
    return others if training and 2 * (len(training) + len(others)) > len(files) else []
