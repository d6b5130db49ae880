"""A sweep reports only finished runs on one text, and loses none."""

import csv
import shutil
from pathlib import Path

import pytest

from tests.runs import damaged_in_turn, stories, summary
from tests.studies.sweep.files import TWO_ARMS, written

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unrendered")]


def points(*keys):
    return [[point[key] for key in keys] for point in summary("out")["points"]]


def test_each_damaged_file_is_rebuilt_or_named(lightning, tiny):
    command = [*written({"mha": TWO_ARMS["mha"]}), *tiny, "--trainer.max_steps=1", "--sample_tokens=0"]
    lightning(*command)
    expected = points("n", "val_loss_mean")
    shutil.move("out", "whole")
    for path in damaged_in_turn(Path("whole"), Path("out"), seed=0):
        output = lightning("report", "out", status=2 if path.name == "plan.json" else 0)
        if path.name == "plan.json" or (
            path.name in ("summary.json", "metrics.csv") and "runs" in path.parts
        ):
            assert path.name in output.out + output.err
        else:
            assert points("n", "val_loss_mean") == expected
        if path.suffix in (".json", ".yaml", ".ckpt"):
            lightning(*command)
            assert points("n", "val_loss_mean") == expected
            assert len(list(Path("out/runs").iterdir())) == 1


def test_other_seeds_stay_in_the_report_and_other_arms_are_counted(lightning, tiny):
    Path("out").mkdir()
    Path("out/results.csv").write_text("mine")
    lightning(*written(), *tiny)
    assert Path("out/results.own.csv").read_text() == "mine"
    output = lightning(*written({"mha": TWO_ARMS["mha"]}), *tiny, "--seeds", "2")
    assert points("n") == [[2]]
    assert "left out: 1 in runs/" in output.out


def test_a_run_cut_short_is_in_no_mean(lightning, tiny):
    arms = {"mha": {}, "cut": {"trainer.max_time": "00:00:00:00"}}
    assert "time limit" in lightning(*written(arms), *tiny).out
    assert points("n", "interrupted", "delta_mean") == [[1, 0, 0.0], [0, 1, None]]
    rows = csv.DictReader(Path("out/results.csv").read_text().splitlines())
    assert [(row["status"], row["state"]) for row in rows] == [
        ("finished",) * 2,
        ("unfinished", "interrupted"),
    ]


def test_texts_of_one_length_are_not_compared_and_copies_are(lightning, tiny):
    for name, seed in (("a", 2), ("copy", 2), ("b", 3)):
        Path(f"{name}.txt").write_text(stories(9, seed).replace("ï", "i").replace("<|endoftext|>\n", ""))
    arms = {name: {"data.validation": f"{name}.txt"} for name in ("a", "copy", "b")}
    arms["copy"]["model.attention"] = "mqa"
    flags = ["--data.validation_bytes=300", "--data.vocab_size=257", "--trainer.max_steps=1"]
    assert "other validation text" in lightning(*written(arms), *tiny, *flags).out
    assert len({summary(run)["val_tokens"] for run in Path("out/runs").iterdir()}) == 1
    assert [[delta is None for delta in row] for row in points("delta_mean", "delta_bpb_mean")[1:]] == [
        [False, False],
        [True, True],
    ]
