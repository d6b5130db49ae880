"""Simulations, in which the truth is known."""

import numpy as np
import pytest
from scipy import stats

from studies.report.compute import compute_multiplier
from studies.report.difference import NOT_FOUND, Difference, corrected
from studies.statistics import detectable, holm, p_value, seeds_needed
from tests.runs import summary
from tests.studies.report.test_report import made_up


def test_holm_on_a_worked_example():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    values = [0.3, -0.1, 0.5, 0.2]
    assert p_value(values) == pytest.approx(stats.ttest_1samp(values, 0).pvalue)


def test_eight_identical_arms_rarely_give_a_verdict():
    generator, sweeps = np.random.default_rng(0), 1000
    false = uncorrected = 0
    for _ in range(sweeps):
        base, *others = 3 + generator.normal(0, 0.05, 3) + generator.normal(0, 0.01, (8, 3))
        found = corrected({arm: Difference.of(list(losses - base)) for arm, losses in enumerate(others)})
        false += any(one.verdict != NOT_FOUND for one in found.values())
        uncorrected += any(one.p_value < 0.05 for one in found.values())
    assert false / sweeps <= 0.06
    assert uncorrected / sweeps > 0.15


def test_a_detectable_difference_is_found_four_times_in_five():
    gaps = np.random.default_rng(0).normal(detectable(0.02, 6, 3), 0.02, (4000, 6))
    assert (stats.ttest_1samp(gaps, 0, axis=1).pvalue < 0.05 / 3).mean() == pytest.approx(0.8, abs=0.04)
    assert seeds_needed(detectable(0.02, 6, 3), 0.02, 3) == 6


def test_seeds_that_agree_on_a_count_by_chance_are_no_proof():
    assert Difference.of([0.25, 0.25, 0.25], discrete=True).verdict == NOT_FOUND


def test_the_interval_of_the_compute_multiplier_covers_the_truth():
    generator, flops = np.random.default_rng(0), np.repeat(np.geomspace(1e12, 1e14, 4), 3)
    covered = []
    for _ in range(500):
        base, arm = ((gain * flops) ** -0.05 * generator.lognormal(0, 0.003, 12) for gain in (1, 1.5 * 1.1))
        _, (low, high) = compute_multiplier(np.c_[flops, base], np.log(base / arm), np.full(12, -np.log(1.1)))
        covered.append(low < 1.5 < high)
    assert 0.93 <= np.mean(covered) <= 0.99


@pytest.mark.usefixtures("drafts")
def test_a_sweep_over_sizes_gives_the_planted_multiplier(tmp_path):
    generator = np.random.default_rng(0)
    entries = [
        (
            arm,
            {"model.shape.width": size},
            size,
            10,
            9 * (gain * size) ** -0.07 * generator.lognormal(0, 1e-3, 3),
        )
        for arm, gain in (("base", 1), ("better", 2))
        for size in (10**4, 10**5, 10**6)
    ]
    made_up(tmp_path, entries, references=[0, 1, 2, 0, 1, 2])
    base, better = summary(tmp_path)["sizes"]
    assert base["size_law"]["exponent"] == pytest.approx(0.07, abs=1e-3)
    low, high = better["compute_multiplier_ci95"]
    assert 1.9 < low < better["compute_multiplier"] < high < 2.1


def test_a_difference_of_accuracies_stays_in_its_range():
    low, high = Difference.of([-0.9, 0.1]).interval
    assert (low, high) == pytest.approx((-0.4 - 6.353, -0.4 + 6.353), abs=1e-3)
    assert Difference.of([-0.9, 0.1], of_shares=True).interval == (-1, 1)
