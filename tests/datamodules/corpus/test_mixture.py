import random
from collections import Counter
from itertools import islice
from types import SimpleNamespace

import pytest
import torch

from datamodules import Corpus, DataError
from datamodules.corpus.mixture import MixedRows, shares_of


@pytest.mark.parametrize("seed", range(20))
def test_any_stretch_has_the_shares_and_each_source_runs_through_epochs(seed):
    generator = random.Random(seed)
    weights = [generator.choice([0.1, 0.25, 1, 3, 7]) for _ in range(generator.randint(2, 4))]
    sources = [[(n, row) for row in range(generator.randint(1, 30))] for n in range(len(weights))]
    rows, start = MixedRows(sources, shares_of(weights)), generator.randrange(10**12)
    counts = Counter(rows[rows.draw(place, seed)][0] for place in range(start, start + 200))
    for number, weight in enumerate(weights):
        assert abs(counts[number] - 200 * weight / sum(weights)) <= len(weights)
    uses = Counter(rows[rows.draw(place, seed)] for place in range(300))
    for source in sources:
        assert max(uses[row] for row in source) - min(uses[row] for row in source) <= 1


def test_a_mixture_draws_by_weight_whatever_the_step_it_starts_at(prepared, write, prose):
    names = [write("small.txt", "1851 " * 300), write("large.txt", prose(0, 200).replace("1851", "sea"))]
    settings = {"validation": write("valid.txt", prose(1, 5)), "batch_size": 8}
    corpus = prepared(names, weights=[3, 1], **settings)
    batches = list(islice(corpus.train_dataloader(), 5))
    for batch in batches:
        assert sum("1851" in corpus.tokenizer.decode(row.tolist()) for row in batch["inputs"]) == 6
    corpus.trainer = SimpleNamespace(
        lightning_module=None, global_step=4, global_rank=1, world_size=2, accumulate_grad_batches=1
    )
    assert torch.equal(next(iter(corpus.train_dataloader()))["inputs"], batches[4]["inputs"][4:])
    others = [prepared(names, weights=weights, **settings) for weights in ([0.3, 0.1], [1, 1], None)]
    assert [other.fingerprint() == corpus.fingerprint() for other in others] == [True, False, False]


@pytest.mark.parametrize("weights", [[1], [1, 0], [1, -1], [1, float("nan")], [1, 2, 3]])
def test_each_source_needs_a_positive_weight(weights):
    with pytest.raises(DataError, match="positive number for each of the 2"):
        Corpus(["a.txt", "b.txt"], weights=weights)
