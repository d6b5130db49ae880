import json

import pytest
import torch

from datamodules import IGNORE, Tokenizer

TEXTS = ["abcde", "é", "f", "ghijklmnopq", "rs"]


@pytest.fixture
def corpus_with(prepared, write):
    path = write("a.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    backend = Tokenizer.train([], 257).backend

    def corpus_with(prefix, context=4):
        tokenizer = Tokenizer(backend, 0, prefix_ids=prefix)
        return prepared(validation=path, stage="validate", using=tokenizer, context=context)

    return corpus_with


@pytest.mark.parametrize("prefix", [None, (), (7,), (7, 8), (7, 8, 0)])
def test_documents_open_with_the_prefix_which_is_never_a_target(corpus_with, prefix):
    opening, inputs, targets, positions = list(prefix or [0]), [], [], []
    for ids in map(corpus_with(prefix).tokenizer.encode, TEXTS):
        inputs += opening + ids
        targets += [IGNORE] * (len(opening) - 1) + ids + [0]
        positions += range(len(opening + ids))
    for context in (1, 2, 3, 5, 64):
        batches = list(corpus_with(prefix, context).val_dataloader())
        found = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
        flat = {name: values.flatten()[: len(inputs)].tolist() for name, values in found.items()}
        assert (flat["inputs"], flat["targets"]) == (inputs, targets)
        assert flat["positions"] == [min(one, place % context) for place, one in enumerate(positions)]
        assert (found["targets"].flatten()[len(inputs) :] == IGNORE).all()
        assert found["bytes"].tolist() == (found["targets"] > 0).sum(1).tolist()


def test_only_a_prefix_other_than_the_end_of_text_changes_the_fingerprint(corpus_with):
    corpora = [corpus_with(prefix) for prefix in (None, (), (0,), (7,))]
    assert [one.fingerprint() == corpora[0].streams_digest() for one in corpora] == [1, 1, 1, 0]
    assert len({one.summary()["cache"] for one in corpora}) == 1
