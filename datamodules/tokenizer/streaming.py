"""Documents to tokens, a bounded piece at a time, with the bytes that each token stands for."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from datamodules.corpus.documents import Piece, recut, up_to
from datamodules.tokenizer.fast import BatchEncoder
from datamodules.tokenizer.tokenizer import Tokenizer

PIECE_CHARACTERS = 2**13
BATCH_CHARACTERS = 2**18
# Seams are where the usual tokenizers end a token anyway, safest first: between two words, after a lone
# line break, and after a letter that meets a space or a stop, the only seam in much Chinese text.
TOKEN_SEAMS = [
    re.compile(seam) for seam in (r"\w(?= \w)", r"\S(?= \S)", r"\S\n(?=\S)", r"[^\W_](?=[\s,.;\uff0c\u3002])")
]
LEAD_CHARACTERS = 16
UNMATCHABLE = "\0end\0"

Integers = NDArray[np.int64]


class Encoded(NamedTuple):
    """The tokens of a piece. `sizes` adds up to `total` unless the tokenizer dropped the piece whole."""

    ids: Integers
    sizes: Integers
    total: int
    opens: bool


def encode(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[Encoded]:
    """The tokens that one pass over each document would give, in pieces."""
    return Encoder(tokenizer).encode(recut(pieces, PIECE_CHARACTERS, TOKEN_SEAMS))


class Encoder:
    """Encodes each piece behind a lead: the last characters before it, whose tokens are then dropped.

    Otherwise a tokenizer that marks the start of its input, as SentencePiece does, would mark every piece.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.backend, self.eos_id = _plain_text_backend(tokenizer), tokenizer.eos_id
        self.batch_ids = BatchEncoder(self.backend)
        self.byte_level = _is_byte_level(self.backend)
        self.spelled_sizes = _spelled_sizes(self.backend, len(tokenizer))

    def encode(self, pieces: Iterable[Piece], lead: str = "") -> Iterator[Encoded]:
        """The pieces must have been cut at `TOKEN_SEAMS`. `lead` is that of the first."""
        pieces, last = iter(pieces), False
        while not last:
            batch, last = up_to(pieces, BATCH_CHARACTERS)
            leads = []
            for piece in batch:
                leads.append("" if piece.opens else lead)
                lead = piece.text[-LEAD_CHARACTERS:]
            texts = [before + piece.text for before, piece in zip(leads, batch, strict=True)]
            if self.byte_level:  # Offsets are slow, and such a tokenizer rarely needs them.
                yield from map(self._own, leads, batch, self.batch_ids(texts))
            else:
                found = self.backend.encode_batch(texts, add_special_tokens=False)
                yield from map(self._own, leads, batch, (np.array(one.ids, np.int64) for one in found), found)

    def _own(
        self, lead: str, piece: Piece, ids: Integers, encoding: tokenizers.Encoding | None = None
    ) -> Encoded:
        lead_ids = self._encode(lead).ids if lead else []
        if lead and ids[: len(lead_ids)].tolist() != lead_ids:  # A token spans the cut, as there was no seam.
            lead, lead_ids, encoding = "", [], self._encode(piece.text)
            ids = np.array(encoding.ids, np.int64)
        own = ids[len(lead_ids) :]
        sizes, total = self.spelled_sizes[own], len(piece.text.encode())
        if not self.byte_level or sizes.sum() != total:
            offsets = (self._encode(lead + piece.text) if encoding is None else encoding).offsets
            sizes = _sizes(piece.text, [end - len(lead) for _, end in offsets[len(lead_ids) :]])
        return Encoded(own, sizes, total, piece.opens)

    def _encode(self, text: str) -> tokenizers.Encoding:
        return self.backend.encode(text, add_special_tokens=False)


def _is_byte_level(backend: tokenizers.Tokenizer) -> bool:
    return isinstance(backend.decoder, tokenizers.decoders.ByteLevel)


def _spelled_sizes(backend: tokenizers.Tokenizer, count: int) -> Integers:
    """A byte-level token is spelled with one character a byte."""
    sizes = np.zeros(count, np.int64)
    for token, index in backend.get_vocab().items():
        sizes[index] = len(token)
    for index, added in backend.get_added_tokens_decoder().items():
        sizes[index] = len(added.content.encode())
    return sizes


def _plain_text_backend(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """A copy for which a special token, spelled out inside a document, is ordinary text."""
    state = json.loads(tokenizer.backend.to_str())
    state["post_processor"] = None  # It may trim spaces from the offsets.
    ends = [added for added in state["added_tokens"] if added["id"] == tokenizer.eos_id]
    for added in ends:
        added["special"] = True
    # A Unigram model matches whatever its vocabulary lists, special or not, so the end token is renamed.
    if state["model"]["type"] == "Unigram" and tokenizer.eos_id < len(state["model"]["vocab"]):
        state["model"]["vocab"][tokenizer.eos_id][0] = UNMATCHABLE
        for added in ends:
            added["content"] = UNMATCHABLE
    backend = tokenizers.Tokenizer.from_str(json.dumps(state))
    backend.encode_special_tokens = True
    return backend


def _sizes(text: str, ends: list[int]) -> Integers:
    """Gives each token the bytes since the token before it ended, and the last one the rest as well.

    So every byte is counted once, even one that a normaliser drops or that several tokens share.
    """
    data = np.frombuffer(text.encode(), np.uint8)
    character_starts = np.append(np.flatnonzero((data & 0xC0) != 0x80), len(data))
    byte_ends = character_starts[np.maximum.accumulate(np.array(ends, np.int64).clip(0, len(text)))]
    byte_ends[-1:] = len(data)
    return np.diff(byte_ends, prepend=0)
