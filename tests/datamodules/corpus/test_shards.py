"""However the work is divided or interrupted, the tokens are the same."""

import json
import os
import random
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

import datamodules
from datamodules import Corpus, DataError
from datamodules.corpus import sources
from datamodules.corpus.tokens import shards
from datamodules.corpus.tokens.workers import Processes
from datamodules.io import retrying
from datamodules.tokenizer.fast import Disagreement
from tests.datamodules.corpus.samples import SETTINGS, sample_corpus
from tests.runs import ROOT
from tests.slurm import Cluster

# The fingerprint and the removed bytes for each of `SETTINGS`, as version 0.1 gave them.
RELEASED = json.loads((Path(__file__).parents[2] / "fixtures/corpus_fingerprints.json").read_text())


@pytest.fixture
def small(monkeypatch):
    def small(shard=9000, part=20_000):
        monkeypatch.setattr(shards, "SHARD_CHARACTERS", shard)
        monkeypatch.setattr(sources, "SMALLEST_PART_BYTES", part)

    small()
    return small


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return sample_corpus(tmp_path)


def outcome(corpus):
    return {key: value for key, value in corpus.summary().items() if key != "cache"}


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_shards_of_any_size_give_the_released_tokens(prepared, folder, small, name):
    generator = random.Random(name)
    for cache in "ab":
        small(generator.randint(500, 30_000), generator.randint(1, 100_000))
        corpus = prepared(folder, using=None, vocab_size=300, cache_dir=cache, **SETTINGS[name])
        fingerprint, removed_bytes = RELEASED[name]
        assert corpus.streams_digest() == fingerprint
        if name != "limited":  # There, the count runs to the end of the last shard.
            assert corpus.summary()["removed_bytes"] == removed_bytes


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_an_interruption_costs_one_shard(prepared, folder, small, monkeypatch, seed):
    stored, store, stop = [], shards._store, None

    def failing(path, *content):
        if len(stored) == stop:
            raise KeyboardInterrupt
        stored.append(path.parts[-2:])
        store(path, *content)

    monkeypatch.setattr(shards, "_store", failing)
    whole, every = outcome(prepared(folder, cache_dir="whole")), list(stored)
    stored.clear()
    for stop in sorted(random.Random(seed).sample(range(len(every)), 3)):  # noqa: B007
        with pytest.raises(KeyboardInterrupt):
            prepared(folder)
    stop = None
    assert outcome(prepared(folder)) == whole
    assert stored == every
    assert not list(Path("cache/shards").iterdir())


@pytest.mark.parametrize("damage", ["cut", "changed"])
def test_a_damaged_shard_is_made_again(prepared, folder, small, monkeypatch, damage):
    whole = outcome(prepared(folder, cache_dir="whole"))
    with monkeypatch.context() as patch:
        patch.setattr("datamodules.corpus.tokens.preparing.load_segment", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            prepared(folder)
    path = min(Path("cache").rglob("1.npz"))
    data = bytearray(path.read_bytes())
    data[300] ^= 1
    path.write_bytes(data[:-40] if damage == "cut" else data)
    if damage == "changed":
        with pytest.raises(DataError, match=r"1\.npz was damaged"):
            prepared(folder)
    assert outcome(prepared(folder)) == whole


@pytest.mark.slow
def test_processes_and_jobs_give_one_digest(lightning, folder, small, tmp_path, monkeypatch):
    small(part=150_000)
    flags = ["prepare", f"--data.source={folder}", "--data.vocab_size=300"]

    def digests(*way):
        output = lightning(*flags, f"--data.cache_dir=cache{len(way)}{''.join(way)}", *way).out
        return [line.split() for line in output.splitlines() if "cache" not in line]

    alone = digests()
    assert any("train_digest" in line for line in alone)
    monkeypatch.setattr(shards, "_store", None)  # So the others must have done the work.
    assert digests("--jobs=2") == digests("--slurm=local") == alone
    with Cluster(tmp_path / "slurm", monkeypatch, limit=1) as cluster:
        assert digests("--slurm") == alone
    assert len(cluster.states) == 4


@pytest.mark.slow
def test_a_workers_error_is_reported_and_the_rest_is_kept(folder, small, bpe):
    Path(folder, "z.jsonl").write_text('{"text": "fine"}\n{"text": ')
    corpus = Corpus(folder, "valid.txt", cache_dir="cache")
    corpus.use_tokenizer(bpe)
    corpus.workers = Processes(2)
    with pytest.raises(DataError, match=r"z\.jsonl, line 2"):
        corpus.setup()
    assert list(Path("cache").rglob("survey.json"))


def test_a_worker_starts_without_torch_and_the_packages_names_are_still_there():
    script = "from datamodules.corpus.tokens import shards, workers; import sys; "
    script += "print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "False\n"
    assert {"Corpus", "PopQA", "qa"} <= set(dir(datamodules))
    assert not hasattr(datamodules, "Corpse")


def test_a_disagreement_of_the_encoders_holds_for_later_tries(prepared, folder, small, monkeypatch):
    def disagree(*_):
        raise Disagreement("They differ.")

    with monkeypatch.context() as patch, pytest.raises(Disagreement):  # noqa: PT012
        patch.setattr(shards.Tokenizing, "_next", disagree)
        prepared(folder)
    with pytest.raises(DataError, match="They differ"):
        prepared(folder)
    monkeypatch.setenv("ATTNLAB_ENCODER", "tokenizers")
    assert prepared(folder).summary()["train_tokens"]


def test_ten_billion_tokens_open_without_being_read(prepared, folder):
    entry, tokens = Path(prepared(folder).summary()["cache"]), 10**10
    header = json.loads((entry / "train.json").read_text())
    header["tokens"], header["file_sizes"][:2] = tokens - 1, (2 * tokens, tokens)
    (entry / "train.json").write_text(json.dumps(header))
    (entry / "checksums.json").unlink()
    os.truncate(entry / "train.ids", 2 * tokens)
    os.truncate(entry / "train.sizes", tokens)
    tracemalloc.start()
    try:
        corpus = prepared(folder, context=1024)
        batch, peak = next(iter(corpus.train_dataloader())), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        shutil.rmtree(entry)
    assert (corpus.summary()["train_tokens"], batch["inputs"].shape) == (tokens - 1, (16, 1024))
    assert peak < 20e6


def test_a_read_that_fails_gives_each_item_once(monkeypatch):
    monkeypatch.setattr(retrying, "WAITS_SECONDS", (0, 0))
    failures = [3, 0, 7, 7]

    def read():
        stop = failures.pop(0) if failures else 10
        yield from range(stop)
        if stop < 10:
            raise ConnectionError("502")

    assert list(retrying.retried(read, "it")) == list(range(10))
    failures += [1, 1, 1]
    with pytest.raises(ConnectionError):
        list(retrying.retried(read, "it"))
