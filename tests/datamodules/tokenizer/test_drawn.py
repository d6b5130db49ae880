"""Untidy tokenizers against transformers."""

import random

import pytest
from transformers import AutoTokenizer

from datamodules import Tokenizer
from lightning_modules.inference.export import write_tokenizer
from tests.untidy import save_tokenizer, words

MARKS = ("<s>", "</s>", " <|tool|>", "<|end|>", "<image>", "[PAD]", "<|old|>", " 12", "")


@pytest.mark.parametrize("seed", range(45))
def test_text_and_chat_get_the_ids_of_transformers(tmp_path, seed):
    theirs, draw = save_tokenizer(tmp_path / "model", seed), random.Random(seed)
    ours = Tokenizer.from_dict(Tokenizer.load(tmp_path / "model", pretrained=True).to_dict())
    write_tokenizer(tmp_path, ours)
    exported = AutoTokenizer.from_pretrained(tmp_path)
    assert (ours.bos_id, ours.eos_id, len(ours)) == (theirs.bos_token_id, theirs.eos_token_id, len(theirs))
    for mark in MARKS:
        text = draw.choice(["", " ", mark]) + words(draw, 3) + mark + words(draw, 2)
        ids = theirs(text).input_ids
        assert [*ours.prefix_ids, *ours.encode(text)] == ids == exported(text).input_ids
        messages = [{"role": "user", "content": text}, {"role": "assistant", "content": words(draw, 2)}]
        asks = draw.random() < 0.5
        chat, again = (
            one.apply_chat_template(messages, add_generation_prompt=asks) for one in (theirs, exported)
        )
        assert ours.encode(ours.chat(messages, asks)) == chat["input_ids"] == again["input_ids"]
