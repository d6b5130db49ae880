"""Files are written here as nanoGPT's prepare.py and llm.c's write_datafile write them."""

import gzip
import random
from functools import partial
from itertools import islice

import numpy as np
import pytest
from torch.testing import assert_close

from datamodules import DataError, Tokenizer
from datamodules.corpus.tokens import token_import
from tests.untidy import save_tokenizer, words

LLAMA_3 = {"magic": 20240801, "version": 7, "dtype": "<u4"}


def llm_c(ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    return header.tobytes() + np.array(ids, dtype).tobytes()


def after(texts, bpe):
    return [token for text in texts for token in (*bpe.encode(text), bpe.eos_id)]


def before(texts, bpe):
    return [token for text in texts for token in (bpe.eos_id, *bpe.encode(text))]


FORMATS = {
    "nanoGPT": lambda texts, bpe: np.array(after(texts, bpe), "<u2").tobytes(),
    "llm.c": lambda texts, bpe: llm_c(before(texts, bpe)),
    "llm.c in 32 bits": lambda texts, bpe: llm_c(before(texts, bpe), **LLAMA_3),
}


@pytest.fixture
def texts(prose):
    return [prose(seed, 1 + seed % 4) for seed in range(40)]


@pytest.mark.parametrize("block", [1, 7, 2**21])
@pytest.mark.parametrize("form", FORMATS)
def test_token_files_give_what_their_text_gives(prepared, write, texts, bpe, monkeypatch, form, block):
    monkeypatch.setattr(token_import, "BLOCK_TOKENS", block)
    parts = {"train_0": texts[:20], "train_1": texts[20:35], "val": texts[35:]}
    for name, part in parts.items():
        tokens = write(f"tokens/{name}.bin", FORMATS[form](part, bpe))
        text = write(f"text/{name}.txt", "<|endoftext|>\n".join(part))
    write("tokens/meta.pkl", b"\x80\x04")
    ours, theirs = (prepared(path.rpartition("/")[0], validation=path) for path in (tokens, text))
    assert ours.fingerprint() == theirs.fingerprint()
    assert ours.summary()["validation_digest"] == theirs.summary()["validation_digest"]


def test_llamas_bos_opens_documents_even_if_no_config_names_it(prepared, write, texts, bpe):
    llama = Tokenizer.from_dict(bpe.to_dict())
    llama.backend.add_special_tokens(["<|begin_of_text|>"])
    llama = Tokenizer(llama.backend, llama.eos_id)
    ids = [len(bpe) if token == bpe.eos_id else token for token in before(texts, bpe)]
    train, valid = (write(f"{n}.bin", llm_c(part, **LLAMA_3)) for n, part in enumerate((ids, ids[:9])))
    assert prepared(train, validation=valid, using=llama).summary()["train_documents"] == len(texts)


def test_without_a_validation_file_the_end_is_held_out(prepared, write, texts, bpe):
    ids = bpe.encode("".join(texts))
    corpus = prepared(write("train.bin", np.array(ids, "<u2").tobytes()), holdout=0.1)
    train, held_out = (
        next(loader.data.stream.documents())
        for loader in (corpus.train_dataloader(), corpus.val_dataloader())
    )
    assert (train + held_out, len(held_out)) == (ids, round(0.1 * len(ids)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty or cut"),
        (b"\x01\x00\x02", "empty or cut"),
        (llm_c(range(200))[:-2], "header counts"),
        (llm_c(range(200), magic=20240522), "not that of a file of tokens"),
        (np.arange(5000, dtype="<u2").tobytes(), "has the id"),
        (np.arange(200, dtype="<u4").tobytes(), "more bits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_these_tokens_is_refused(prepared, write, content, cause):
    with pytest.raises(DataError, match=cause):
        prepared(write("train.bin", content))


def test_what_would_train_on_the_wrong_tokens_is_refused(prepared, write, texts, bpe, tmp_path):
    train, _ = (
        write(f"set/{name}.bin", FORMATS["nanoGPT"](texts[n:], bpe))
        for n, name in enumerate(("train", "val"))
    )
    with pytest.raises(DataError, match=r"data\.tokenizer"):
        prepared(train, using=None)
    with pytest.raises(DataError, match=r"val\.bin, which is not meant for training"):
        prepared(str(tmp_path / "set"))
    with pytest.raises(DataError, match="is the validation set"):
        prepared(train, validation=train)
    write("set/book.txt", texts[0])
    with pytest.raises(DataError, match=r"book\.txt is text"):
        prepared(str(tmp_path / "set"))
    with pytest.raises(DataError, match="either text or token files"):
        prepared(train, validation=write("valid.txt", texts[0]))


@pytest.mark.parametrize("seed", range(36))
def test_a_drawn_text_and_its_token_files_give_the_same_batches_and_overlap(prepared, write, tmp_path, seed):
    theirs, draw = save_tokenizer(tmp_path / "tokenizer", seed), random.Random(seed)
    ours = Tokenizer.load(tmp_path / "tokenizer", pretrained=draw.random() < 0.5)
    texts = ["the " + words(draw, draw.randint(1, 60)) + "\n" for _ in range(24)]
    parts = {"train": texts[:20], "val": texts[20:]}
    parts["val"] += draw.sample(texts[:20], draw.randrange(3))  # Copies, which training loses.
    parts["train"] += [texts[0] + texts[21]] * draw.randrange(2)  # Lines that it keeps.
    bos, eos = [theirs.convert_tokens_to_ids("<s>")] * (theirs.bos_token is not None), [theirs.eos_token_id]
    opens, closes = draw.choice([([], eos), (eos, []), (bos, eos), (bos or eos, [])])
    pack = draw.choice([lambda ids: np.array(ids, "<u2").tobytes(), llm_c, partial(llm_c, **LLAMA_3)])
    suffix, compress = draw.choice([(".bin", bytes), (".bin", bytes), (".bin.gz", gzip.compress)])
    for name, part in parts.items():
        encoded = theirs(part, add_special_tokens=False).input_ids
        ids = [one for document in encoded for one in (*opens, *document, *closes)]
        cut = draw.randrange(1, len(ids)) if name == "train" else len(ids)
        for number, shard in enumerate(filter(None, (ids[:cut], ids[cut:]))):
            tokens = write(f"tokens/{name}_{number}{suffix}", compress(pack(shard)))
        text = write(f"text/{name}_0.txt", "<|endoftext|>\n".join(part))
    found, expected = (
        prepared(path.rpartition("/")[0] + "/train*", validation=path, using=ours) for path in (tokens, text)
    )
    assert {**found.summary(), "cache": 0} == {**expected.summary(), "cache": 0}
    assert_close(*(list(one.val_dataloader()) for one in (found, expected)))
    assert_close(*(list(islice(one.train_dataloader(), 3)) for one in (found, expected)))


def test_the_held_out_end_reaches_back_over_a_short_last_file(prepared, write, texts, bpe, tmp_path):
    ids = np.array(bpe.encode("".join(texts)), "<u2")
    write("tokens/0.bin", ids[:-5].tobytes()), write("tokens/1.bin", ids[-5:].tobytes())
    stream = prepared(f"{tmp_path}/tokens", holdout=0.1).val_dataloader().data.stream
    assert next(stream.documents()) == ids[-round(0.1 * len(ids)) :].tolist()
