import json
from pathlib import Path

import pytest

from lightning_modules.settings.config_files import packaged_configs
from studies.sweep.file import SweepFile, read_sweep
from studies.sweep.planning import make_plan
from tests.studies.sweep.files import TWO_ARMS, written


def planned(*arguments, **content):
    written(*arguments, **content)
    return make_plan(read_sweep("sweep.yaml"), None).points


@pytest.mark.slow
@pytest.mark.parametrize("vary", ["ffn_width", "width"])
@pytest.mark.parametrize(
    ("params", "key"),
    [("non_embedding", "params_non_embedding"), ("total", "params_total"), ("flops", "flops_per_token")],
)
def test_matched_arms_agree_within_one_percent(lightning, params, key, vary):
    arms = TWO_ARMS | {"eg_mla": {"model.attention": "eg_mla", "model.attention.gate_dim": 8}}
    points = planned(arms, match={"params": params, "vary": vary}, set={"model.shape.layers": 2})
    sizes = [point.sizes[key] for point in points]
    assert max(sizes) / min(sizes) <= 1.01
    assert (points[1].sizes["width"] == 128) == (vary == "ffn_width")
    Path("solved.yaml").write_text(json.dumps(points[2].settings))
    assert json.loads(lightning("describe", "--config=solved.yaml", "--json").out)[key] == sizes[2]


def test_shape_axes_hold_the_size(lightning):
    arms = {"base": {}, "f": {"shape.ffn_ratio": [1, 10]}, "a": {"shape.aspect_ratio": [12, 250]}}
    base, *points = (point.sizes for point in planned(arms | {"h": {"shape.head_dim": [8, 64]}}))
    for sizes in points:
        inner = sizes["heads"] * sizes["head_dim"]
        counted = sizes["layers"] * sizes["width"] * (4 * inner + 3 * sizes["ffn_width"] + 2) + sizes["width"]
        assert counted == pytest.approx(base["params_non_embedding"], rel=0.01)
    assert [one["ffn_width"] / one["width"] for one in points[:2]] == pytest.approx([1, 10], rel=0.05)
    assert [one["width"] / one["layers"] for one in points[2:4]] == pytest.approx([12, 250], rel=0.1)
    assert [(one["heads"], one["width"]) for one in points[4:]] == [(16, 128), (2, 128)]


def test_arguments_in_set_reach_an_arm_that_names_another_attention(lightning):
    points = planned(base="attention/lrkv", set={"model.attention.qk_norm": [False, True]})
    assert [point.settings["model"]["attention"]["qk_norm"] for point in points] == [False, True] * 2


def test_points_are_paired_and_matched_at_the_settings_that_they_share(lightning):
    arms = {"mha": {"model.shape.layers": [1, 2]}, "mqa": {"model.attention": "mqa", "model.shape.layers": 2}}
    _, mha, mqa = planned(arms, match={})
    assert (mqa.reference, mha.sizes["ffn_width"]) == (1, 384)
    assert mqa.sizes["params_non_embedding"] == pytest.approx(mha.sizes["params_non_embedding"], rel=0.01)


def test_a_shared_axis_pairs_each_point_with_the_baseline_at_its_own_value(lightning):
    points = planned(set={"model.shape.layers": [1, 2]}, match={})
    assert [(point.label, point.reference) for point in points] == [
        ("mha layers=1", 0),
        ("mha layers=2", 1),
        ("mqa layers=1", 0),
        ("mqa layers=2", 1),
    ]
    assert points[3].sizes["params_non_embedding"] == pytest.approx(
        points[1].sizes["params_non_embedding"], rel=0.01
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"seed": [0]}, "Did you mean seeds?"),
        ({"baseline": "mla"}, "`baseline` must name one of the arms (mha, mqa)"),
        ({"baseline": None}, "is missing"),
        (
            {"arms": TWO_ARMS | {"x": {"model.shape.ffn_width": [8, 16]}}, "match": {}},
            "does not reach the run",
        ),
        ({"seeds": [0, 0]}, "different whole numbers"),
        ({"match": {"params": "size"}}, "match.params is one of"),
        ({"match": {"param": "total"}}, "Did you mean params?"),
        ({"set": {"trainer.max_step": 3}}, "Did you mean trainer.max_steps?"),
        ({"set": {"seed_everything": 3}}, "Use `seeds`"),
        ({"set": {"shape.ffn_ration": [1]}}, "Did you mean shape.ffn_ratio?"),
        ({"set": {"data.token_limit": list(range(1, 200)), "data.seed": list(range(200))}}, "may have 2,000"),
        ({"arms": TWO_ARMS | {"../x": {}}}, "an arm's name"),
        ({"arms": TWO_ARMS | {"x": {"model.attention.rank": 2}}}, "Arm x: The attention mha has no argument"),
        ({"arms": TWO_ARMS | {"x": {"model.shape.heads": [2, 5]}}}, "Arm x, model.shape.heads=5"),
        ({"arms": TWO_ARMS | {"x": {"trainer.accumulate_grad_batches": 3}}}, "multiple of 3"),
        ({"arms": TWO_ARMS | {"x": {"trainer.strategy": "dpp"}}}, "invalid strategy"),
        ({"arms": TWO_ARMS | {"x": {"model.kernel": "xformers"}}}, "xformers kernel cannot run"),
        ({"arms": TWO_ARMS | {"x": {"data.source": "gone.txt"}}}, "gone.txt"),
        (
            {
                "arms": TWO_ARMS | {"x": {"model.attention": {"name": "eg_mla", "gate_dim": 512}}},
                "match": {"params": "total"},
            },
            "No ffn_width comes within 1%",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_mistake_exits_2_before_any_training(lightning, tiny, content, cause):
    content = {"baseline": "mha"} | content
    assert cause in lightning(*written(**content), *tiny[:-5], status=2).err
    assert not Path("out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in packaged_configs() if name.startswith("sweeps/")])
def test_a_dry_run_validates_each_packaged_sweep(lightning, monkeypatch, name):
    if name.endswith("_paper"):
        # Each has a small counterpart that is planned in full. At this size, one point of each arm must do.
        grid = SweepFile.grid
        monkeypatch.setattr(SweepFile, "grid", lambda sweep, arm: list(grid(sweep, arm))[-1:])
    assert "FLOPs in all" in lightning("sweep", f"--config={name}", "--dry_run").out
    assert not list(Path().iterdir())
