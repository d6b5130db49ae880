"""Validation text is never trained on unnoticed."""

import gzip
import json
import random

import pytest

from datamodules import DataError
from datamodules.corpus import splitting


def lines(documents):
    return {line for document in documents for line in document.splitlines()}


@pytest.mark.parametrize("files", [1, 3, 60])
def test_the_held_out_part_and_training_divide_the_text(prepared, write, prose, documents, tmp_path, files):
    texts = [prose(seed, 1200 // files) for seed in range(files)]
    for number, text in enumerate(texts):
        write(f"books/{number}.txt", text)
    corpus = prepared(str(tmp_path / "books"))
    train, validation = documents(corpus, "train"), documents(corpus, "validation")
    assert not lines(train) & lines(validation)
    assert lines(train) | lines(validation) == lines(texts)
    assert 0.05 <= len(lines(validation)) / 1200 <= 0.07
    # A document never runs across a gap, and of many documents none is cut.
    assert all(any(part in text for text in texts) for part in train + validation)
    assert files < 60 or sorted(train + validation) == sorted(texts)


@pytest.mark.parametrize("layout", ["files", "rows", "repeated", "shuffled"])
def test_copies_do_not_land_on_both_sides(prepared, write, prose, documents, layout):
    text = prose(1, 500, words=(16, 20))
    copies = text.splitlines(keepends=True) * 3
    random.Random(0).shuffle(copies)
    source = {
        "files": [write("a.txt", text), write("b.txt", "A preface.\n" + text)],
        "rows": write("a.jsonl", "".join(json.dumps({"text": line}) + "\n" for line in copies)),
        "repeated": write("c.txt", text * 3),
        "shuffled": write("d.txt", "".join(copies)),
    }[layout]
    corpus = prepared(source)
    train, validation = lines(documents(corpus, "train")), lines(documents(corpus, "validation"))
    assert not train & validation - {"A preface."}
    assert train | validation >= lines([text])


def test_repeated_verse_of_short_lines_is_recognised(prepared, write, documents):
    verse = "".join(f"line number {number}\n" for number in range(3000))
    corpus = prepared(write("a.txt", verse + "An interlude.\n" + verse))
    train, validation = lines(documents(corpus, "train")), lines(documents(corpus, "validation"))
    assert len(validation) > 200
    assert not train & validation


def test_the_held_out_part_is_bounded_and_ignores_the_seed(prepared, write, prose, tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "HOLDOUT_BYTES", 2000)
    path = write("a.txt", prose(1, 2000))
    first, second = (prepared(path, seed=seed, cache_dir=str(tmp_path / str(seed))) for seed in (1, 2))
    assert 2000 <= first.summary()["validation_bytes"] < 2400
    assert first.fingerprint() == second.fingerprint()


def test_the_tokenizer_learns_nothing_from_validation_text(prepared, write, prose, documents):
    words = ["".join(random.Random(seed).choices("qxzjk", k=12)) for seed in range(40)]
    path = write("a.jsonl", "".join(json.dumps({"text": f"{word} " * 20}) + "\n" for word in words))
    corpus = prepared(path, using=None)
    held_out = {document.split()[0] for document in documents(corpus, "validation")}
    assert held_out == {word for word in words if len(corpus.tokenizer.encode(f" {word}")) > 1}


def test_the_tokenizer_sample_is_bounded(prepared, write, prose, monkeypatch, capsys):
    monkeypatch.setattr("datamodules.corpus.tokens.preparing.LARGEST_SAMPLE_BYTES", 100_000)
    prepared(write("a.txt", prose(1, 4000)), using=None)
    assert "on 0.1 MB" in capsys.readouterr().err


def test_a_validation_file_among_the_sources_is_left_out(prepared, write, prose, documents, tmp_path, capsys):
    text = prose(2, 1000)
    write("books/train.txt", prose(1, 50))
    write("books/copy.txt.gz", gzip.compress(text.encode()))
    corpus = prepared(str(tmp_path / "books"), validation=write("books/valid.txt", text))
    assert documents(corpus, "train") == [prose(1, 50)]
    assert documents(corpus, "validation") == [text]
    assert f"Left {2 * len(text.encode()):,} bytes out of training" in capsys.readouterr().err


def test_validation_text_inside_a_document_warns_on_every_run(prepared, write, prose, capsys):
    shared, own = prose(2, 50, words=(20, 30)), prose(3, 50, words=(20, 30))
    source, validation = write("all.txt", prose(1, 50) + shared), write("valid.txt", shared + own)
    for _ in range(2):
        assert prepared(source, validation=validation).summary()["validation_overlap"] == 0.5
        assert "Warning: 50% of the validation lines" in capsys.readouterr().err


def test_validating_on_the_source_itself_is_refused(prepared, write, prose):
    path = write("a.txt", prose(1, 50))
    with pytest.raises(DataError, match=r"No training text is left.*`data\.validation"):
        prepared(path, validation=path)


def test_real_books_share_no_long_line(prepared, write, shared_data, documents, tmp_path):
    for name in ("first.txt", "second.txt"):
        write(name, (shared_data / "corpus/book_sherlock_holmes.txt").read_text(encoding="utf-8")[:200_000])
    corpus = prepared(f"{tmp_path}/*.txt")
    shared = lines(documents(corpus, "train")) & lines(documents(corpus, "validation"))
    assert all(len(line.strip()) < 50 for line in shared)
    assert corpus.summary()["validation_bytes"] >= 20_000
