"""Tokenizers, and what reaches the model: ids, boundaries and bytes."""

import json
import random

import pytest
import tokenizers
import torch
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from datamodules import IGNORE, Corpus, DataError, Tokenizer
from datamodules.tokenizer import streaming

END = "</s>"


def byte_level(backend):
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    backend.normalizer = normalizers.NFD()


def sentencepiece(backend):
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
    backend.model.byte_fallback = True


def metaspace(backend):
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")


def bert(backend):
    backend.normalizer = normalizers.BertNormalizer(lowercase=True)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()


@pytest.fixture(params=[byte_level, sentencepiece, metaspace, bert], ids=lambda style: style.__name__)
def foreign(request, prose, tmp_path):
    """The path of a tokenizer that truncates, pads and has an added token, and a plain copy of it."""
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    request.param(backend)
    specials = ["<unk>", END, *(f"<0x{byte:02X}>" for byte in range(256))]
    backend.train_from_iterator(
        [prose(0, 50)], trainers.BpeTrainer(vocab_size=380, special_tokens=specials, show_progress=False)
    )
    backend.add_tokens(["Ahab"])
    plain = tokenizers.Tokenizer.from_str(backend.to_str())
    backend.enable_truncation(8)
    backend.enable_padding(length=32)
    backend.save(str(tmp_path / "tokenizer.json"))
    return str(tmp_path / "tokenizer.json"), plain


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def scored(corpus):
    batches = list(corpus.val_dataloader())
    batch = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    return batch, batch["targets"][batch["targets"] != IGNORE].tolist()


def test_rows_follow_the_stream_and_positions_restart(prepared, write):
    tokenizer = Tokenizer.train([], 257)
    a, b, c, d, e, first, second = tokenizer.encode("abcdeé")
    end = tokenizer.eos_id
    path = write("a.jsonl", jsonl(["abcde", "", None, " \n", "éa"]))
    batch, _ = scored(prepared(validation=path, stage="validate", using=tokenizer, context=4))
    assert batch["inputs"].flatten()[:10].tolist() == [end, a, b, c, d, e, end, first, second, a]
    assert batch["targets"].tolist() == [[a, b, c, d], [e, end, first, second], [a, end, IGNORE, IGNORE]]
    assert batch["positions"].tolist() == [[0, 1, 2, 3], [0, 1, 0, 1], [0, 1, 2, 3]]
    assert batch["bytes"].tolist() == [4, 3, 1]
    assert {tensor.dtype for tensor in batch.values()} == {torch.int64}


def test_any_tokenizer_keeps_its_tokens_across_cuts_and_every_byte_counts(
    prepared, write, prose, foreign, monkeypatch
):
    monkeypatch.setattr(streaming, "PIECE_CHARACTERS", 100)
    path, plain = foreign
    texts = [prose(1, 60), "  ﬁ Å 𝄞 \n\n", "\x07", "sea" + "\u200b" * 30 + " ship", prose(2, 3)]
    corpus = prepared(validation=write("a.jsonl", jsonl(texts)), stage="validate", using=None, tokenizer=path)
    batch, targets = scored(corpus)
    end = plain.token_to_id(END)
    assert targets == [token for text in texts for token in [*plain.encode(text).ids, end]]
    assert batch["bytes"].sum() == len("".join(texts).encode()) == corpus.summary()["validation_bytes"]


def test_bytes_add_up_for_random_text_without_seams(prepared, write, foreign, monkeypatch):
    monkeypatch.setattr(streaming, "PIECE_CHARACTERS", 300)
    generator = random.Random(0)
    runs = ["a", " ", "\n", "é", "e\u0301", "🙂", "\x07", "東", "Ahab", END]
    texts = [
        "x" + "".join(generator.choice(runs) * generator.choice([1, 2, 400]) for _ in range(6))
        for _ in range(20)
    ]
    path = write("a.jsonl", jsonl(texts))
    batch, _ = scored(prepared(validation=path, stage="validate", using=None, tokenizer=foreign[0]))
    assert batch["bytes"].sum() == len("".join(texts).encode())


def test_each_row_counts_the_bytes_of_its_own_targets(prepared, write, prose, foreign):
    text = prose(1, 40).encode("ascii", "ignore").decode()
    path, plain = foreign
    corpus = prepared(validation=write("a.txt", text), stage="validate", using=None, tokenizer=path)
    plain.post_processor = None
    ends = [end for _, end in plain.encode(text).offsets]
    assert scored(corpus)[0]["bytes"].cumsum(0)[:-2].tolist() == ends[15::16][: len(ends) // 16 - 1]


@pytest.mark.parametrize("special", [True, False])
def test_a_spelled_out_end_token_is_ordinary_text(prepared, write, bpe, documents, special):
    state = json.loads(bpe.backend.to_str())
    state["added_tokens"][0]["special"] = special
    tokenizer = Tokenizer.from_dict(bpe.to_dict() | {"backend": json.dumps(state)})
    text = "before <|endoftext|> and\n<|endoftext|>\nafter"
    corpus = prepared(validation=write("a.jsonl", jsonl([text])), stage="validate", using=tokenizer)
    assert documents(corpus, "validation") == [text]
    assert scored(corpus)[1].count(tokenizer.eos_id) == 1


def test_a_unigram_model_does_not_match_the_end_token_either(prepared, write):
    backend = tokenizers.Tokenizer(models.Unigram([(END, 0.0), *((letter, -5.0) for letter in END)]))
    backend.add_special_tokens([END])
    backend.add_tokens(["new"])
    path = write("a.txt", f"{END}new")
    corpus = prepared(validation=path, stage="validate", using=Tokenizer(backend, eos_id=0))
    assert scored(corpus)[1] == [1, 2, 3, 4, 5, 0]


@pytest.mark.parametrize("ids", [[65_535], [65_535, 65_536], [65_535, 65_536, 128_255]])
def test_large_ids_survive_the_cache(prepared, write, ids):
    backend = tokenizers.Tokenizer(models.WordLevel({END: 0} | {str(one): one for one in ids}, END))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    path = write("a.txt", " ".join(map(str, ids)))
    corpus = prepared(validation=path, stage="validate", using=Tokenizer(backend, eos_id=0))
    assert scored(corpus)[1] == [*ids, 0]
    assert corpus.vocabulary() == ids[-1] + 1


def test_a_tokenizer_survives_a_checkpoint(bpe, tmp_path):
    torch.save(Tokenizer(bpe.backend, 0, 5, "{{ messages }}").to_dict(), tmp_path / "state")
    copy = Tokenizer.from_dict(torch.load(tmp_path / "state", weights_only=True))
    assert (len(copy), copy.eos_id, copy.bos_id, copy.chat_template) == (320, 0, 5, "{{ messages }}")
    text = " unseen: Ωμέγα\r\n<|endoftext|>\t"
    assert copy.encode(text) == bpe.encode(text)
    assert copy.decode([*copy.encode(text), 9999]) == text


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, (0, None, None)),
        ({"config.json": {"eos_token_id": [7, 8], "bos_token_id": 0}}, (7, 0, None)),
        (
            {
                "config.json": {"eos_token_id": 7},
                "tokenizer_config.json": {"eos_token": {"content": "!"}, "chat_template": "old"},
                "chat_template.jinja": 1,
            },
            (1, None, "1"),
        ),
        (
            {"tokenizer_config.json": {"chat_template": [{"name": "default", "template": "t"}]}},
            (0, None, "t"),
        ),
    ],
)
def test_settings_beside_a_tokenizer_are_read(bpe, write, tmp_path, files, expected):
    write("tokenizer.json", bpe.backend.to_str())
    for name, content in files.items():
        write(name, json.dumps(content))
    tokenizer = Tokenizer.load(tmp_path)
    assert (tokenizer.eos_id, tokenizer.bos_id, tokenizer.chat_template) == expected


def test_unusable_tokenizers_are_refused(write, tmp_path):
    endless = tokenizers.Tokenizer(models.WordLevel({"a": 0}, "a")).to_str()
    for name, message in [
        (write("endless.json", endless), "eos_token"),
        (write("broken.json", "{"), "Cannot read"),
        (str(tmp_path), "Cannot read"),
        (str(tmp_path / "missing.json"), "neither a local path"),
    ]:
        with pytest.raises(DataError, match=message):
            Tokenizer.load(name)


def test_a_hub_tokenizer_is_downloaded_once(bpe, write, tmp_path, monkeypatch):
    import huggingface_hub

    served = {"tokenizer.json": bpe.backend.to_str(), "tokenizer_config.json": '{"bos_token": "!"}'}
    requests = []

    def download(name, allow_patterns, max_workers):
        requests.append(name)
        assert {*served, "config.json", "chat_template.jinja", "added_tokens.json"} <= set(allow_patterns)
        for filename, content in served.items():
            write(filename, content)
        return str(tmp_path)

    def cached(name, filename):
        return str(tmp_path / filename) if (tmp_path / filename).exists() else None

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    assert [Tokenizer.load("owner/model").bos_id for _ in range(2)] == [1, 1]
    assert requests == ["owner/model"]


def test_the_vocabulary_is_known_without_any_text(bpe, write):
    path = write("tokenizer.json", bpe.backend.to_str())
    assert Corpus("missing").vocabulary() == 2048
    assert Corpus("missing", vocab_size=512).vocabulary() == 512
    assert Corpus("missing", tokenizer=path).vocabulary() == 320
    assert Corpus("missing", tokenizer=path, vocab_size=384).vocabulary() == 384
    small = Corpus("missing", tokenizer=path, vocab_size=300)
    with pytest.raises(DataError, match=r"`data\.vocab_size=300` is less than the 320"):
        small.vocabulary()
    small.use_tokenizer(Tokenizer.train([], 257))
    assert small.vocabulary() == 257


def test_real_text_gives_the_tokens_of_one_pass(prepared, write, shared_data):
    source, validation = (
        (shared_data / f"corpus/wikitext2_raw_{name}.txt").read_text(encoding="utf-8")[:size]
        for name, size in (("test", 100_000), ("valid", 300_000))
    )
    corpus = prepared(write("a.txt", source), validation=write("b.txt", validation), using=None, context=1024)
    batch, targets = scored(corpus)
    assert targets[:-1] == corpus.tokenizer.encode(validation)
    assert batch["bytes"].sum() == len(validation.encode())
    assert corpus.summary()["train_bytes"] == len(source.encode())
