"""Passages, the units that are held out or sampled, and the survey that draws them from a corpus."""

import hashlib
import heapq
import json
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from datamodules.corpus.documents import EmptyRows, Piece, recut
from datamodules.corpus.sources import Part, Source
from datamodules.io.atomic import staged

# A passage is a document, or a part of a long one that ends with a line where it can.
PASSAGE_CHARACTERS = 2**16
PASSAGE_SEAMS = [re.compile(seam) for seam in (r"\n\s*\n", r"\n", r"\s")]


def passages(pieces: Iterable[Piece], size: int = PASSAGE_CHARACTERS) -> Iterator[Piece]:
    return recut(pieces, size, PASSAGE_SEAMS)


def rank_of(text: str, purpose: str = "") -> int:
    content = hashlib.blake2b(text.strip().encode(), digest_size=8, salt=purpose.encode())
    return int.from_bytes(content.digest())


class PassageSample:
    """The distinct passages of lowest hash that fill a budget: a uniform draw that no seed or order moves.

    Args:
        of_a_part: Count a passage without the space around it. Copies may differ in that space, and so a
            part's sample keeps every passage that the sample of the whole could need.
    """

    def __init__(self, budget: int, purpose: str, of_a_part: bool = False) -> None:
        self.budget, self.purpose, self.of_a_part = budget, purpose, of_a_part
        self._heap: list[tuple[int, int, str]] = []
        self._ranks: set[int] = set()
        self._size = 0

    def offer(self, text: str) -> None:
        rank = rank_of(text, self.purpose)
        too_high = self._heap and self._size >= self.budget and rank > -self._heap[0][0]
        if not too_high and rank not in self._ranks and text.strip():
            size = len((text.strip() if self.of_a_part else text).encode())
            heapq.heappush(self._heap, (-rank, size, text))
            self._ranks.add(rank)
            self._size += size
            self.shrink(self.budget)

    def shrink(self, budget: int) -> None:
        while len(self._heap) > 1 and self._size - self._heap[0][1] >= budget:
            negated_rank, size, _ = heapq.heappop(self._heap)
            self._ranks.remove(-negated_rank)
            self._size -= size

    def texts(self) -> list[str]:
        return [text for _, _, text in sorted(self._heap, reverse=True)]


class Findings(NamedTuple):
    size: int
    samples: dict[str, list[str]]
    blank: bool
    empty_rows: int


@dataclass(frozen=True)
class Survey:
    """One read of a part, or of a stream's head, for its size and its samples.

    Attributes:
        budgets: The bytes of each sample, by its purpose.
        most: The bytes after which it stops.
    """

    part: Part | Source
    folder: Path
    passage_size: int
    budgets: dict[str, int]
    most: int | None = None

    def is_done(self) -> bool:
        return self._path.exists()

    def work(self, report: Callable[[int], object] = lambda size: None) -> Findings:
        with suppress(OSError, ValueError, TypeError):
            found = Findings(*json.loads(self._path.read_bytes()))
            report(found.size)
            return found
        found = self.read(report)
        with staged(self._path, tag=f".{uuid.uuid4()}") as partial:
            partial.write_bytes(json.dumps(found, ensure_ascii=False).encode())
        return found

    def read(self, report: Callable[[int], object]) -> Findings:
        samples = [PassageSample(budget, purpose, of_a_part=True) for purpose, budget in self.budgets.items()]
        size, blank, empty_rows = 0, True, EmptyRows()
        for text, _ in passages(empty_rows(self.part.pieces()), self.passage_size):
            for sample in samples:
                sample.offer(text)
            more = len(text.encode())
            size, blank = size + more, blank and text.isspace()
            report(more)
            if self.most is not None and size >= self.most:
                break
        return Findings(size, {sample.purpose: sample.texts() for sample in samples}, blank, empty_rows.count)

    @property
    def _path(self) -> Path:
        return self.folder / "survey.json"
