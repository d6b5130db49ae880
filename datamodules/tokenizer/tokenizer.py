"""A thin wrapper over `tokenizers`, with what a model needs beside it: its prefix, stops and chat format."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cache
from itertools import groupby
from os.path import commonprefix
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self
from unittest.mock import patch

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from datamodules.cache import digest, file_digest
from datamodules.corpus.documents import END_OF_TEXT
from datamodules.errors import DataError, first_line
from datamodules.io.hub import tokenizer_folder
from datamodules.tokenizer.files import read_tokenizer

# Every byte, and the end of text.
SMALLEST_VOCABULARY = 257
# Some chat templates print the date. With the real one, the same command would give other numbers tomorrow.
TEMPLATE_DATE = datetime(2024, 7, 26)
# A tokenizer joins a text to no more than this many tokens before it.
ANCHOR_TOKENS = 16
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class Tokenizer:
    """Text to ids and back.

    Args:
        backend: Its truncation, padding and dropout are switched off, since each would alter the text.
        eos_id: The token that separates documents.
        bos_id: The token that the model expects first, if it has one.
        chat_template: The model's Jinja template, if it has one.
        prefix_ids: What the model expects before a text. By default `eos_id`, which opens every document
            that attnlab trains on, whoever made the tokenizer.
        stop_ids: The tokens that end a generated text. `eos_id` is always the first.
        special_tokens: The chat template's variables, such as `pad_token`. By default BOS and EOS.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        eos_id: int,
        bos_id: int | None = None,
        chat_template: str | None = None,
        prefix_ids: Sequence[int] | None = None,
        stop_ids: Sequence[int] = (),
        special_tokens: Mapping[str, str] | None = None,
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        if isinstance(backend.model, models.BPE):
            backend.model.dropout = None
        self.backend, self.eos_id, self.bos_id, self.chat_template = backend, eos_id, bos_id, chat_template
        self.prefix_ids: tuple[int, ...] = (eos_id,) if prefix_ids is None else tuple(prefix_ids)
        self.stop_ids: tuple[int, ...] = tuple(dict.fromkeys([eos_id, *stop_ids]))
        named = {"bos_token": bos_id, "eos_token": eos_id}
        self.special_tokens: dict[str, str] = {
            name: str(backend.id_to_token(one)) for name, one in named.items() if one is not None
        } | dict(special_tokens or {})
        # Not the count of tokens, since ids may have gaps.
        self._size: int = max(backend.get_vocab().values()) + 1

    @classmethod
    def load(cls, name: str | Path, pretrained: bool = False) -> Self:
        """Reads a Hugging Face id, a folder, or a `tokenizer.json` with the settings that lie beside it.

        `pretrained` says that it serves the model in its folder, and so takes that model's prefix and stops.
        """
        return cls(**read_tokenizer(_file_of(name), pretrained))

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> Self:
        """A byte-level BPE of at most `vocab_size` tokens, which encodes any text without loss."""
        check_trainable(vocab_size)
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend, eos_id=backend.get_vocab()[END_OF_TEXT])

    def encode(self, text: str) -> list[int]:
        """Adds no special token, but reads those that the text spells out, as a chat template does."""
        return list(self.backend.encode(text, add_special_tokens=False).ids)

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """The characters that each token of `encode` stands for."""
        return list(self.backend.encode(text, add_special_tokens=False).offsets)

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens are spelled out. Ids that only pad the embedding give nothing."""
        text, decoder = str(self.backend.decode(list(ids), skip_special_tokens=False)), self.backend.decoder
        if "\ufffd" not in text or decoder is None or decoder.decode(["<0x41>"]) != "A":
            return text
        return str(decoder.decode(_with_valid_bytes(filter(None, map(self.backend.id_to_token, ids)))))

    def decode_after(self, prompt: Sequence[int], ids: Sequence[int]) -> str:
        """The text that `ids` add to a prompt. Alone, they could lose a space or a character."""
        opening = len(self.prefix_ids) if tuple(prompt[: len(self.prefix_ids)]) == self.prefix_ids else 0
        anchor = prompt[opening:][-ANCHOR_TOKENS:]
        text = self.decode([*anchor, *ids])
        return text[len(commonprefix([self.decode(anchor), text])) :]  # noqa: RUF071

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = True,
        thinking: bool = False,
    ) -> str:
        """A conversation in the model's format. The text holds its own prefix: `encode` it as it is.

        `thinking` lets a reasoning model think before it answers.
        """
        if self.chat_template is None:
            raise DataError("This model has no chat template. Give it a plain prompt, or use a chat model.")
        from transformers.utils import chat_template_utils as templates

        variables: dict[str, Any] = {"enable_thinking": thinking, "thinking": thinking, **self.special_tokens}
        try:  # It runs in a sandbox, since a template is a stranger's code.
            with patch.object(templates, "datetime", SimpleNamespace(now=lambda: TEMPLATE_DATE)):
                rendered: Any = templates.render_jinja_template(
                    [list(map(dict, messages))],
                    chat_template=self.chat_template,
                    add_generation_prompt=add_generation_prompt,
                    **variables,
                )
        except Exception as error:  # A template can fail in any way that Python can.
            raise DataError(f"The model's chat template failed: {first_line(error)}.") from error
        (text,), _ = rendered
        # Some templates have no switch, and always open a thought.
        forced = add_generation_prompt and not thinking and text.rstrip().endswith("<think>")
        return str(text) + "\n</think>\n\n" * forced

    def __len__(self) -> int:
        return self._size

    def digest(self) -> str:
        """Of its tokens. How it cuts a text shows in that text's own digest."""
        return digest([self.backend.get_vocab(), self.eos_id, self.prefix_ids])

    def to_dict(self) -> dict[str, Any]:
        """Plain data, which a checkpoint can hold and load with `weights_only=True`."""
        return {
            "backend": self.backend.to_str(),
            "eos_id": self.eos_id,
            "bos_id": self.bos_id,
            "chat_template": self.chat_template,
            "prefix_ids": list(self.prefix_ids),
            "stop_ids": list(self.stop_ids),
            "special_tokens": self.special_tokens,
        }

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> Self:
        return cls(**{**state, "backend": tokenizers.Tokenizer.from_str(state["backend"])})


def check_trainable(vocab_size: int) -> None:
    if vocab_size < SMALLEST_VOCABULARY:
        raise DataError(
            f"`data.vocab_size={vocab_size}` cannot hold every byte and the end of text. "
            f"Set it to {SMALLEST_VOCABULARY} or more."
        )


def _with_valid_bytes(tokens: Iterable[str]) -> list[str]:
    """Byte fallback gives up on a whole run of byte tokens if one is invalid, so those are replaced first."""
    valid: list[str] = []
    for are_bytes, run in groupby(tokens, key=lambda token: bool(_BYTE_TOKEN.fullmatch(token))):
        if are_bytes:
            text = bytes(int(token[3:5], 16) for token in run).decode(errors="replace")
            valid += [f"<0x{byte:02X}>" for byte in text.encode()]
        else:
            valid += run
    return valid


def size_of(name: str | Path) -> int:
    """The size of what `Tokenizer.load` gives. A sweep asks once for each point, and loading is slow."""
    file = _file_of(name)
    return _size_of(file, file_digest(file) if file.is_file() else "")


@cache
def _size_of(file: Path, content: str) -> int:
    return len(Tokenizer.load(file))


def _file_of(name: str | Path) -> Path:
    path = Path(name).expanduser()
    if not path.exists():
        path = tokenizer_folder(str(name))
    return path / "tokenizer.json" if path.is_dir() else path
