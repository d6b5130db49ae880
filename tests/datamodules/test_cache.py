"""Damaged cache entries, and the digest of the validation text."""

import hashlib
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import tokenizers

from datamodules import DataError, Questions, Tokenizer, cache
from datamodules.corpus.tokens import preparing
from tests.questions import facts, write_jsonl


def as_released(root):
    """Version 0.1 wrote the same entries without these files."""
    for name in (cache.CHECKSUMS, "text.json"):
        for path in root.rglob(name):
            path.unlink()


def tokens(corpus):
    streams = (corpus.train_dataloader().data.stream, corpus.val_dataloader().data.stream)
    rows = [(one.ids.tolist(), one.starts(0, 10**9).tolist(), one.bytes(0, 10**9)) for one in streams]
    return rows, corpus.tokenizer.to_dict(), corpus.fingerprint(), corpus.summary()


def cut(path, generator):
    os.truncate(path, generator.randrange(path.stat().st_size))


def empty(path, generator):
    os.truncate(path, 0)


def remove(path, generator):
    path.unlink()


def zero(path, generator):
    data = bytearray(path.read_bytes())
    start = generator.choice([place for place, byte in enumerate(data) if byte] or [0])
    data[start : start + 8] = bytes(len(data[start : start + 8]))
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["new", "released", "large"])
@pytest.mark.parametrize("damage", [cut, empty, remove, zero])
def test_any_damaged_file_leaves_the_tokens_as_they_were(
    prepared, write, prose, tmp_path, monkeypatch, damage, kind
):
    monkeypatch.setattr(cache, "SETTLED_NANOSECONDS", -(10**9))
    if kind == "large":
        monkeypatch.setattr(cache, "ALWAYS_VERIFIED_BYTES", 0)
    source, root, copy = write("a.txt", prose(1, 30)), tmp_path / "cache", tmp_path / "copy"
    settings = {"using": None, "vocab_size": 270, "holdout": 0.3}
    expected, generator = tokens(prepared(source, **settings)), random.Random(0)
    if kind == "released":
        as_released(root)
        assert tokens(prepared(source, **settings)) == expected
    shutil.copytree(root, copy)
    files = [path for path in sorted(root.rglob("*")) if path.is_file() and path.stat().st_size]
    assert {"overlap.json", "tokenizer.json", "train.ids", "validation.starts"} < {one.name for one in files}
    for path in files:
        damage(path, generator)
        assert tokens(prepared(source, **settings)) == expected, path
        shutil.rmtree(root)
        shutil.copytree(copy, root)


def test_a_changed_digit_is_noticed_and_named(prepared, write, prose, capsys):
    source = write("a.txt", prose(1, 30))
    expected = prepared(source).summary()
    path = Path(expected["cache"], "validation.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokens": 3}))
    assert prepared(source).summary() == expected
    assert str(path) in capsys.readouterr().err


def test_large_token_files_are_hashed_only_after_a_change(prepared, write, prose, monkeypatch):
    monkeypatch.setattr(cache, "ALWAYS_VERIFIED_BYTES", 0)
    source, hashed, file_digest = write("a.txt", prose(1, 30)), [], cache.file_digest
    folder = Path(prepared(source).summary()["cache"])
    monkeypatch.setattr(cache, "file_digest", lambda path: hashed.append(path.name) or file_digest(path))
    prepared(source)
    assert hashed.count("train.ids") == 0
    os.utime(folder / "train.ids", (0, 0))
    for _ in range(2):
        prepared(source)
    assert hashed.count("train.ids") == 1


def test_damage_in_a_read_only_cache_is_named(prepared, write, prose, monkeypatch):
    def refuse(path):
        raise PermissionError("Read-only file system")

    source = write("a.txt", prose(1, 30))
    os.truncate(Path(prepared(source).summary()["cache"], "train.sizes"), 5)
    monkeypatch.setattr(cache, "_lock", refuse)
    with pytest.raises(DataError, match=r"train\.sizes is damaged.*`data\.cache_dir`"):
        prepared(source)


@pytest.mark.parametrize("named", [True, False])
def test_the_validation_digest_is_that_of_the_text(
    prepared, write, prose, documents, bpe, tmp_path, monkeypatch, named
):
    lossy = Tokenizer.from_dict(bpe.to_dict())
    lossy.backend.normalizer = tokenizers.normalizers.Lowercase()

    def corpus(seed, using=bpe, name="a.txt"):
        path = write(name, prose(seed, 60))
        source = write("train.txt", prose(9, 20)) if named else path
        return prepared(source, validation=path if named else None, validation_bytes=200, using=using)

    def found(*arguments):
        return corpus(*arguments).summary()["validation_digest"]

    expected = hashlib.sha256("".join(documents(corpus(1), "validation")).encode()).hexdigest()
    assert found(1) == found(1, lossy) == found(1, None, "b.txt") == expected != found(2)
    as_released(tmp_path / "cache")
    monkeypatch.setattr(preparing, "write_tokens", None)
    assert found(1, lossy) == expected
    monkeypatch.setattr(preparing, "LARGEST_REREAD_BYTES", -1)
    monkeypatch.setattr(preparing, "CorpusSplit", None)
    assert found(1) == expected


def test_the_digest_of_questions_follows_their_content(tmp_path, bpe):
    def found(name, rows, tokenizer=bpe):
        data = Questions(str(write_jsonl(tmp_path / name, rows)))
        data.use_tokenizer(tokenizer)
        data.setup("test")
        return data.summary()["validation_digest"]

    first = found("a.jsonl", facts(5))
    assert first == found("b.jsonl", facts(5)[::-1], Tokenizer.train([], 257))
    assert first != found("a.jsonl", [row | {"answer": "other"} for row in facts(5)])
