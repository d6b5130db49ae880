"""A token stream cut into rows of equal length that keep their document boundaries."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from datamodules.corpus.tokens.token_files import TokenStream
from datamodules.tokenizer.streaming import Integers

IGNORE = -100


class Batch(TypedDict):
    """All int64.

    Attributes:
        inputs: `[B, T]` token ids.
        targets: `[B, T]` the next token of each input, or `IGNORE` on padding.
        positions: `[B, T]` counts from 0 at the start of each row and of each document.
        bytes: `[B]` the UTF-8 bytes of text that the row's targets stand for.
    """

    inputs: Tensor
    targets: Tensor
    positions: Tensor
    bytes: Tensor


def unpadded_length(targets: Tensor) -> int:
    """Of one row, whose padding lies after its last target."""
    return int((targets >= 0).cumsum(0).argmax()) + 1


@dataclass(frozen=True)
class Row:
    inputs: Integers
    targets: Integers
    starts: Integers
    bytes: int


@dataclass(frozen=True)
class PackedRows:
    """Row i holds the inputs from `i * context` onwards, so every target lies in exactly one row.

    Attributes:
        prefix: What the model reads before a document in place of EOT, such as BOS. It is never a target,
            and a document's last target stays EOT.
    """

    stream: TokenStream
    context: int
    keep_partial_row: bool
    prefix: tuple[int, ...] = ()

    def __len__(self) -> int:
        header = self.stream.header
        full, rest = divmod(header.tokens + self._extra * header.documents, self.context)
        return full + (self.keep_partial_row and rest > 0)

    def __getitem__(self, index: int) -> Row:
        if not 0 <= index < len(self):
            raise IndexError(index)
        begin, skipped = self._locate(index * self.context)
        tokens = np.array(self.stream.ids[begin : begin + self.context + 1], np.int64)
        inputs, targets = tokens[:-1].copy(), tokens[1:]
        starts = self.stream.starts(begin, begin + len(inputs)) - begin
        if self.prefix:
            inputs[starts] = self.prefix[-1]
        if self._extra:
            places, kept = starts.repeat(self._extra), slice(skipped, skipped + self.context)
            inputs = np.insert(inputs, places, np.tile(self.prefix[:-1], len(starts)))[kept]
            targets = np.insert(targets, places, IGNORE)[kept]
            starts = starts + self._extra * np.arange(len(starts)) - skipped
            starts = starts[(starts >= 0) & (starts < self.context)]
        return Row(inputs, targets, starts, self.stream.bytes(begin + 1, begin + 1 + (targets >= 0).sum()))

    @property
    def _extra(self) -> int:
        """The inputs that a prefix of several tokens adds to each document."""
        return max(len(self.prefix) - 1, 0)

    def _locate(self, place: int) -> tuple[int, int]:
        """An input's place in the stream, and how many tokens of the prefix precede it there."""
        if not self._extra:
            return place, 0
        starts = self.stream.starts(0, self.stream.header.tokens)
        passed = bisect_left(range(len(starts)), place, key=lambda n: int(starts[n]) + (n + 1) * self._extra)
        place -= passed * self._extra
        begin = min([place, *starts[passed : passed + 1].tolist()])
        return begin, place - begin

    def collate(self, rows: Sequence[Row]) -> Batch:
        """No rows give one row of padding, which scores nothing."""
        shape = (max(len(rows), 1), self.context)
        inputs, targets = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64)
        opened_at, sizes = np.zeros(shape, np.int64), np.zeros(shape[0], np.int64)
        for index, row in enumerate(rows):
            length = len(row.inputs)
            inputs[index, :length], targets[index, :length] = row.inputs, row.targets
            opened_at[index, row.starts] = row.starts
            sizes[index] = row.bytes
        positions = np.arange(self.context) - np.maximum.accumulate(opened_at, axis=1)
        return Batch(
            inputs=torch.from_numpy(inputs),
            targets=torch.from_numpy(targets),
            positions=torch.from_numpy(positions),
            bytes=torch.from_numpy(sizes),
        )
