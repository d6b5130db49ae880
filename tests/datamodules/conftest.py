import random

import pytest

from datamodules import IGNORE, Corpus, Tokenizer

WORDS = "the a of whale sea ship naïve café 東京 🙂 didn't 1851 sailed, north. Ahab said: why? and to in"


def _prose(seed, lines, words=(12, 20)):
    generator = random.Random(seed)
    return "".join(
        " ".join(generator.choices(WORDS.split(), k=generator.randint(*words))) + "\n" for _ in range(lines)
    )


@pytest.fixture(scope="session")
def prose():
    """Seeded lines of random words, some of several bytes a character."""
    return _prose


@pytest.fixture(scope="session")
def bpe():
    return Tokenizer.train([_prose(0, 200)], 320)


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def prepared(tmp_path, bpe):
    """A Corpus after `setup`, with a fixed tokenizer unless `using` is None."""

    def prepared(source=None, stage="fit", using=bpe, **settings):
        corpus = Corpus(source, **{"context": 16, "cache_dir": str(tmp_path / "cache")} | settings)
        if using is not None:
            corpus.use_tokenizer(using)
        corpus.setup(stage)
        return corpus

    return prepared


@pytest.fixture(scope="session")
def documents():
    """The documents of one side, rebuilt from the rows that a model would be given."""

    def documents(corpus, side):
        loader = corpus.train_dataloader() if side == "train" else corpus.val_dataloader()
        rows = type(loader.data)(loader.data.stream, 10**6, keep_partial_row=True)
        batch = rows.collate([rows[0]])
        scored = batch["targets"][0] != IGNORE
        inputs, positions = batch["inputs"][0][scored], batch["positions"][0][scored]
        parts = inputs.tensor_split((positions == 0).nonzero().flatten()[1:])
        return [corpus.tokenizer.decode(part[1:].tolist()) for part in parts]

    return documents
