"""A cache entry of tokens: a stream for validation, and one or more for training."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from datamodules.cache import ABOUT, DiskCache
from datamodules.corpus.documents import Piece
from datamodules.corpus.held_out import first_documents
from datamodules.corpus.tokens.token_files import TokenStream, damaged_part, part_paths, read_header
from datamodules.tokenizer.tokenizer import Tokenizer

DOCUMENTS = "documents.json"


@dataclass(frozen=True)
class Prepared:
    folder: Path
    tokenizer: Tokenizer
    train: list[TokenStream]
    """One stream of all sources, or in a mixture one for each."""
    validation: TokenStream
    validation_digest: str
    """Identifies the validation text, whatever the tokenizer."""
    lost_share: float = 0.0
    """Of the validation text's characters, that its tokens do not give back."""
    removed_bytes: int = 0
    """Source text kept out of training: the held-out part, and copies of validation text."""
    validation_overlap: float = 0.0
    """The share of the validation lines that training still holds."""
    skipped_rows: int = 0
    """Those without text, among the rows that were read."""

    @property
    def has_text(self) -> bool:
        """Whether the validation text is stored beside its tokens."""
        return (self.folder / DOCUMENTS).exists()

    def validation_texts(self) -> list[str]:
        """The first documents. Tokens that came without their text are decoded."""
        if self.has_text:
            return list(json.loads((self.folder / DOCUMENTS).read_bytes()))
        return first_documents(Piece(self.tokenizer.decode(ids), True) for ids in self.validation.documents())


def training_stems(folder: Path, count: int) -> list[Path]:
    return [folder / f"train{number or ''}" for number in range(count)]


def token_entry(
    cache: DiskCache, key: object, streams: int, write: Callable[[Path], None], names: Sequence[str]
) -> Path:
    """The folder with so many training streams, which `write` fills if need be. `names` describe it."""

    def stems(folder: Path) -> list[Path]:
        return [*training_stems(folder, streams), folder / "validation"]

    def build(folder: Path) -> None:
        write(folder)
        (folder / ABOUT).write_text(json.dumps({"sources": list(names)}))
        for stem in stems(folder):
            cache.verify(part_paths(stem), read_header(stem).digest, just_written=True)

    def find_damage(folder: Path) -> Path | None:
        return next(filter(None, (damaged_part(stem, cache) for stem in stems(folder))), None)

    required = ["overlap.json", *(f"{stem}.json" for stem in stems(Path()))]
    return cache.entry("tokens", key, build, required, find_damage)


def open_entry(folder: Path, streams: int, tokenizer: Tokenizer, text: str, lost: float = 0.0) -> Prepared:
    train = list(map(TokenStream, training_stems(folder, streams)))
    overlap = json.loads((folder / "overlap.json").read_bytes())
    return Prepared(folder, tokenizer, train, TokenStream(folder / "validation"), text, lost, **overlap)
