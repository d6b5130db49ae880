"""The text that ids stand for, where that text is not at hand."""

import re

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from datamodules.tokenizer.files import USUAL_END_TOKENS, added_around
from datamodules.tokenizer.streaming import Integers
from datamodules.tokenizer.tokenizer import Tokenizer

LLAMA_BOS = "<|begin_of_text|>"
# No vocabulary has this character, which is for private use.
UNKNOWN = "\U0010fffd"


class Spelling:
    """A table of each token's bytes, which is many times faster than the tokenizer's own decoding.

    Attributes:
        separators: The special tokens that open or end a document.
        unknown: The ids for text that the vocabulary lacks.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        backend, spellings = tokenizer.backend, _spellings(tokenizer)
        self._table = np.array(spellings, object)
        self._sizes = np.array(list(map(len, spellings)), np.int64)
        # As in a text, the first of the byte tokens that spell a character counts for all of it.
        for byte in range(0x80, 0x100):
            if (index := backend.token_to_id(f"<0x{byte:02X}>")) is not None:
                self._sizes[index] = 0 if byte < 0xC0 else 2 + (byte >= 0xE0) + (byte >= 0xF0)
        # As SentencePiece does, before any text.
        self._adds_space = b"".join(self._table[tokenizer.encode("a")]).startswith(b" ")

        special = {index for index, token in backend.get_added_tokens_decoder().items() if token.special}
        usual = map(backend.token_to_id, (LLAMA_BOS, *USUAL_END_TOKENS))
        before, after = added_around(backend)
        named = special & {tokenizer.bos_id, *tokenizer.prefix_ids, *before, *after, *usual}
        self.separators = sorted({tokenizer.eos_id, *named})
        unknown = backend.token_to_id(getattr(backend.model, "unk_token", None) or UNKNOWN)
        self.unknown = [one for one in tokenizer.encode(UNKNOWN) if one == unknown or one in special]

    def of(self, ids: Integers, opens: bool) -> tuple[bytes, Integers]:
        """The text, and how many of its bytes each token stands for."""
        data, sizes = b"".join(self._table[ids].tolist()), self._sizes[ids]
        if opens and self._adds_space and sizes[0] and data.startswith(b" "):
            data, sizes[0] = data[1:], sizes[0] - 1
        return data, sizes


def _spellings(tokenizer: Tokenizer) -> list[bytes]:
    backend, anchor = tokenizer.backend, tokenizer.encode("a")
    added, found = backend.get_added_tokens_decoder(), [b""] * len(tokenizer)
    # A byte-level token has a character for each byte: its own if that is printable, else one from U+0100 on.
    printable = sorted(code for code in map(ord, ByteLevel.alphabet()) if code < 256)
    to_bytes = dict(enumerate(sorted(set(range(256)) - set(printable)), 256))
    byte_level = backend.decoder is not None and backend.decoder.decode(["a\u0120"]) == "a "
    for token, index in backend.get_vocab().items():
        if byte_level:
            found[index] = (
                token.encode() if index in added else token.translate(to_bytes).encode("latin-1", "replace")
            )
        elif re.fullmatch("<0x[0-9A-F]{2}>", token):
            found[index] = bytes.fromhex(token[3:5])
        else:
            found[index] = tokenizer.decode_after(anchor, [index]).encode()
    return found
