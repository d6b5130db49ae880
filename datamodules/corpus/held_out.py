"""Validation text as documents: the copy that a run keeps, and how much of it a tokenizer loses."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from datamodules.cache import DiskCache, digest
from datamodules.corpus.documents import Piece, first_bytes
from datamodules.io.atomic import write_text
from datamodules.tokenizer.streaming import Integers
from datamodules.tokenizer.tokenizer import Tokenizer

KEPT_BYTES = 16_000_000
# A normaliser's odd character stays below this share, and leaves bits per byte as they are.
LOSSY_SHARE = 0.001
TESTED_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Documents:
    """Text in memory, as a source."""

    name: str
    texts: Sequence[str]
    streamed: ClassVar[bool] = False

    def survey_bytes(self) -> int:
        return sum(map(len, self.texts))

    def identity(self, cache: DiskCache) -> object:
        return digest(list(self.texts))

    def parts(self) -> list["Documents"]:
        return [self]

    def pieces(self) -> Iterator[Piece]:
        return (Piece(text, opens=True) for text in self.texts)


def first_documents(pieces: Iterable[Piece]) -> list[str]:
    """Those in the first `KEPT_BYTES`."""
    documents: list[list[str]] = []
    for text, opens in first_bytes(pieces, KEPT_BYTES):
        if opens or not documents:
            documents.append([])
        documents[-1].append(text)
    return list(map("".join, documents))


def text_digest(texts: Iterable[str]) -> str:
    content = hashlib.sha256()
    for text in texts:
        content.update(text.encode())
    return content.hexdigest()


def lost_share(texts: Sequence[str], tokenizer: Tokenizer, tokens: Iterable[Integers]) -> float:
    """The share of the first texts' characters that their tokens do not give back, but for outer spaces."""
    lost = tested = 0
    # A stream has no document for a blank text.
    for whole, ids in zip(filter(str.strip, texts), tokens, strict=False):
        text = whole[: TESTED_CHARACTERS - tested].strip()
        if (decoded := tokenizer.decode(ids[: len(text.encode()) + 64].tolist()).strip()) != text:
            lost += (Counter(text) - Counter(decoded)).total()
        if (tested := tested + len(whole)) >= TESTED_CHARACTERS:
            break
    return lost / max(min(tested, TESTED_CHARACTERS), 1)


def write_documents(path: Path, texts: Iterable[str]) -> None:
    """As JSONL that `data.validation` reads."""
    write_text(path, "".join(json.dumps({"text": text}) + "\n" for text in texts))


def holds_documents(path: Path, expected: str) -> bool:
    """Whether the file of `write_documents` still has the text with this digest."""
    try:
        return text_digest(json.loads(line)["text"] for line in path.read_bytes().splitlines()) == expected
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False
