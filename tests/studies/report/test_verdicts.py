"""Simulations, in which the truth is known."""

import numpy as np
import pytest
from scipy import stats

from studies.report.compute import compute_multiplier
from studies.statistics import detectable, seeds_needed
from studies.verdicts import HIGHER, LOWER, WITHIN, Comparison, Family, Looks, residual_variance
from tests.runs import summary
from tests.studies.report.test_report import made_up

LOOKS = Looks([list(range(seeds)) for seeds in (3, 5, 8)])
RIVALS = ("mha", "gqa", "mla")
# As `compare` has them.
PAIRS = {("mine", rival): Comparison() for rival in RIVALS}
PAIRS |= {(rival, "mha"): Comparison(leads=False) for rival in RIVALS[1:]}
NOISE = 0.025 / 2**0.5


def against_zero(*arms, **comparison):
    values = {n: dict(enumerate(own)) for n, own in enumerate([[0.0] * len(arms[0]), *arms])}
    return list(
        Family(values, {(n, 0): Comparison(**comparison) for n in range(1, len(values))}).decide().values()
    )


def studies(looks, noisy=None, gain=0.0, count=1000):
    """Each runs as a sweep does: an arm gets only the seeds that are asked for."""
    generator = np.random.default_rng(0)
    for _ in range(count):
        offsets = generator.normal(4.8, 0.05, 8)
        truth = {
            arm: offsets + generator.normal(0, NOISE * (3 if arm == noisy else 1), 8)
            for arm in (*RIVALS, "mine")
        }
        truth["mine"] -= gain
        values, due = {}, {arm: [0, 1, 2] for arm in truth}
        while due:
            values |= {arm: {seed: truth[arm][seed] for seed in seeds} for arm, seeds in due.items()}
            found = Family(values, PAIRS).decide(looks)
            due = looks.further_seeds(found) if looks else {}
        yield found, values


@pytest.mark.slow
@pytest.mark.parametrize("looks", [None, LOOKS], ids=["fixed", "looks"])
@pytest.mark.parametrize(("noisy", "most"), [(None, 0.06), ("mla", 0.06), ("mha", 0.06), ("mine", 0.09)])
def test_arms_that_are_alike_rarely_get_a_verdict(looks, noisy, most):
    false = [any(gap.verdict != WITHIN for gap in found.values()) for found, _ in studies(looks, noisy)]
    assert 0 < np.mean(false) <= most


@pytest.mark.slow
@pytest.mark.parametrize(("looks", "least"), [(None, 0.45), (LOOKS, 0.9)], ids=["fixed", "looks"])
def test_a_gain_of_two_deviations_is_found(looks, least):
    hits = [
        found["mine", rival].verdict == LOWER for found, _ in studies(looks, gain=0.05) for rival in RIVALS
    ]
    assert np.mean(hits) >= least


def test_intervals_agree_with_verdicts_and_only_open_comparisons_get_seeds():
    seen = set()
    for found, values in studies(LOOKS, gain=0.04, count=100):
        for gap in found.values():
            low, high = gap.interval
            assert gap.verdict == (LOWER if high < 0 else HIGHER if low > 0 else WITHIN)
            assert gap.bound == (max(-low, high) if gap.verdict == WITHIN else None)
        own = {rival: len(found["mine", rival].values) for rival in RIVALS}
        assert {arm: len(seeds) for arm, seeds in values.items()} == own | {"mine": max(own.values())}
        seen |= set(own.values())
    assert seen == {3, 5, 8}


def test_two_arms_give_students_paired_test():
    values = [0.3, -0.1, 0.5, 0.2]
    (gap,), expected = against_zero(values), stats.ttest_1samp(values, 0)
    assert (gap.p_holm, *gap.interval) == pytest.approx((expected.pvalue, *expected.confidence_interval()))


def test_the_correction_is_holms():
    gaps = against_zero([0.30, 0.31, 0.28], [0.02, 0.03, 0.04], [0.1, 0.12, 0.09])
    first, third, second = (gap.p_value for gap in gaps)
    assert [gap.p_holm for gap in gaps] == pytest.approx([3 * first, third, 2 * second])


def test_the_pooled_variance_is_that_of_an_analysis_of_variance_with_seeds_as_blocks():
    table = np.random.default_rng(0).normal(size=(4, 5))
    residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
    arms = [dict(enumerate(row)) for row in table]
    assert residual_variance(arms) == pytest.approx(((residuals**2).sum() / 12, 12))
    assert residual_variance([*arms, arms[0]]) == residual_variance(arms)


def test_a_diverged_seed_does_not_hold_up_a_look():
    values = {
        "mha": {0: 3.0, 1: 3.1, 2: 3.2, 3: 3.0, 4: 3.1},
        "mine": {0: 3.1, 1: 3.0, 2: 3.2, 3: None, 4: 3.2},
    }
    found = Family(values, {("mine", "mha"): Comparison()}).decide(LOOKS)
    assert len(found["mine", "mha"].values) == 4
    assert LOOKS.further_seeds(found) == {arm: list(range(8)) for arm in values}


def test_a_detectable_difference_is_found_four_times_in_five():
    least = detectable(0.02 / 6**0.5, 5, 0.05 / 3)
    gaps = np.random.default_rng(0).normal(least, 0.02, (4000, 6))
    assert (stats.ttest_1samp(gaps, 0, axis=1).pvalue < 0.05 / 3).mean() == pytest.approx(0.8, abs=0.04)
    assert seeds_needed(least * 1.001, 0.02, 1, 0.05 / 3) == 6


def test_seeds_that_agree_on_a_count_by_chance_are_no_proof():
    assert against_zero([0.25] * 3, examples=4)[0].verdict == WITHIN
    assert against_zero([0.25] * 3, examples=400)[0].verdict == HIGHER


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
    assert against_zero([-0.9, 0.1])[0].interval == pytest.approx((-0.4 - 6.353, -0.4 + 6.353), abs=1e-3)
    assert against_zero([-0.9, 0.1], examples=10)[0].interval == (-1, 1)
