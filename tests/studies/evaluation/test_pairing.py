import json
from pathlib import Path

import numpy as np
import pandas
import pytest
from scipy import stats

from studies.evaluation.pairing import paired_interval, perplexity_terms
from studies.evaluation.task import Score
from tests.questions import facts, write_jsonl
from tests.runs import summary


def score(terms, higher_is_better=True):
    return Score("metric", float(np.mean(terms)), None, higher_is_better, terms=list(terms))


def coverage(draw, truth):
    generator = np.random.default_rng(0)
    intervals = [paired_interval(*draw(generator)) for _ in range(1000)]
    return np.mean([low <= truth <= high for low, high in intervals])


@pytest.mark.parametrize(("ours", "theirs"), [(0.5, 0.4), (0.03, 0.01), (0.99, 0.9)])
def test_a_difference_of_shares_is_covered_even_near_the_ends(ours, theirs):
    def draw(generator):
        hardness = generator.random(60)
        luck = np.where(generator.random(60) < 0.7, hardness, generator.random(60))
        return score(1.0 * (hardness < ours)), score(1.0 * (luck < theirs))

    assert coverage(draw, ours - theirs) >= 0.93


def test_a_difference_of_perplexities_is_covered():
    def draw(generator):
        sizes, hardness = generator.integers(1, 6, 200), generator.normal(0, 1, 200)
        nats = [sizes * (mean + hardness + generator.normal(0, 0.3, 200)) for mean in (3.2, 3.0)]
        return [score(perplexity_terms(one, sizes), False) for one in nats]

    assert 0.93 <= coverage(draw, np.exp(3.2) - np.exp(3.0)) <= 0.97


def test_an_interval_is_neither_empty_nor_outside_its_range():
    low, high = paired_interval(score([1.0] * 20), score([1.0] * 20))
    assert -0.2 < low < 0 < high < 0.2
    assert paired_interval(score([1.0, 0.2]), score([0.0, 0.9])) == (-1, 1)


def test_models_are_paired_with_the_first(lightning, trained, unrendered):
    runs = [
        trained("--data.context=64", *more)
        for more in ([], ["--model.attention=mqa"], ["--data.vocab_size=280"])
    ]
    tasks = ["--tasks", "position", f"mine={write_jsonl('facts.jsonl', facts(12))}"]
    assert f"minus {runs[0]}" in lightning("evaluate", *runs, *tasks, "--run_dir=out").out
    rows = {(row["model"], row["metric"]): row for row in summary("out")["scores"]}
    samples = [json.loads(line) for line in Path("out/samples.jsonl").read_text().splitlines()]
    first, second = (
        [np.mean(one["losses"][:64]) for one in samples if one["model"] == str(run) and "losses" in one]
        for run in runs[:2]
    )
    paired = rows[str(runs[1]), "loss_within"]
    assert paired["delta"] == pytest.approx(np.mean(second) - np.mean(first))
    assert paired["delta_ci95"] == pytest.approx(stats.ttest_rel(second, first).confidence_interval())
    perplexity = rows[str(runs[1]), "answer_ppl"]
    assert np.mean(perplexity["delta_ci95"]) == pytest.approx(perplexity["delta"])

    table = pandas.read_csv("out/scores.csv").dropna(subset=["delta", "delta_low", "delta_high"])
    assert set(table["model"]) == set(map(str, runs[1:]))
    assert set(table[table["model"] == str(runs[2])]["metric"]) == {"em", "f1", "accuracy"}
