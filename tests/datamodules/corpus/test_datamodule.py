"""Sources, settings and the cache."""

import gzip
import hashlib
import json
import os
import pickle
import random
from pathlib import Path

import huggingface_hub
import pytest
import yaml

from datamodules import Corpus, DataError, Tokenizer, cache
from datamodules.corpus import sources
from datamodules.corpus.tokens import preparing
from tests.datamodules.workers import prepare_offline, run_two

ROOT = Path(__file__).parents[3]


@pytest.fixture
def builds(monkeypatch):
    """The sides that were tokenized."""
    sides = []
    write_tokens = preparing.write_tokens

    def record(stem, *arguments):
        sides.append(stem.name)
        return write_tokens(stem, *arguments)

    monkeypatch.setattr(preparing, "write_tokens", record)
    return sides


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves `tmp_path/hub` through the real `datasets` under any id, and lists the requests."""
    import datasets

    requests = []
    load_dataset = datasets.load_dataset

    def load(name, subset, *, split, revision, streaming):
        requests.append((name, subset, split, streaming))
        return load_dataset(str(tmp_path / "hub"), split=split, streaming=streaming, cache_dir=str(tmp_path))

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", load)
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda *_, **__: None)
    return requests


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def test_the_default_source_is_the_standard_library(prepared, documents, monkeypatch):
    import abc

    monkeypatch.setattr(sources, "STANDARD_LIBRARY_BYTES", 60_000)
    corpus = prepared(using=None, vocab_size=300)
    text = "".join(documents(corpus, "train") + documents(corpus, "validation"))
    assert abc.ABCMeta.__doc__.splitlines()[0] in text
    assert len(corpus.tokenizer) == 300


def test_the_same_text_saved_otherwise_gives_the_same_tokens(prepared, write, prose):
    text = prose(1, 200)
    windows = text.replace("\n", "\r\n")
    forms = [
        text.encode(),
        windows.encode("utf-8-sig"),
        windows.encode("utf-16"),
        gzip.compress(text.encode()),
    ]
    assert len({prepared(write("a.txt", data), using=None).fingerprint() for data in forms}) == 1


@pytest.mark.parametrize("settled", [False, True])
def test_a_change_at_the_same_path_rebuilds(prepared, write, prose, monkeypatch, settled):
    monkeypatch.setattr(cache, "SETTLED_NANOSECONDS", -(10**9) if settled else 10**12)
    path = Path(write("a.txt", prose(1, 100)))
    first, before = prepared(str(path)), path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # Same size and mtime, as `cp -p` may leave.
        write("a.txt", prose(1, 100).replace("whale", "shark"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert prepared(str(path)).fingerprint() != first.fingerprint()


def test_a_change_of_tokenizer_or_settings_rebuilds(prepared, write, prose, bpe):
    source = write(
        "a.jsonl", "".join(json.dumps({"text": prose(n, 5), "b": prose(-n, 4)}) + "\n" for n in range(50))
    )
    path = write("tokenizer.json", bpe.backend.to_str())
    changes = [{}, {"column": "b"}, {"documents": "line"}, {"holdout": 0.2}, {"token_limit": 99}]
    changes += [{"validation_bytes": 300}, {"validation": write("b.txt", "other")}]
    seen = {prepared(source, using=None, tokenizer=path, **change).fingerprint() for change in changes}
    write("tokenizer.json", Tokenizer.train([prose(5, 50)], 300).backend.to_str())
    seen.add(prepared(source, using=None, tokenizer=path).fingerprint())
    assert len(seen) == len(changes) + 1


def test_nothing_else_rebuilds(prepared, write, prose, builds):
    first = prepared(write("a.txt", prose(1, 100)), using=None)
    moved = prepared(write("b.txt", prose(1, 100)), using=None, context=8, batch_size=2, seed=3)
    resumed = prepared(write("a.txt", prose(1, 100)), using=Tokenizer.from_dict(first.tokenizer.to_dict()))
    assert builds == ["validation", "train"]
    assert first.fingerprint() == moved.fingerprint() == resumed.fingerprint()


@pytest.mark.parametrize("damage", ["killed", "truncated", "deleted"])
def test_a_half_written_cache_is_never_used(prepared, write, prose, documents, builds, damage):
    path = write("a.txt", prose(1, 100))
    whole = prepared(path)
    expected, folder = documents(whole, "train"), Path(whole.summary()["cache"])
    if damage == "deleted":
        (folder / "train.starts").unlink()
    else:
        os.truncate(folder / "train.ids", 100)
    if damage == "killed":
        folder.rename(folder.with_name(f".{folder.name}.partial"))
    assert documents(prepared(path), "train") == expected
    assert builds.count("train") == 2
    assert not list(folder.parent.glob("*.partial"))


@pytest.mark.slow
def test_processes_share_one_build_and_a_hub_cache_needs_neither_datasets_nor_network(
    prepared, write, prose, hub, tmp_path
):
    write("hub/train.jsonl", jsonl(prose(seed, 3) for seed in range(100)))
    streamed = prepared("owner/set", using=None)
    names = [write("a.txt", prose(1, 1000)), "owner/set"]
    (built, first), (also_built, second) = run_two(prepare_offline, names, str(tmp_path / "cache"))
    assert (built + also_built).count("train") == 1
    assert first == second
    assert first[-1] == streamed.fingerprint()


def test_a_hub_stream_is_read_only_as_far_as_needed(prepared, write, prose, documents, hub, monkeypatch):
    monkeypatch.setattr(sources, "STREAM_HEAD_BYTES", 20_000)
    monkeypatch.setattr("datamodules.tokenizer.streaming.BATCH_CHARACTERS", 1000)
    texts = [prose(seed, 3) for seed in range(200)]
    write("hub/train-0.jsonl", jsonl(texts))
    write("hub/train-1.jsonl", "broken")
    corpus = prepared("owner/set", token_limit=1000)
    assert corpus.summary()["train_tokens"] == 1000
    validation, (*whole, cut) = documents(corpus, "validation"), documents(corpus, "train")
    rest = [text for text in texts if text not in validation]
    assert whole == rest[: len(whole)]
    assert rest[len(whole)].startswith(cut.rstrip("\ufffd"))
    with pytest.raises(DataError, match="Cannot load owner/set"):
        prepared("owner/set")


def test_a_hub_stream_that_fails_now_and_then_gives_the_same_tokens(
    prepared, write, prose, hub, monkeypatch, tmp_path
):
    import datasets

    for file in range(3):
        write(f"hub/train-{file}.jsonl", jsonl(prose(100 * file + seed, 3) for seed in range(40)))
    steady, rows, generator = prepared("owner/set"), datasets.IterableDataset.__iter__, random.Random(0)
    failures = []

    def flaky(self):
        for row in rows(self):
            if generator.random() < 0.02:
                failures.append(row)
                raise OSError("502 Server Error")
            yield row

    monkeypatch.setattr("datamodules.io.retrying.WAITS_SECONDS", (0,) * 20)
    monkeypatch.setattr(datasets.IterableDataset, "__iter__", flaky)
    assert prepared("owner/set", cache_dir=str(tmp_path / "b")).fingerprint() == steady.fingerprint()
    assert len(failures) > 3


@pytest.mark.parametrize("name", ["c4", "fineweb_edu", "openwebtext", "tinystories", "wikitext103"])
def test_packaged_configs_stream_their_data_set(prepared, write, prose, documents, hub, name):
    settings = yaml.safe_load((ROOT / f"configs/data/{name}.yaml").read_text())["data"]
    rows = [prose(seed, 1) for seed in range(40)]
    write("hub/train.jsonl", jsonl(rows))
    write("hub/validation.jsonl", jsonl(["", " = Title = \n", "Body.\n"]))
    corpus = prepared(**settings)
    splits = {"train", settings.get("validation_split", "train")}
    assert set(hub) == {(settings["source"], settings.get("subset"), split, True) for split in splits}
    if name == "wikitext103":
        assert documents(corpus, "validation") == ["\n = Title = \nBody.\n"]
        assert prepared(**settings | {"documents": "auto"}).fingerprint() == corpus.fingerprint()
    else:
        assert set(documents(corpus, "train")) < {*rows, ""}


def test_a_mistyped_path_that_looks_like_a_hub_id_names_both(prepared, monkeypatch):
    def refuse(*_, **__):
        raise OSError("404")

    monkeypatch.setattr(huggingface_hub, "dataset_info", refuse)
    with pytest.raises(DataError, match="data/boks is neither a local path nor a data set"):
        prepared("data/boks")
    with pytest.raises(DataError, match=r"`data\.source`: no file matches data/boks\.txt"):
        prepared("data/boks.txt")


def test_validating_does_not_touch_the_training_source(prepared, write, prose, documents):
    corpus = prepared("gone.txt", "validate", validation=write("a.txt", "é" * 50), validation_bytes=21)
    assert documents(corpus, "validation") == ["é" * 10]
    with pytest.raises(DataError, match="no file matches"):
        corpus.setup("fit")


def test_every_token_limit_keeps_a_prefix(prepared, write):
    tokenizer = Tokenizer.train([], 257)
    source, validation = write("a.jsonl", jsonl(["abc", "d", "ef"])), write("b.txt", "z")
    stream = tokenizer.encode("<|endoftext|>".join(["", "abc", "d", "ef", ""]))
    for limit in range(1, 12):
        corpus = prepared(source, validation=validation, using=tokenizer, context=1, token_limit=limit)
        assert corpus.train_dataloader().data.stream.ids.tolist() == stream[: limit + 1]


def test_bad_sources_are_refused_with_the_cause(prepared, write, prose, tmp_path):
    good = write("good.txt", prose(1, 30))
    (tmp_path / "bare").mkdir()
    for settings, message in [
        ({"source": [good, write("empty.txt", "")]}, r"empty\.txt is empty"),
        ({"source": write("blank.txt", " \n<|endoftext|>\n")}, "is empty"),
        ({"source": write("header.csv", "text\n")}, "is empty"),
        ({"source": str(tmp_path / "bare")}, "holds no files"),
        ({"source": write("tiny.txt", "Too short.")}, "No training text"),
        ({"source": good, "context": 4096}, r"too small.*`data\.context"),
        ({"source": good, "validation": "gone.txt"}, r"`data\.validation`: no file"),
        ({"source": good, "validation": write("gap.txt", "\n\na"), "validation_bytes": 1}, "blank"),
        ({"source": good, "validation_split": "test"}, "hub data sets only"),
        ({"source": good, "cache_dir": good}, r"`data\.cache_dir"),
    ]:
        with pytest.raises(DataError, match=message):
            prepared(**settings)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("source", []),
        ("validation", ""),
        ("context", 0),
        ("batch_size", -1),
        ("vocab_size", 256),
        ("vocab_size", 10**12),
        ("encoding", "base64"),
        ("documents", "page"),
        ("holdout", 5),
        ("num_workers", -1),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(DataError, match=f"`data.{name}"):
        Corpus(**{name: value})


def test_pickling_does_not_copy_the_tokens(prepared, write, prose, documents):
    corpus = prepared(write("a.txt", prose(1, 2000)))
    data = pickle.dumps(corpus)
    assert len(data) < corpus.summary()["train_tokens"]
    assert documents(pickle.loads(data), "train") == documents(corpus, "train")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        *(
            (name, jsonl(["one cat", "two dogs"]), ["one cat", "two dogs"])
            for name in (
                "a.jsonlines",
                "a.jl",
                "a.jsonl.1",
                "a.jsonl-00001-of-00004",
                "part-0",
                "a.txt",
                "a.csv",
            )
        ),
        ("a.jl", "f(x) = x\n", ["f(x) = x\n"]),
        ("log.txt", '{"level": 1}\n', ['{"level": 1}\n']),
        ("a.jsonl", '{"text": "one"}\n{"text": NaN}\n{"text": 1984}\n', ["one", "1984"]),
        ("a.csv", "Pets\n\nid,text\n1,one cat\nid,text\n2,two dogs\n", ["one cat", "two dogs"]),
    ],
)
def test_a_table_is_never_trained_on_as_raw_text(prepared, write, documents, name, content, expected):
    assert documents(prepared(validation=write(name, content), stage="validate"), "validation") == expected


@pytest.mark.parametrize(
    ("name", "content", "released", "reused"),
    [
        ("a.txt", "one cat\n", "text", True),
        ("a.jsonl", jsonl(["one cat"]), ".jsonl", True),
        ("a.csv", 'id,text\n1,"one, cat"\n', ".csv", True),
        ("a.tsv", 'id\ttext\n1\t"one ""cat"""\n2\t"two\ndogs"\n', ".tsv", True),
        ("a.tsv", 'id\ttext\n1\t"one\n2\ttwo"\n', ".tsv", False),
        ("a.csv", "id,text\n1,one\nid,text\n2,two\n", ".csv", False),
        ("a.jl", jsonl(["one cat"]), "text", False),
    ],
)
def test_a_cache_of_version_0_1_is_reused_unless_it_holds_a_misread(
    prepared, write, bpe, name, content, released, reused
):
    def digest(value):
        return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]

    reading = {"column": "text", "encoding": None, "rule": "auto"}
    files = [digest([hashlib.sha256(content.encode()).hexdigest()]), [released], reading]
    key = [[[[], [files]], None, None], digest(bpe.backend.to_str()), bpe.eos_id, None]
    folder = Path(prepared(validation=write(name, content), stage="validate").summary()["cache"])
    assert (folder.name == digest([1, key])) == reused


def test_a_cache_of_garbled_accents_is_not_reused(prepared, write, monkeypatch):
    settings = {"validation": write("a.txt", "é é é".encode() + b"\x92"), "encoding": "cp1252"}
    with monkeypatch.context() as as_released:
        as_released.setattr("datamodules.io.text._is_mostly_utf8", lambda path: False)
        as_released.setattr(cache.DiskCache, "remembered", lambda self, kind, key, compute: compute())
        prepared(stage="validate", **settings)
    with pytest.raises(DataError, match="line 1"):
        prepared(stage="validate", **settings)


def test_a_test_split_beside_the_training_split_is_not_trained_on(prepared, write, prose, tmp_path):
    _, valid, test = (write(f"set/{name}.txt", prose(name, 30)) for name in ("train", "valid", "test"))
    with pytest.raises(DataError, match=r"test\.txt, which is not meant for training"):
        prepared(f"{tmp_path}/set", validation=valid)
    assert prepared(f"{tmp_path}/set", validation=[valid, test]).summary()["train_documents"] == 1


def test_empty_rows_are_counted_and_a_column_of_them_is_refused(prepared, write, prose):
    def table(empty):
        rows = [{"text": None if n < empty else prose(n, 3), "body": prose(n, 3)} for n in range(40)]
        return write(f"{empty}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    assert prepared(table(7)).summary()["skipped_rows"] == 7
    with pytest.raises(DataError, match="`text` is empty in 38 of the 40 rows"):
        prepared(table(38))
