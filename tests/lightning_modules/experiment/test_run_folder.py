"""Nothing in a run folder is lost, and no damage gives another number."""

import shutil
import zipfile
from pathlib import Path

import pytest

from lightning_modules.experiment import Experiment, fit, runs
from tests import figures
from tests.runs import damaged_in_turn, metrics, stories, summary


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(figures, "UNRENDERED", "")
        fit(Experiment([*tiny, f"--run_dir={folder}"]))
    return folder


@pytest.mark.slow
def test_each_damaged_file_is_rebuilt_or_named(lightning, tiny, finished, monkeypatch):
    monkeypatch.setattr(figures, "UNRENDERED", "")
    outcomes = {}
    for path in damaged_in_turn(finished, Path("run"), seed=0):
        output = lightning(
            "fit",
            *tiny,
            "--run_dir=run",
            status=2 if path.name == "last.ckpt" else 0,
            drawn=path.name != "metrics.csv",
        )
        assert summary("run")["val_loss"] == summary(finished)["val_loss"]
        whole = path.stat().st_size > 0.9 * (finished / path.relative_to("run")).stat().st_size - 200
        outcomes[path.name] = "named" if str(path) in output.err and path.name != "summary.json" else whole
        if path.name == "before_decay.ckpt":  # Only a longer run reads it.
            output = lightning("fit", *tiny, "--run_dir=run", "--trainer.max_steps=9", status=2)
            outcomes[path.name] = str(path) in output.err and "named"
    rebuilt = ("summary.json", "config.yaml", "loss.png", "loss.pdf", "loss.csv")
    named = ("last.ckpt", "before_decay.ckpt", "metrics.csv", "validation_text.jsonl")
    assert outcomes == dict.fromkeys(rebuilt, True) | dict.fromkeys(named, "named")


def test_a_config_that_was_cut_is_refused_and_one_that_was_edited_is_not(lightning, finished):
    lines = (finished / "config.yaml").read_text().splitlines(keepends=True)
    Path("cut.yaml").write_text("".join(lines[:20]))
    assert "cut.yaml is cut short" in lightning("describe", "--config=cut.yaml", status=2).err
    Path("edited.yaml").write_text("".join(line for line in lines if "max_steps" not in line))
    lightning("describe", "--config=edited.yaml")


def test_zeroed_weights_are_refused_by_name(lightning, finished):
    shutil.copytree(finished, "run")
    path = Path("run/checkpoints/last.ckpt")
    with zipfile.ZipFile(path) as archive:
        largest = max(
            (entry for entry in archive.infolist() if "/data/" in entry.filename), key=lambda e: e.file_size
        )
    with path.open("r+b") as file:
        file.seek(largest.header_offset + 1000)
        file.write(bytes(64))
    for command in (["validate", "--run_dir=run"], ["generate", "run"], ["export", "run", "--out=out"]):
        assert f"{path} is truncated, damaged" in lightning(*command, status=2).err


@pytest.mark.parametrize("form", ["spreadsheet", "garbage", "cut"])
def test_a_longer_run_goes_on_from_any_metrics_file(lightning, tiny, finished, form):
    shutil.copytree(finished, "run")
    lines = Path("run/metrics.csv").read_text().splitlines()
    forms = {
        "spreadsheet": "\ufeff" + "\r\n".join([*lines, ""]),
        "garbage": "a;b\n1;2\n",
        "cut": "\n".join(lines[:3]),
    }
    Path("run/metrics.csv").write_bytes(forms[form].encode())
    output = lightning("fit", *tiny, "--run_dir=run", "--trainer.max_steps=7")
    kept = {"spreadsheet": [1, 2, 3], "garbage": [], "cut": [1]}[form]
    assert [row["step"] for row in metrics("run")] == [*kept, 4, 5, 6, 7]
    assert ("Warning: run/metrics.csv" in output.err) == (form != "spreadsheet")


def test_the_users_files_are_kept_and_a_failed_figure_costs_no_result(lightning, tiny, monkeypatch):
    for name in ("metrics.csv", "loss.png", "summary.json"):
        Path(name).write_text("mine")
    monkeypatch.setattr(runs, "draw_loss", lambda *_: 1 / 0)
    assert "loss.png could not be drawn" in lightning("fit", *tiny, "--run_dir=.", drawn=False).err
    assert summary(".")["steps"] == 6
    assert {path.name: path.read_text() for path in Path().glob("*.own.*")} == dict.fromkeys(
        ("metrics.own.csv", "loss.own.png", "summary.own.json"), "mine"
    )


def test_a_second_evaluation_keeps_the_first_unless_it_is_the_same(lightning, finished):
    flags = ["validate", f"--ckpt_path={finished}", "--run_dir=out", "--wandb=false"]
    lightning(*flags)
    lightning(*flags)
    assert not list(Path("out").glob("earlier-*"))
    first = summary("out")
    Path("other.txt").write_text(stories(3, seed=5))
    assert "earlier-1" in lightning(*flags, "--data.validation=other.txt").err
    assert summary("out/earlier-1") == first
    assert summary("out")["val_loss"] != first["val_loss"]
