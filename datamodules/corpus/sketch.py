"""A small sample of a text's phrases, by which a model recognises the text that it was trained on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from datamodules.corpus.tokens.token_files import TokenStream
from datamodules.hashing import mix
from datamodules.tokenizer.streaming import Integers

# A phrase is about this much of a document, or all of a shorter one. Less would be the language itself.
PHRASE_BYTES, SHORTEST_DOCUMENT_BYTES = 100, 20
KEPT_PHRASES = 2**16
# Of a longer text, so many evenly spaced blocks are read.
BLOCK_TOKENS, MOST_BLOCKS = 2**20, 32
LARGEST_HASH = 2**63 - 1


@dataclass(frozen=True)
class Sketch:
    """The lowest hashes of a text's phrases. Any phrase with so low a hash can be looked up in it."""

    hashes: Integers = field(default_factory=lambda: np.empty(0, np.int64))

    def including(self, streams: Sequence[TokenStream]) -> "Sketch":
        sketch = self
        for found in _phrases(streams):
            sketch = Sketch(np.union1d(sketch.hashes, found[found <= sketch._bound])[:KEPT_PHRASES])
        return sketch

    def share_of(self, stream: TokenStream) -> float:
        """At least this share of the stream's phrases is in the text, but for a chance of about 2%."""
        if not len(self.hashes):
            return 0.0
        tested = np.unique(np.concatenate([found[found <= self._bound] for found in _phrases([stream])]))
        hits = int(np.isin(tested, self.hashes).sum())
        margin = 2 * math.sqrt(hits * (1 - self._bound / LARGEST_HASH))
        return max(hits - margin, 0) / max(len(tested), 1)

    @property
    def _bound(self) -> int:
        return int(self.hashes[-1]) if len(self.hashes) == KEPT_PHRASES else LARGEST_HASH


def _phrases(streams: Sequence[TokenStream]) -> Iterator[Integers]:
    """The hashes of the phrases that end at each token, a block at a time."""
    blocks = [(one, start) for one in streams for start in range(0, one.header.tokens, BLOCK_TOKENS)]
    for stream, start in blocks[:: math.ceil(len(blocks) / MOST_BLOCKS) or 1]:
        ids = stream.ids[start : start + BLOCK_TOKENS + 1].astype(np.uint64)
        read = stream.sizes[start : start + BLOCK_TOKENS + 1].cumsum(dtype=np.int64)
        # A phrase's hash is the sum over its pairs of neighbours, and so a difference of running sums.
        sums = mix((np.roll(ids, 1) << np.uint64(32)) + ids).cumsum()
        is_end = ids == stream.ids[0]
        opened = np.maximum.accumulate(np.where(is_end, np.arange(len(ids)), 0))
        before = np.searchsorted(read, read - PHRASE_BYTES, "right") - 1
        whole = np.roll(is_end, -1) & (read - read[opened] >= SHORTEST_DOCUMENT_BYTES)
        (last,) = np.nonzero(~is_end & ((before >= opened) | whole))
        first = np.minimum(np.maximum(before, opened)[last] + 1, last)
        yield (mix(sums[last] - sums[first] + ids[first]) >> np.uint64(1)).astype(np.int64)
