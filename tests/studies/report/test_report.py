"""The report's statistics, on made-up losses."""

import json
import math
import re
from dataclasses import replace

import numpy as np
import pandas
import pytest
from scipy import stats

from lightning_modules.reporting.figures import write_csv
from studies.report.report import write_report
from studies.statistics import fit_power_law, frontier, mean_interval
from studies.sweep.plan import Plan, Point
from tests.runs import summary


def made_up(folder, entries, references=None, **plan):
    """A sweep's folder from (arm, axes, parameters, tokens, losses by seed)."""
    points = []
    for number, (arm, axes, size, tokens, losses) in enumerate(entries):
        sizes = {"layers": 2, "width": 64, "head_dim": 16, "ffn_width": 64 * axes.get("shape.ffn_ratio", 4)}
        sizes |= {"params_non_embedding": size, "params_lookup": 1, "cache_values_per_token": 8 + number}
        sizes |= {"params_total": size + 1, "state_values": 0}
        point = Point(
            arm,
            axes,
            {"model": {"attention": {"name": "mha"}}, "trainer": {"max_steps": tokens}},
            sizes | {"causal_flops_per_token": 6 * size, "cache_bytes": 512 * (1 + number), "context": 16},
            tokens,
            reference=references[number] if references else 0,
        )
        points.append(replace(point, runs={seed: f"runs/{number}-{seed}" for seed in range(len(losses))}))
        for seed, loss in enumerate(losses):
            (run := folder / points[-1].runs[seed]).mkdir(parents=True)
            found = {"val_loss": loss, "val_ppl": math.exp(loss), "val_tokens": 10, "device": "cpu"}
            (run / "summary.json").write_text(json.dumps(found | {"precision": "32", "kernel": "sdpa"}))
    Plan(points, points[0].arm, **plan).save(folder)
    return write_report(folder)


def test_three_seeds_take_students_t_and_one_has_no_interval():
    assert mean_interval([1.0, 2.0, 3.0]) == pytest.approx((2 - 4.30 / 3**0.5, 2 + 4.30 / 3**0.5), abs=2e-3)
    values = np.random.default_rng(0).normal(size=7)
    assert mean_interval(values) == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))
    assert mean_interval([1.0]) is None


@pytest.mark.usefixtures("unrendered")
def test_noise_is_not_read_as_a_win(tmp_path):
    arms = {"base": [3.0, 3.2, 3.4], "lucky": [2.9, 3.21, 3.3], "paired": [2.7, 2.889, 3.091], "once": [2.0]}
    report = made_up(tmp_path, [(arm, {}, 100, 10, losses) for arm, losses in arms.items()])
    assert report.finding == (
        "Against base, at 95% confidence, validation loss is lower for paired (-0.307); validation loss is "
        "within 0.17 for lucky; one seed gives no interval for once."
    )
    page = (tmp_path / "report.html").read_text()
    assert page.index(report.finding) < page.index("<table")
    assert 'src="data:image/png' in page
    assert "http" not in page.replace(page[page.index("data:image") : page.rindex("</figure>")], "")


@pytest.mark.usefixtures("drafts")
def test_the_report_opens_with_the_users_attention_against_each_rival(tmp_path):
    offsets = {"mha": 0.0, "gqa": 0.2, "mine": 0.1, "mla": 0.101}
    noise = np.random.default_rng(0).normal(0, 0.002, (4, 3))
    entries = [
        (arm, {}, 100, 10, 3 + up + own) for (arm, up), own in zip(offsets.items(), noise, strict=True)
    ]
    report = made_up(tmp_path, entries, highlight=["mine"])
    against = summary(tmp_path)["points"][2]["against"]
    assert [one["verdict"] for one in against.values()] == ["higher", "lower", "within"]
    bound = re.fullmatch(
        r"mine has lower validation loss \(by 0.(?:1|09\d)\) than gqa, and a smaller cache \(0.75x\) than "
        r"mla, but higher validation loss \(by 0.(?:1|09\d)\) than mha, and a larger cache \(1.5 to 3x\) "
        r"than mha and gqa; it is within (\S+) of mla in validation loss\.",
        report.finding,
    )[1]
    assert 1 <= float(bound) / max(map(abs, against["mla"]["delta_ci95"])) < 1.1
    answer, *_ = report.tables
    assert answer.columns == ["", "validation loss (nats)", "cache at 16 tokens", "parameters"]
    assert [row[2] for row in answer.rows] == ["1.54 kB", "3.00x", "1.50x", "0.75x"]


def test_the_interval_of_an_exponent_covers_the_truth():
    generator, sizes = np.random.default_rng(0), np.geomspace(1e4, 1e8, 6)
    fits = [
        fit_power_law(sizes, (8.8e13 / sizes) ** 0.076 * generator.lognormal(0, 0.01, 6)) for _ in range(400)
    ]
    assert np.mean([fit.exponent for fit in fits]) == pytest.approx(0.076, abs=3e-4)
    assert np.mean(
        [low < 0.076 < high for low, high in (fit.exponent_ci95 for fit in fits)]
    ) == pytest.approx(0.95, abs=0.03)
    assert fit_power_law([100, 101, 102], [3, 2, 1]) is None


@pytest.mark.usefixtures("drafts")
def test_a_shape_study_recovers_the_exponent_and_the_planted_increases(tmp_path):
    def loss(size):
        return (8.8e13 / size) ** 0.076

    entries = [("size", {"n": size}, size, 10, [loss(size)]) for size in (10**4, 10**5, 10**6)]
    # The best shape has the highest raw loss, since it is the smallest.
    planted = {1: (150_000, 0.02), 4: (100_000, 0.0), 16: (130_000, 0.01)}
    entries += [("f", {"shape.ffn_ratio": r}, n, 10, [loss(n) * (1 + up)]) for r, (n, up) in planted.items()]
    assert "2.0% along ffn_ratio" in made_up(tmp_path, entries).finding
    found = summary(tmp_path)
    assert found["size_law"]["exponent"] == pytest.approx(0.076)
    assert list(pandas.read_csv(tmp_path / "shape.csv")["increase"]) == pytest.approx([0.02, 0, 0.01])
    assert (found["compute_exponent_source"], round(found["compute_for_one_percent"], 2)) == (
        "Kaplan et al.",
        0.22,
    )


@pytest.mark.usefixtures("unrendered")
def test_the_compute_exponent_comes_from_the_lower_envelope(tmp_path):
    sizes = [10**power for power in range(3, 7)]
    # A size is best at as many tokens as it has parameters, and far worse elsewhere.
    entries = [
        (
            "size",
            {"n": size, "d": tokens},
            size,
            tokens,
            [20 * (6 * size * tokens) ** -0.04 * (1 if size == tokens else 2)],
        )
        for size in sizes
        for tokens in sizes
    ]
    made_up(tmp_path, entries)
    assert summary(tmp_path)["compute_exponent"] == pytest.approx(0.04)
    assert summary(tmp_path)["compute_for_one_percent"] == pytest.approx(1.01**25 - 1)


def test_the_frontier_is_what_nothing_beats():
    generator = np.random.default_rng(0)
    for _ in range(50):
        costs, losses = generator.integers(1, 6, 9), generator.random(9)
        unbeaten = {i for i in range(9) if not ((costs <= costs[i]) & (losses < losses[i])).any()}
        assert set(frontier(costs, losses)) == unbeaten


def test_text_in_a_csv_is_no_formula(tmp_path):
    write_csv(
        pandas.DataFrame({"a": ["=1+1", "@x", "-1e-3", "plain"], "b": [-1, 2, 3, 4]}), tmp_path / "t.csv"
    )
    assert (tmp_path / "t.csv").read_text() == "a,b\n'=1+1,-1\n'@x,2\n-1e-3,3\nplain,4\n"
