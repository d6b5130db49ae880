"""From text to a tokenizer and token files in the cache. Nothing is made twice."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import tokenizers

from datamodules.cache import ABOUT, FORMAT, DiskCache, digest
from datamodules.corpus.documents import END_OF_TEXT, Piece, recut
from datamodules.corpus.held_out import KEPT_BYTES, first_documents, lost_share, text_digest
from datamodules.corpus.overlap import Overlap
from datamodules.corpus.sources import HubDataset, Part, Source
from datamodules.corpus.splitting import CorpusSplit, nothing_left
from datamodules.corpus.tokens.prepared import DOCUMENTS, Prepared, open_entry, token_entry, training_stems
from datamodules.corpus.tokens.shards import Shard, Tokenizing, encoder_of, load_segment
from datamodules.corpus.tokens.token_files import Segment, TokenStream, write_tokens
from datamodules.corpus.tokens.workers import Workers
from datamodules.errors import DataError
from datamodules.io.locks import Use
from datamodules.progress import progress, say
from datamodules.tokenizer import fast
from datamodules.tokenizer.streaming import PIECE_CHARACTERS, TOKEN_SEAMS, Encoder
from datamodules.tokenizer.tokenizer import Tokenizer

SAMPLE_BYTES_PER_TOKEN = 1000
SMALLEST_SAMPLE_BYTES = 4_000_000
LARGEST_SAMPLE_BYTES = 64_000_000
LARGEST_REREAD_BYTES = 64_000_000


@dataclass
class Preparation:
    """Everything that decides the tokens. With no `sources`, only the validation side is made.

    Attributes:
        limits: The most tokens of each training stream. There is one for all sources, or one for each.
    """

    cache: DiskCache
    sources: Sequence[Source]
    validation: Sequence[Source]
    holdout: float
    validation_bytes: int | None
    limits: Sequence[int | None]
    tokenizer: Tokenizer | None
    vocab_size: int
    workers: Workers = field(default_factory=Workers)
    _work: tuple[Path, Use] | None = None

    def prepare(self) -> Prepared:
        with closing(self.workers):
            tokenizer = self._trained_tokenizer() if self.tokenizer is None else self.tokenizer
            key = self._key(tokenizer)
            write = partial(self._write, tokenizer=tokenizer)
            folder = token_entry(self.cache, key, len(self.limits), write, self._names)
        if self._work:
            shards, self._work = self._work[0], None  # This closes its lock's file, which NFS would keep.
            shutil.rmtree(shards, ignore_errors=True)
            encoder_of.cache_clear()
        text = json.loads((folder / "text.json").read_bytes()) if (folder / "text.json").exists() else {}
        if "lost" not in text:
            text = (
                self.cache.remembered("text facts", key, lambda: self._text_facts(folder, tokenizer)) | text
            )
        return open_entry(folder, len(self.limits), tokenizer, text["validation"], text["lost"])

    def _key(self, tokenizer: Tokenizer | None) -> list[object]:
        """By the tokenizer itself, so a checkpoint's copy of a trained one finds the same tokens."""
        own = (
            [self.vocab_size] if tokenizer is None else [digest(tokenizer.backend.to_str()), tokenizer.eos_id]
        )
        return [self._text_key, *own, *(self.limits or [None])]

    @property
    def _names(self) -> list[str]:
        return [source.name for source in self.sources or self.validation]

    @cached_property
    def _text_key(self) -> object:
        sides = [[source.identity(self.cache) for source in side] for side in (self.sources, self.validation)]
        return sides, None if self.validation else self.holdout, self.validation_bytes

    @cached_property
    def _pinned(self) -> list[list[Source]]:
        sides = (self.sources, self.validation)
        return [[one.pinned() if isinstance(one, HubDataset) else one for one in side] for side in sides]

    def _work_folder(self) -> Path:
        """Holds the shards until the entry is whole."""
        if self._work is None:
            commits = [one.revision for side in self._pinned for one in side if isinstance(one, HubDataset)]
            key = [FORMAT, self._key(self.tokenizer), commits, fast.allowed()]
            folder = self.cache.root / "shards" / digest(key)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / ABOUT).write_text(json.dumps({"sources": self._names}))
            self._work = folder, Use(folder / ABOUT)
        return self._work[0]

    @cached_property
    def _split(self) -> CorpusSplit:
        wanted = min(
            max(SAMPLE_BYTES_PER_TOKEN * self.vocab_size, SMALLEST_SAMPLE_BYTES), LARGEST_SAMPLE_BYTES
        )
        sample, (sources, validation) = wanted if self.tokenizer is None else 0, self._pinned
        return CorpusSplit(
            sources,
            validation,
            self.holdout,
            self.validation_bytes,
            sample,
            self._work_folder(),
            self.workers,
        )

    def _trained_tokenizer(self) -> Tokenizer:
        def train(folder: Path) -> None:
            texts = self._split.training_sample()
            size = sum(len(text.encode()) for text in texts)
            say(f"Training a tokenizer of up to {self.vocab_size:,} tokens on {size / 1e6:,.1f} MB")
            Tokenizer.train(texts, self.vocab_size).backend.save(str(folder / "tokenizer.json"))
            (folder / ABOUT).write_text(json.dumps({"sources": self._names}))

        key = [self._text_key, self.vocab_size]
        file = self.cache.entry("tokenizers", key, train, ["tokenizer.json"]) / "tokenizer.json"
        backend = tokenizers.Tokenizer.from_file(str(file))
        return Tokenizer(backend, backend.get_vocab()[END_OF_TEXT])

    def _text_facts(self, folder: Path, tokenizer: Tokenizer) -> dict[str, Any]:
        """For an entry that lacks them. Where reading its text again would be slow, that is decoded."""
        sources, stream = [] if self.validation else self.sources, TokenStream(folder / "validation")
        streamed = any(source.streamed for source in (*sources, *self.validation))
        if streamed or sum(source.survey_bytes() for source in sources) > LARGEST_REREAD_BYTES:
            texts = list(map(tokenizer.decode, stream.documents()))
            kept = sum(len(text.encode()) for text in texts) / stream.header.bytes
            return {"validation": text_digest(texts), "lost": abs(1 - kept)}
        split = CorpusSplit(sources, self.validation, self.holdout, self.validation_bytes, 0)
        return {
            "validation": text_digest(piece.text for piece in split.validation()),
            "lost": lost_share(first_documents(split.validation()), tokenizer, stream.mapped_documents()),
        }

    def _write(self, folder: Path, tokenizer: Tokenizer) -> None:
        state, overlap = json.dumps(tokenizer.to_dict()), Overlap(self._split.known)
        self._write_validation(folder, tokenizer, encoder_of(state))
        numbers = range(len(self.sources))
        groups = [[number] for number in numbers] if len(self.limits) > 1 else [list(numbers)]
        for stem, limit, group in zip(
            training_stems(folder, len(self.limits)), self.limits, groups, strict=False
        ):
            shards = list(self._tokenize(group, state, limit))
            overlap.removed_bytes += sum(shard.removed_bytes for _, shard in shards)
            overlap.runs_left_in.update(*(shard.runs_left_in for _, shard in shards))
            segments = (load_segment(*one) for one in progress("Joining the shards", shards, unit="shard"))
            if not write_tokens(stem, segments, tokenizer.eos_id, len(tokenizer), limit).tokens:
                raise nothing_left(self.sources[group[0]] if len(groups) > 1 else None)
        skipped = {"skipped_rows": self._split.empty_rows.count}
        counts = {"removed_bytes": overlap.removed_bytes, "validation_overlap": overlap.share_left_in}
        (folder / "overlap.json").write_text(json.dumps(skipped | (counts if self.sources else {})))

    def _write_validation(self, folder: Path, tokenizer: Tokenizer, encoder: Encoder) -> None:
        content, first = hashlib.sha256(), list[Piece]()

        def text() -> Iterator[Piece]:
            with progress(
                "Tokenizing the validation text", total=self._split.validation_size, unit="B"
            ) as bar:
                for piece in self._split.validation():
                    content.update(data := piece.text.encode())
                    first.extend([piece] if bar.n < KEPT_BYTES else [])
                    bar.update(len(data))
                    yield piece

        pieces = encoder.encode(recut(text(), PIECE_CHARACTERS, TOKEN_SEAMS))
        segments = (Segment.of([piece], tokenizer.eos_id) for piece in pieces)
        if not write_tokens(folder / "validation", segments, tokenizer.eos_id, len(tokenizer)).bytes:
            raise DataError("The validation text is blank. Raise `data.validation_bytes`.")
        texts = first_documents(first)
        lost = lost_share(texts, tokenizer, TokenStream(folder / "validation").mapped_documents())
        (folder / "text.json").write_text(json.dumps({"validation": content.hexdigest(), "lost": lost}))
        (folder / DOCUMENTS).write_text(json.dumps(texts))

    def _tokenize(
        self, numbers: list[int], tokenizer: str, limit: int | None
    ) -> Iterator[tuple[Path, Shard]]:
        """The shards of these sources, until they hold `limit` tokens."""
        split, sources = self._split, {number: self._pinned[0][number] for number in numbers}
        # Another version of `tokenizers` may train another tokenizer from the same text.
        folder = self._work_folder() / digest(tokenizer)[:8]
        parts: dict[int, Sequence[Part]] = {number: source.parts() for number, source in sources.items()}
        tasks = [
            Tokenizing(part, folder / f"{number}-{n}", split.passage_size, split.known, tokenizer, limit)
            for number in numbers
            for n, part in enumerate(parts[number])
        ]
        size = None if any(one.streamed for one in sources.values()) else sum(split.sizes[n] for n in numbers)
        # A token is at least a byte, so a limit above the size will not be reached.
        by_tokens, tokens = limit is not None and (size is None or limit < size), 0
        total, unit = (limit, "token") if by_tokens else (size, "B")
        with (
            progress("Tokenizing the training text", total=total, unit=unit) as bar,
            closing(self.workers.ahead(tasks)) as ready,
        ):
            for path, shard in (one for task in ready for one in task.shards()):
                yield path, shard
                bar.update(min(shard.tokens, bar.total - tokens) if by_tokens else shard.size)
                tokens += shard.tokens
                if limit is not None and tokens > limit:
                    return
