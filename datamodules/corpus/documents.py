"""Documents as a flat stream of pieces, so that no document has to fit in memory."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple

END_OF_TEXT = "<|endoftext|>"
_MARKED_LINE = re.compile(rf"^(.*{re.escape(END_OF_TEXT)}.*\n?)", re.MULTILINE)

DocumentUnit = Literal["auto", "file", "line", "paragraph"]


class Piece(NamedTuple):
    """Some text, which either opens a document or continues the piece before it."""

    text: str
    opens: bool


NO_TEXT = Piece("", opens=True)


def from_lines(lines: Iterable[str], rule: DocumentUnit) -> Iterator[Piece]:
    """The documents of one text file. A long line may come in several parts."""
    opens = at_line_start = True
    for line in lines:
        content = line.strip() if at_line_start else None
        at_line_start = line.endswith("\n")
        marker = content == END_OF_TEXT and rule != "file"
        gap = content == "" and at_line_start and rule == "paragraph"
        if marker or gap:
            opens = True
        else:
            yield Piece(line, opens)
            opens = at_line_start and rule == "line"


def from_blocks(blocks: Iterable[str], rule: Literal["auto", "file"]) -> Iterator[Piece]:
    """The same from blocks of lines. Under these rules, only a line with the marker can end a document."""
    parts = (_MARKED_LINE.split(block) if END_OF_TEXT in block else [block] for block in blocks)
    return from_lines((part for block in parts for part in block if part), rule)


def from_rows(rows: Iterable[str], rule: DocumentUnit) -> Iterator[Piece]:
    """The documents of one table: its rows, or under any other rule those of a file with them as lines."""
    if rule == "auto":
        return (Piece(row, opens=True) for row in rows)
    lines = (line + "\n" for row in rows for line in row.removesuffix("\n").split("\n"))
    return from_lines(lines, rule)


@dataclass
class EmptyRows:
    """Counts the rows without text in the pieces that pass through it. A text file gives no empty piece."""

    count: int = 0

    def __call__(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            self.count += not piece.text
            yield piece


@dataclass
class Cutter:
    """Gives the same documents in pieces of at most `size` characters, without the blank ones.

    The result depends on the documents alone, not on the pieces that they arrived in.

    Attributes:
        seams: Patterns for good places to cut, the best first. A cut falls where a match ends.
        rest: The text after the last cut. It is held back, since its document may go on.
    """

    size: int
    seams: Sequence[re.Pattern[str]]
    rest: Piece = NO_TEXT

    def cut(self, pieces: Iterable[Piece], last: bool = True) -> Iterator[Piece]:
        parts, length, opens = [self.rest.text], len(self.rest.text), self.rest.opens
        for piece in chain(pieces, [NO_TEXT] * last):
            if piece.opens:
                text = "".join(parts)
                if text.strip() if opens else text:
                    yield Piece(text, opens)
                parts, length, opens = [], 0, True
            parts.append(piece.text)
            length += len(piece.text)
            if length > self.size:
                text, start = "".join(parts), 0
                while len(text) - start > self.size:
                    end = self._seam(text, start)
                    yield Piece(text[start:end], opens)
                    start, opens = end, False
                parts, length = [text[start:]], len(text) - start
        self.rest = Piece("".join(parts), opens)

    def _seam(self, text: str, start: int) -> int:
        for seam in self.seams:
            if match := seam.search(text, start + self.size // 2, start + self.size):
                return match.end()
        return start + self.size


def recut(pieces: Iterable[Piece], size: int, seams: Sequence[re.Pattern[str]]) -> Iterator[Piece]:
    return Cutter(size, seams).cut(pieces)


def up_to(pieces: Iterator[Piece], characters: int) -> tuple[list[Piece], bool]:
    """The next pieces, as many as it takes to have that much text, and whether they ran out before."""
    taken = []
    for piece in pieces:
        taken.append(piece)
        characters -= len(piece.text) + 64  # Even a tiny piece costs memory.
        if characters <= 0:
            return taken, False
    return taken, True


def first_bytes(pieces: Iterable[Piece], limit: int | None) -> Iterator[Piece]:
    """The start of the stream, up to `limit` bytes of UTF-8."""
    if limit is None:
        yield from pieces
        return
    for piece in pieces:
        data = piece.text.encode()
        if len(data) >= limit:
            yield Piece(data[:limit].decode(errors="ignore"), piece.opens)
            return
        limit -= len(data)
        yield piece
