import math
import random
from pathlib import Path

import pytest
import torch
import yaml

from studies.sweep.plan import Plan
from studies.sweep.sections import Tuning
from studies.sweep.tuning import interpolated, search
from tests.runs import summary, weights
from tests.studies.sweep.files import written

pytestmark = pytest.mark.usefixtures("unrendered")


def test_the_search_finds_the_best_factor_or_flags_the_edge():
    generator = random.Random(0)
    for _ in range(200):
        best, tuning = generator.randint(-8, 8), Tuning(extend=generator.randint(0, 5))
        found = search(tuning, lambda factor, best=best: abs(math.log2(factor) - best))
        reach = 1 + tuning.extend
        assert found.best == pytest.approx(2.0 ** max(-reach, min(best, reach)), rel=1e-4)
        assert found.at_edge == (abs(best) >= reach)
        assert len(found.factors) <= 3 + tuning.extend


def test_the_search_waits_for_its_runs_and_goes_down_from_divergence():
    assert search(Tuning(), lambda factor: None if factor == 2 else factor).best is None
    assert search(Tuning(), lambda factor: math.inf if factor > 0.2 else -factor).best == 0.125
    assert search(Tuning(), lambda factor: math.inf).best is None


@pytest.mark.slow
def test_an_arm_that_only_has_lower_rates_loses_until_it_is_tuned(lightning, tiny):
    rates = {"model.optimizer.lr": 0.016, "model.optimizer.muon_lr": 0.02}
    arms = {"base": rates, "slow": {key: rate / 4 for key, rate in rates.items()}}
    flags = [*tiny, "--trainer.max_steps=12", "--sample_tokens=0"]
    lightning(*written(arms, seeds=[0, 1, 2]), *flags)
    assert summary("out")["points"][1]["verdict"] == "higher"

    lightning(*written(arms, seeds=[0, 1, 2], tune={"factors": [0.25, 1, 4], "interpolate": False}), *flags)
    base, slow = summary("out")["points"]
    assert (slow["verdict"], slow["delta_mean"]) == ("within", 0)
    assert (slow["lr_factor"], slow["lr_at_edge"]) == (4 * base["lr_factor"], False)

    point = Plan.load(Path("out")).points[0]
    trials = {factor: summary(f"out/{run}") for factor, run in point.trials.items()}
    assert point.lr_factor == min(trials, key=lambda factor: trials[factor]["val_loss"])
    reported = summary(f"out/{point.runs[0]}")["data"]["validation_digest"]
    assert reported not in {one["data"]["validation_digest"] for one in trials.values()}
    assert yaml.safe_load(Path("out", point.trials[1], "config.yaml").read_text())["seed_everything"] == 1000


@pytest.mark.parametrize("best", [0.8, 1.0, 1.4, 2.7])
def test_the_best_rate_between_two_of_the_grid_is_found(best):
    losses = {factor: 4 + 0.07 * math.log2(factor / best) ** 2 for factor in (0.5, 1, 2, 4)}
    assert interpolated(losses, min(losses, key=losses.get)) == best


def test_an_edge_and_a_diverged_neighbour_give_no_parabola():
    assert interpolated({1: 3, 2: 4, 4: 5}, 1) == 1
    assert interpolated({1: 4, 2: 3, 4: math.inf}, 2) == 2


def test_the_comparison_cannot_use_the_tuning_seed(lightning, tiny):
    assert "1000" in lightning(*written(seeds=[0, 1000], tune=True), *tiny, status=2).err


def test_more_steps_continue_a_run_and_keep_the_shorter_one(lightning, tiny):
    flags = [*written({"mha": {}}), *tiny, "--model.schedule.decay_share=0.25"]
    lightning(*flags, "--trainer.max_steps=8")
    (short,) = Path("out/runs").iterdir()
    before = summary(short)
    assert "Resuming at step 6" in lightning(*flags, "--trainer.max_steps=12").err
    (longer,) = set(Path("out/runs").iterdir()) - {short}
    lightning("fit", *flags[3:], "--trainer.max_steps=12", "--run_dir=fresh")
    torch.testing.assert_close(weights(longer), weights("fresh"), atol=0, rtol=0)
    assert summary(short) == before
