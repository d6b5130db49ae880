"""Copies token files into the cache. Their documents, bytes and overlap are those of their text."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datamodules.cache import DiskCache, digest
from datamodules.corpus.documents import Piece, recut
from datamodules.corpus.overlap import KnownText, Overlap
from datamodules.corpus.passages import passages
from datamodules.corpus.sources import Source
from datamodules.corpus.splitting import HOLDOUT_BYTES, nothing_left
from datamodules.corpus.tokens.binary import File, files_of, opened_ids, token_files, unpacked_size
from datamodules.corpus.tokens.prepared import Prepared, open_entry, token_entry, training_stems
from datamodules.corpus.tokens.token_files import Segment, TokenStream, write_tokens
from datamodules.errors import DataError
from datamodules.io.files import NOT_FOR_TRAINING
from datamodules.progress import progress, say
from datamodules.tokenizer.spelling import Spelling
from datamodules.tokenizer.streaming import PIECE_CHARACTERS, TOKEN_SEAMS, Encoded, Encoder, Integers
from datamodules.tokenizer.tokenizer import Tokenizer

BLOCK_TOKENS = 2**21
# A longer document is taken in parts, and a line that spans two of them is not compared.
LONGEST_DOCUMENT = 2**22
USUAL_TOKEN_BYTES = 4
# What nanoGPT's and llm.c's scripts leave in the same folder.
BESIDE_TOKENS = re.compile(
    r"input\.txt|tiny_shakespeare\.txt|meta\.pkl|prepare\.py|readme\.md", re.IGNORECASE
)


class Document(NamedTuple):
    tokens: Encoded
    data: bytes

    @property
    def passages(self) -> list[Piece]:
        first, *others = passages([Piece(self.data.decode(errors="replace"), True)])
        return [Piece(first.text, self.tokens.opens), *others]


@dataclass(frozen=True)
class TokenImport:
    """As `Preparation`, for sources of token files."""

    cache: DiskCache
    sources: Sequence[Source]
    validation: Sequence[Source]
    holdout: float
    validation_bytes: int | None
    limits: Sequence[int | None]
    tokenizer: Tokenizer

    def prepare(self) -> Prepared:
        (groups, validation), tokenizer = self._files, self.tokenizer
        content = [[self._identity(file) for file in files] for files in (*groups, validation)]
        own = [digest(tokenizer.backend.to_str()), tokenizer.eos_id, tokenizer.bos_id, tokenizer.prefix_ids]
        split = [None if validation else self.holdout, self.validation_bytes]
        key = ["token files", content, split, own, self.limits]
        names = [source.name for source in self.sources or self.validation]
        folder = token_entry(self.cache, key, len(groups), self._write, names)
        text = json.loads((folder / "text.json").read_bytes())
        return open_entry(folder, len(groups), tokenizer, text["validation"], text["lost"])

    @cached_property
    def _files(self) -> tuple[list[list[File]], list[File]]:
        """Those of each training stream, and those for validation."""
        for source in (*self.sources, *self.validation):
            own = token_files(source)
            rest = [f.name for f in files_of(source) if f not in own and not BESIDE_TOKENS.fullmatch(f.name)]
            if rest or not own:
                raise DataError(
                    f"{rest[0] if rest else source.name} is text, and other data is in .bin files. Give "
                    "`data.source` and `data.validation` either text or token files, as by 'folder/*.bin'."
                )
        validation = [file for source in self.validation for file in token_files(source)]
        taken = list(map(self._identity, validation))
        groups = [[f for f in token_files(one) if self._identity(f) not in taken] for one in self.sources]
        for source, files in zip(self.sources, groups, strict=True):
            if not files:
                raise DataError(f"{source.name} is the validation set. Give `data.source` other tokens.")
            others = [file.name for file in files if NOT_FOR_TRAINING.search(file.name)]
            if 0 < len(others) < len(files):
                raise DataError(
                    f"{source.name} holds {others[0]}, which is not meant for training. Name that with "
                    "`data.validation`, or give `data.source` a glob such as 'folder/*train*.bin'."
                )
        return groups if len(self.limits) != 1 else [[file for files in groups for file in files]], validation

    def _identity(self, file: File) -> str:
        return self.cache.content_digest([file]) if isinstance(file, Path) else file.address + file.version

    @cached_property
    def _spelling(self) -> Spelling:
        return Spelling(self.tokenizer)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.tokenizer)

    def _write(self, folder: Path) -> None:
        groups, validation = self._files
        tails = [] if validation else [self._tail(files, len(groups)) for files in groups]
        held_out = [self._blocks(validation)] if validation else [[tail] for tail, _ in tails]
        overlap = Overlap(KnownText(remove_lines=not validation))
        self._write_validation(folder, chain.from_iterable(map(self._documents, held_out)), overlap.known)
        for number, stem in enumerate(training_stems(folder, len(groups))):
            documents = self._documents(self._blocks(groups[number], tails[number][1] if tails else {}))
            pieces = (piece for one in documents for piece in self._without(overlap, one))
            if not self._write_stream(stem, pieces, self.limits[number]).header.tokens:
                raise nothing_left(self.sources[number] if len(groups) > 1 else None)
        counts = {"removed_bytes": overlap.removed_bytes, "validation_overlap": overlap.share_left_in}
        (folder / "overlap.json").write_text(json.dumps(counts if groups else {}))

    def _write_validation(self, folder: Path, documents: Iterable[Document], known: KnownText) -> None:
        content = hashlib.sha256()

        def pieces() -> Iterator[Encoded]:
            size = 0
            for document in self._first_bytes(documents):
                content.update(document.data)
                for text, _ in document.passages:
                    known.learn(text, by_line=known.remove_lines or size < HOLDOUT_BYTES)
                    size += len(text.encode())
                yield document.tokens

        stream = self._write_stream(folder / "validation", pieces())
        if not stream.header.bytes:
            raise DataError(
                "The validation tokens hold no text. Check `data.validation` and `data.validation_bytes`."
            )
        start = self.tokenizer.decode(stream.ids[1:25].tolist())
        say(f"With this tokenizer, the validation tokens begin {start!r}")
        lost = float(np.isin(stream.ids[:BLOCK_TOKENS], self._spelling.unknown).mean())
        (folder / "text.json").write_text(json.dumps({"validation": content.hexdigest(), "lost": lost}))

    def _write_stream(self, stem: Path, pieces: Iterable[Encoded], limit: int | None = None) -> TokenStream:
        def segments() -> Iterator[Segment]:
            batch, size = [], 0
            for piece in pieces:
                batch.append(piece)
                if (size := size + len(piece.ids)) >= min(BLOCK_TOKENS, limit or BLOCK_TOKENS):
                    yield Segment.of(batch, eos_id)
                    batch, size = [], 0
            yield Segment.of(batch, eos_id)

        eos_id = self.tokenizer.eos_id
        write_tokens(stem, segments(), eos_id, len(self.tokenizer), limit)
        return TokenStream(stem)

    def _documents(self, blocks: Iterable[Integers]) -> Iterator[Document]:
        """What lies between separators, unless it is blank."""
        for ids, opens in _split(blocks, self._spelling.separators):
            data, sizes = self._spelling.of(ids, opens)
            if data.decode(errors="replace").strip():
                yield Document(Encoded(ids, sizes, len(data), opens), data)

    def _without(self, overlap: Overlap, document: Document) -> Iterable[Encoded]:
        """Only a document that loses some of its text is tokenized again."""
        before, kept = overlap.removed_bytes, list(overlap.remove(document.passages))
        if overlap.removed_bytes == before:
            return [document.tokens._replace(opens=kept[0].opens)]
        return self._encoded(kept)

    def _first_bytes(self, documents: Iterable[Document]) -> Iterator[Document]:
        left = self.validation_bytes
        for document in documents:
            if left is not None and (left := left - len(document.data)) < 0:
                text = document.data[:left].decode(errors="ignore")
                if text.strip():
                    parts = list(self._encoded([Piece(text, True)]))
                    ids, sizes = (np.concatenate([part[n] for part in parts]) for n in (0, 1))
                    yield Document(
                        Encoded(ids, sizes, len(text.encode()), document.tokens.opens), text.encode()
                    )
                return
            yield document

    def _encoded(self, pieces: Iterable[Piece]) -> Iterator[Encoded]:
        return self._encoder.encode(recut(pieces, PIECE_CHARACTERS, TOKEN_SEAMS))

    def _tail(self, files: list[File], streams: int) -> tuple[Integers, dict[int, int]]:
        """The last tokens, which nanoGPT too holds out, and how many come from each file, by its place."""
        tokens = sum(map(unpacked_size, files)) // (2 if len(self.tokenizer) <= 2**16 else 4)
        most = (self.validation_bytes or HOLDOUT_BYTES) // USUAL_TOKEN_BYTES // streams
        wanted, parts = max(min(round(self.holdout * tokens), most), 1), dict[int, Integers]()
        for place, file in reversed(list(enumerate(files))):
            with opened_ids(file) as ids:
                parts = {place: self._checked(ids[-wanted:], file)} | parts
            if not (wanted := wanted - len(parts[place])):
                break
        return np.concatenate(list(parts.values())), {place: len(ids) for place, ids in parts.items()}

    def _blocks(self, files: list[File], without: Mapping[int, int] = {}) -> Iterator[Integers]:
        """A document may go on in the next file, as in llm.c's shards."""
        for place, file in enumerate(progress("Copying tokens", files, unit="file")):
            with opened_ids(file) as ids:
                end = len(ids) - without.get(place, 0)
                for start in range(0, end, BLOCK_TOKENS):
                    yield self._checked(ids[start : min(start + BLOCK_TOKENS, end)], file)

    def _checked(self, stored: NDArray[Any], file: File) -> Integers:
        ids, tokenizer = np.array(stored, np.int64), self.tokenizer
        if ids.max() >= len(tokenizer):
            raise DataError(
                f"{file.name} has the id {ids.max():,}, and the tokenizer has {len(tokenizer):,} tokens. "
                "Set `data.tokenizer` to the one that wrote the file."
            )
        if stored.itemsize == 2 and len(tokenizer) > 2**16:
            raise DataError(
                f"{file.name} holds ids of 16 bits, and the tokenizer needs more bits. Set `data.tokenizer` "
                "to the one that wrote the file. Ids of 32 bits need llm.c's header."
            )
        return ids


def _split(blocks: Iterable[Integers], separators: Sequence[int]) -> Iterator[tuple[Integers, bool]]:
    """The runs of other ids, each with whether it opens a document."""
    rest, opens = np.empty(0, np.int64), True
    for block in chain(blocks, [np.array(separators[:1])]):
        ids, start = np.concatenate([rest, block]), 0
        for end in np.flatnonzero(np.isin(ids, separators)).tolist():
            if end > start:
                yield ids[start:end], opens
            start, opens = end + 1, True
        if len(rest := ids[start:]) >= LONGEST_DOCUMENT:
            yield rest, opens
            rest, opens = rest[:0], False
