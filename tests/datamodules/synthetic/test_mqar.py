import random
from itertools import islice

import pytest
import torch

from datamodules import MQAR, DataError
from datamodules.synthetic.mqar import Sequences
from lightning_modules import load_model
from tests.runs import summary


def test_each_key_is_asked_once_and_its_target_is_its_value():
    generator = random.Random(0)
    for _ in range(60):
        pairs = generator.randint(1, 12)
        half, context = generator.randint(pairs + 1, 40), generator.randint(3 * pairs, 6 * pairs)
        batch = Sequences((pairs,), 2 * half, context, 0, 10).collate(
            [[(pairs, n)] for n in generator.sample(range(2**41), 4)]
        )
        for inputs, targets in zip(batch["inputs"].tolist(), batch["targets"].tolist(), strict=True):
            table = dict(zip(inputs[: 2 * pairs : 2], inputs[1 : 2 * pairs : 2], strict=True))
            assert len(table) == pairs
            assert all(0 < key < half <= value < 2 * half for key, value in table.items())
            asked = inputs[2 * pairs :]
            assert sorted(filter(None, asked)) == sorted(table)
            assert [max(target, -1) for target in targets] == [-1] * 2 * pairs + [
                table.get(t, -1) for t in asked
            ]


def test_a_sequence_depends_on_its_number_alone_and_gives_nothing_away():
    sequences = Sequences((4,), 32, 16, 0, 10)
    batch = sequences.collate([[(4, n) for n in range(4000)]])
    assert torch.equal(sequences.collate([[(4, 17)], [(4, 3)]])["inputs"], batch["inputs"][[17, 3]])
    answers = batch["targets"][batch["targets"] >= 0].view(-1, 4)
    # Neither the order of the pairs nor a key's id tells its value.
    assert (answers == batch["inputs"][:, 1:8:2]).float().mean() == pytest.approx(1 / 4, abs=0.02)
    assert abs(torch.corrcoef(batch["inputs"][:, :2].T.float())[0, 1]) < 0.05


def test_training_validation_and_tuning_have_different_sequences():
    loaders = (MQAR().train_dataloader(), MQAR().val_dataloader(), MQAR(tuning_split=True).val_dataloader())
    rows = [tuple(row) for loader in loaders for row in next(iter(loader))["inputs"].tolist()]
    assert len(set(rows)) == len(rows) == 3 * 64


def test_mixed_training_lets_in_more_pairs_step_by_step_with_as_many_targets():
    batches = list(islice(MQAR([8, 2, 4], batch_size=3, curriculum_steps=4).train_dataloader(), 14))
    assert [len(batch["inputs"][0]) // 4 for batch in batches] == [2, 2, 2, 2, 2, 4, 2, 4, 8, 2, 4, 8, 2, 4]
    assert {int((batch["targets"] >= 0).sum()) for batch in batches} == {3 * 8}
    rows = [tuple(row) for batch in batches for row in batch["inputs"].tolist()]
    assert len(set(rows)) == len(rows)


@pytest.mark.slow
def test_each_number_of_pairs_is_scored_on_its_own_sequences(lightning):
    sizes = [
        "--data.pairs=[1,3]",
        "--data.vocab_size=8",
        "--data.validation_size=21",
        "--trainer.max_steps=20",
    ]
    lightning("fit", "--config=recall/mixed", *sizes, "--wandb=false", "--run_dir=run")
    decoder, right = load_model("run")[0], {1: [], 3: []}
    for batch in MQAR([1, 3], 8, batch_size=1, validation_size=21).val_dataloader():
        scored = batch["targets"] >= 0
        right[int(scored.sum())] += (decoder(batch["inputs"]).argmax(-1) == batch["targets"])[scored].tolist()
    each, found = [sum(one) / len(one) for one in right.values()], summary("run")
    assert [found["val_accuracy/pairs_1"], found["val_accuracy/pairs_3"]] == pytest.approx(each)
    assert found["val_accuracy"] == pytest.approx(sum(each) / 2)
    assert each[0] != each[1]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"pairs": 32}, "vocab_size` from 66"),
        ({"context": 23}, "context` from 24"),
        ({"pairs": 0}, "at least 1"),
        ({"pairs": [4, 4]}, "different ones"),
        ({"pairs": []}, "different ones"),
        ({"pairs": [2, 32]}, "vocab_size` from 66"),
    ],
)
def test_what_cannot_fit_is_refused(settings, cause):
    with pytest.raises(DataError, match=cause):
        MQAR(**settings)
