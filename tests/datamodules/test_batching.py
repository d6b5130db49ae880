"""The rows of a step depend on the seed and the step, and on nothing else."""

import itertools
import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from datamodules import IGNORE, DataError
from datamodules.batching import (
    BatchLayout,
    EvaluationLoader,
    TrainingLoader,
    continued,
    sample_index,
    shuffled,
)
from tests.datamodules.workers import run_two, train_and_resume
from tests.processes import free_port


class Numbers(list):
    collate = staticmethod(list)


def take(loader, count):
    return list(itertools.islice(loader, count))


def test_every_epoch_is_a_new_permutation():
    for size in [*range(1, 40), 64, 65, 1000]:
        epochs = [
            [sample_index(epoch * size + index, size, 7) for index in range(size)] for epoch in range(2)
        ]
        assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(size))
        assert size < 8 or epochs[0] != epochs[1]


def test_the_shuffle_is_uniform_and_needs_no_table():
    counts = Counter(shuffled(3, 10, str(key)) for key in range(3000))
    assert sum((count - 300) ** 2 / 300 for count in counts.values()) < 27.9  # Chi-squared, p = 0.001.
    assert {sample_index(draw, 10**13, 0) // 10**12 for draw in range(200)} == set(range(10))


def test_a_step_is_the_same_on_any_layout_and_after_a_resume():
    generator = random.Random(0)
    for seed in range(30):
        ranks, accumulation, micro, step = (generator.randint(1, 4) for _ in range(4))
        data, size = Numbers(range(generator.randint(1, 30))), ranks * accumulation * micro
        expected = take(TrainingLoader(data, BatchLayout(size), seed), step + 2)[step:]
        trainer = SimpleNamespace(global_step=0, lightning_module=None)
        layouts = [BatchLayout(size, rank, ranks, accumulation) for rank in range(ranks)]
        loaders = [TrainingLoader(data, layout, seed, trainer) for layout in layouts]
        trainer.global_step = step
        turns = take(zip(*loaders, strict=True), 2 * accumulation)
        assert [row for turn in turns for batch in turn for row in batch] == expected[0] + expected[1]
        assert {len(batch) for turn in turns for batch in turn} == {micro}


def test_evaluation_deals_every_item_once_and_keeps_ranks_in_step():
    for size, ranks, micro in itertools.product([1, 2, 7, 12], [1, 2, 3], [1, 4]):
        layouts = [BatchLayout(2 * ranks * micro, rank, ranks, 2) for rank in range(ranks)]
        loaders = [EvaluationLoader(Numbers(range(size)), layout) for layout in layouts]
        turns = list(zip(*loaders, strict=True))
        assert [row for turn in turns for batch in turn for row in batch] == list(range(size))
        assert {len(loader) for loader in loaders} == {len(turns)}


def test_a_rank_without_rows_scores_nothing(prepared, write):
    corpus = prepared(validation=write("a.txt", "short"), stage="validate")
    corpus.trainer = SimpleNamespace(global_rank=1, world_size=2, accumulate_grad_batches=1)
    (batch,) = corpus.val_dataloader()
    assert batch["targets"].tolist() == [[IGNORE] * 16]
    assert batch["bytes"].tolist() == [0]


def test_an_indivisible_batch_is_refused():
    with pytest.raises(DataError, match=r"`data\.batch_size=16` .* multiple of 6"):
        BatchLayout(16, ranks=2, accumulation=3)


def test_batches_follow_the_seed_but_not_workers_or_the_global_generator(prepared, write, prose, monkeypatch):
    path = write("a.txt", prose(1, 50))

    def batches(**settings):
        return [batch["inputs"].tolist() for batch in take(prepared(path, **settings).train_dataloader(), 12)]

    state = torch.get_rng_state()
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    assert batches() == batches(seed=0, num_workers=2) != batches(seed=5)
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    assert batches() == batches(seed=5) != batches(seed=0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_a_stock_trainer_on_two_ranks_resumes_the_same_batches(prepared, write, prose, tmp_path):
    corpus = prepared(write("a.txt", prose(1, 30)), using=None, batch_size=8, seed=0)
    assert corpus.summary()["train_tokens"] < 8 * 8 * 16  # The run crosses an epoch boundary.
    rows, sizes = zip(*run_two(train_and_resume, tmp_path, free_port()), strict=True)
    seen = [row for turn in zip(*rows, strict=True) for batch in turn for row in batch]
    assert seen == [row for batch in take(corpus.train_dataloader(), 8) for row in batch["inputs"].tolist()]
    assert sum(sizes) == corpus.summary()["validation_bytes"]


def test_runs_that_follow_each_other_see_every_item_once_in_an_epoch():
    generator = random.Random(0)
    for _ in range(200):
        size = generator.randint(1, 40)
        starts = [0, *sorted(generator.choices(range(3 * size), k=generator.randint(0, 4)))]
        legs = [(start, generator.randrange(3)) for start in starts]
        items = []
        for draw in range(3 * size):
            place, seed = continued(draw, size, [leg for leg in legs if leg[0] <= draw])
            items.append(sample_index(place, size, seed))
        assert [sorted(items[n : n + size]) for n in range(0, 3 * size, size)] == [list(range(size))] * 3
