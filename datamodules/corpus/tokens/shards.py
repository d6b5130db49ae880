"""A part of a corpus, tokenized into shards that are each stored as soon as they are finished."""

import json
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from itertools import count, islice
from pathlib import Path

import numpy as np

from datamodules.corpus.documents import Cutter, Piece, up_to
from datamodules.corpus.overlap import KnownText, Overlap
from datamodules.corpus.passages import passages
from datamodules.corpus.sources import Part
from datamodules.corpus.tokens.token_files import Segment
from datamodules.errors import DataError
from datamodules.io.atomic import staged
from datamodules.tokenizer.fast import Disagreement
from datamodules.tokenizer.streaming import LEAD_CHARACTERS, PIECE_CHARACTERS, TOKEN_SEAMS, Encoder
from datamodules.tokenizer.tokenizer import Tokenizer

SHARD_CHARACTERS, SMALLEST_SHARD = 2**22, 2**18
DAMAGE = (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile)


@dataclass(frozen=True)
class Shard:
    """What a shard holds, and where the next one goes on. So a cut between shards changes no token.

    Attributes:
        passages: Those of the part that have been read, up to this shard's end.
        size: The bytes of its own passages.
        rest: The text that waits for the next shard, and `rest_opens` whether it opens a document.
    """

    tokens: int = 0
    size: int = 0
    dropped: int = 0
    removed_bytes: int = 0
    runs_left_in: list[int] = field(default_factory=list)
    passages: int = 0
    after_gap: bool = False
    rest: str = ""
    rest_opens: bool = True
    lead: str = ""
    last: bool = False


@dataclass(frozen=True)
class Tokenizing:
    """The task for one part. `tokenizer` is `Tokenizer.to_dict` in JSON, and `limit` the whole stream's."""

    part: Part
    folder: Path
    passage_size: int
    known: KnownText
    tokenizer: str
    limit: int | None

    def is_done(self) -> bool:
        stored = [shard for _, shard in self._stored()]
        return bool(stored) and (stored[-1].last or self._has_enough(sum(shard.tokens for shard in stored)))

    def work(self) -> None:
        tokens = 0
        for _, shard in self.shards():
            if self._has_enough(tokens := tokens + shard.tokens):
                break

    def shards(self) -> Iterator[tuple[Path, Shard]]:
        """Those that are stored, and then new ones for as long as they are asked for."""
        # The verdict is stored, since it reaches back to the shards of every process and every earlier try.
        if (verdict := self.folder.with_name("untrusted.txt")).exists():
            raise Disagreement(verdict.read_text("utf-8"))
        stored = list(self._stored())
        yield from stored
        shard = stored[-1][1] if stored else Shard()
        text = islice(passages(self.part.pieces(), self.passage_size), shard.passages, None)
        for path in map(self._path, count(len(stored))):
            if shard.last:
                return
            try:
                segment, shard = self._next(shard, text)
            except Disagreement as error:
                verdict.parent.mkdir(parents=True, exist_ok=True)
                verdict.write_text(str(error), "utf-8")
                raise
            _store(path, segment, shard)
            yield path, shard

    def _next(self, before: Shard, text: Iterator[Piece]) -> tuple[Segment, Shard]:
        # A small limit should not cost a large shard.
        taken, last = up_to(text, min(max(self.limit or SHARD_CHARACTERS, SMALLEST_SHARD), SHARD_CHARACTERS))
        overlap = Overlap(self.known, before.after_gap)
        cutter = Cutter(PIECE_CHARACTERS, TOKEN_SEAMS, Piece(before.rest, before.rest_opens))
        pieces = list(cutter.cut(overlap.remove(taken), last))
        encoder = encoder_of(self.tokenizer)
        segment = Segment.of(encoder.encode(pieces, before.lead), encoder.eos_id)
        return segment, Shard(
            tokens=len(segment.ids),
            size=sum(len(piece.text.encode()) for piece in taken),
            dropped=segment.dropped,
            removed_bytes=overlap.removed_bytes,
            runs_left_in=sorted(overlap.runs_left_in),
            passages=before.passages + len(taken),
            after_gap=overlap.after_gap,
            rest=cutter.rest.text,
            rest_opens=cutter.rest.opens,
            lead=pieces[-1].text[-LEAD_CHARACTERS:] if pieces else before.lead,
            last=last,
        )

    def _has_enough(self, tokens: int) -> bool:
        return self.limit is not None and tokens > self.limit

    def _stored(self) -> Iterator[tuple[Path, Shard]]:
        """Up to the first that is missing or cut."""
        with suppress(*DAMAGE):
            for path in map(self._path, count()):
                with zipfile.ZipFile(path) as file:
                    shard = Shard(**json.loads(file.read("shard.json")))
                yield path, shard

    def _path(self, number: int) -> Path:
        return self.folder / f"{number}.npz"


@lru_cache(maxsize=1)
def encoder_of(tokenizer: str) -> Encoder:
    """A worker gets the same tokenizer with each task, and loading it is slow."""
    return Encoder(Tokenizer.from_dict(json.loads(tokenizer)))


def _store(path: Path, segment: Segment, shard: Shard) -> None:
    whole = (segment.ids, segment.sizes, segment.starts)
    arrays = (array.astype(np.min_scalar_type(array.max(initial=0))) for array in whole)
    with staged(path, tag=f".{uuid.uuid4()}") as partial:
        with partial.open("wb") as file:
            np.savez(file, *arrays)
        with zipfile.ZipFile(partial, "a") as archive:
            archive.writestr("shard.json", json.dumps(asdict(shard)))


def load_segment(path: Path, shard: Shard) -> Segment:
    """A zip file has checksums, so a changed byte shows here."""
    try:
        with path.open("rb") as raw, np.load(raw) as file:
            return Segment(file["arr_0"], file["arr_1"], file["arr_2"].astype(np.int64), shard.dropped)
    except DAMAGE as error:
        path.unlink(missing_ok=True)
        raise DataError(
            f"{path} was damaged, and has been removed. The same command makes it again."
        ) from error
