from pathlib import Path

import pytest
import yaml

from studies.sweep.file import read_sweep
from tests.runs import summary
from tests.studies.sweep.files import written

pytestmark = pytest.mark.usefixtures("unrendered")

FROZEN = {"model.optimizer.lr": 1e-6, "model.optimizer.muon_lr": 1e-6}
ARMS = {"mha": {}, "frozen": FROZEN, "mine": {"model.attention": "mqa"}}


@pytest.mark.slow
def test_only_an_open_comparison_gets_further_seeds_and_a_second_sweep_takes_them(lightning, tiny):
    looks = {"seeds": [4, 5], "margin": 0}
    command = [*written(ARMS, seeds=[0, 1, 2], looks=looks, highlight=["mine"]), *tiny, "--sample_tokens=0"]
    assert "may add up to 6, for 5 seeds" in lightning(*command).out
    mha, frozen, mine = points = summary("out")["points"]
    assert (mha["n"], frozen["n"], mine["n"]) == (5, 3, 5)
    assert {rival: one["verdict"] for rival, one in mine["against"].items()} == {
        "mha": "within",
        "frozen": "lower",
    }

    assert "13 runs, of which 0 are still" in lightning(*command).err
    assert summary("out")["points"] == points
    assert "Training" not in lightning(*command, "--reuse=out", "--run_dir=second").err
    assert summary("second")["points"] == points
    lightning(*command, "--reuse=out", "--run_dir=fixed", "--seeds", "0", "1", "2")
    assert [one["n"] for one in summary("fixed")["points"]] == [3, 3, 3]


def test_further_seeds_are_not_those_in_use(lightning):
    written(seeds=[4, 1], looks=[3, 5], tune={"seed": 2})
    assert read_sweep("sweep.yaml").looks.seeds == [[4, 1], [4, 1, 0], [4, 1, 0, 3, 5]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"looks": [3, 5]}, "They rise from the sweep's 3"),
        ({"looks": [5, 101]}, "at most 100"),
        ({"looks": 8}, "seeds, margin"),
        ({"looks": {"margin": -1}}, "margin is 0 or more"),
        ({"looks": True, "arms": {"mha": {"seeds": [0]}}}, "start from the same seeds"),
    ],
)
def test_senseless_looks_are_refused(lightning, content, cause):
    assert cause in lightning(*written(seeds=[0, 1, 2], **content), status=2).err


@pytest.mark.parametrize(
    ("flags", "looks"), [([], [5, 8]), (["--seeds", "0", "1"], None), (["-c", "two.yaml"], None)]
)
def test_seeds_that_a_comparison_is_given_are_fixed(lightning, flags, looks):
    Path("two.yaml").write_text("seeds: [0, 1]\n")
    lightning("compare", "mqa", "--against", "mha", *flags, "--dry_run", "--run_dir=out")
    assert yaml.safe_load(Path("out/sweep.yaml").read_text()).get("looks") == looks
