"""What a release stored opens, continues and is reused. `fixtures/store.py` made the archives."""

import json
import pkgutil
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

from attention import load_plugin
from datamodules import Tokenizer
from lightning_modules import load_model
from lightning_modules.optim.optimizer import DEFAULT_LR
from studies.sweep.file import read_sweep
from studies.sweep.plan import Plan
from studies.sweep.planning import make_plan
from tests.fixtures.store import LATER_RUNS, PROMPT, RUNS, text
from tests.runs import LIGHTNING, metrics, stories, summary

FIXTURES = Path(__file__).with_name("fixtures")
RELEASES = ("0.1", "0.2")
STORED_RUNS = [
    *((release, name) for release in RELEASES for name in RUNS),
    *(("0.2", name) for name in LATER_RUNS),
]
SHARDED = [(release, "sharded") for release in RELEASES]


@pytest.fixture
def expected(release, tmp_path, monkeypatch):
    """Unpacks the release's folder, which is thereby moved, and gives what that release made of it."""
    with tarfile.open(FIXTURES / f"{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ATTNLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    yield json.loads(Path("expected.json").read_text())
    for name in ("helper", "shrink"):
        sys.modules.pop(name, None)


def logits(model):
    load_plugin("scaled.py")
    decoder, tokenizer = load_model(model)
    return decoder(torch.tensor([tokenizer.encode(PROMPT)]))[0, -1, :8].tolist()


def written(folder, pattern="metrics.csv"):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob(pattern)}


@pytest.mark.parametrize("release", RELEASES)
def test_every_run_and_export_gives_its_logits(expected):
    for name, stored in (expected["runs"] | expected["exports"]).items():
        assert logits(name) == pytest.approx(stored["logits"], abs=1e-5), name


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), STORED_RUNS)
def test_a_run_is_known_as_finished_and_continues(lightning, expected, name):
    stored = expected["runs"][name]
    command, before = [*shlex.split(stored["command"]), f"--run_dir={name}"], written(name)
    lightning(*command)
    assert written(name) == before
    assert summary(name)["val_loss"] == stored["val_loss"]

    assert "Resuming at step" in lightning(*command, "--trainer.max_steps=8").err
    assert summary(name)["val_loss"] == pytest.approx(stored["val_loss_at_8_steps"], abs=1e-4)
    assert summary(name)["format"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), [*STORED_RUNS, *SHARDED])
def test_a_run_is_scored_as_it_scored_itself(lightning, expected, name):
    lightning("validate", f"--ckpt_path={name}", "--plugin=scaled.py", "--run_dir=scored", "--wandb=false")
    assert summary("scored")["val_loss"] == pytest.approx(expected["runs"][name]["val_loss"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), SHARDED)
def test_a_sharded_run_continues(expected, name):
    stored = expected["runs"][name]
    command = [*shlex.split(stored["command"]), f"--run_dir={name}", "--trainer.max_steps=8"]
    assert (
        "Resuming at step"
        in subprocess.run([LIGHTNING, *command], capture_output=True, text=True, check=True).stderr
    )
    assert summary(name)["val_loss"] == pytest.approx(stored["val_loss_at_8_steps"], abs=1e-4)


@pytest.mark.parametrize("release", RELEASES)
def test_a_run_without_a_checkpoint_is_known_as_finished(lightning, expected):
    command = ["fit", "--config=tiny.yaml", "--trainer.enable_checkpointing=false", "--run_dir=unsaved"]
    before = written("unsaved")
    lightning(*command)
    assert written("unsaved") == before
    assert "batch_size" in lightning(*command, "--data.batch_size=2", status=2).err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sweep", "fine_tuning"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_sweep_is_reported_and_reused_with_no_run_trained_again(lightning, unrendered, expected, name):
    before = written(name)
    for command in (["report", name], ["sweep", f"--config={name}.yaml", f"--run_dir={name}"]) * 2:
        lightning(*command)
        assert [point["val_loss_mean"] for point in summary(name)["points"]] == expected["sweeps"][name]
        assert written(name) == before


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_new_sweep_takes_a_stored_ones_runs_and_leaves_it_as_it_is(lightning, unrendered, expected):
    before = written("sweep", "*")
    for _ in range(2):
        said = lightning(
            "sweep", "--config=sweep.yaml", "--reuse=sweep", "--model.init=fan_in", "--run_dir=new"
        ).err
        assert "of which 0 are still" in said
    assert [point["val_loss_mean"] for point in summary("new")["points"]] == expected["sweeps"]["sweep"]
    assert written("sweep", "*") == before


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_seeds_that_are_added_to_a_stored_sweep_take_its_first_weights(lightning, unrendered, expected):
    command = ["sweep", "--config=sweep.yaml", "--run_dir=sweep"]
    assert "begun with --model.init=fan_in" in lightning(*command, "--seeds", "7").err
    added = list(Path("sweep/runs").glob("*-seed7-*"))
    assert {summary(run)["record"]["settings"]["model.init"] for run in added} == {"fan_in"}
    assert all(point["n"] > 1 for point in summary("sweep")["points"])

    lightning(*command, "--seeds", "7", "--model.init=zero_output")
    assert all(point["n"] == 1 for point in summary("sweep")["points"])


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_sweep_gets_the_sizes_that_it_did_not_store(expected):
    stored, planned = Plan.load(Path("sweep")), make_plan(read_sweep("sweep.yaml", []), Path("sweep"))
    for old, new in zip(stored.points, planned.points, strict=True):
        assert old.sizes.items() >= new.sizes.items()


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_config_repeats_its_run(lightning, expected):
    lightning("fit", "--config=builtin/config.yaml", "--run_dir=again")
    assert summary("again")["val_loss"] == pytest.approx(expected["runs"]["builtin"]["val_loss"], abs=1e-4)


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_sweep_trains_again_on_edited_text(expected):
    with Path("train.txt").open("a") as file:
        file.write("one more line\n")
    points = make_plan(read_sweep("sweep.yaml", []), Path("sweep")).points
    assert not any(Path("sweep", folder).exists() for point in points for folder in point.runs.values())


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_runs_training_text_is_known_to_all_that_come_from_it(lightning, expected):
    Path("seen.txt").write_text(text(0, 30))
    tuning = [*shlex.split(expected["runs"]["tuned"]["command"]), "--run_dir=new"]
    converting = ["convert", "builtin", "--model.attention=keep", "--data.source=other.txt"]
    for command in (tuning, converting):
        assert "was trained on" in lightning(*command, "--data.validation=seen.txt", status=2).err
    lightning(*tuning)
    assert (
        "was trained on"
        in lightning("validate", "--ckpt_path=new", "--data.validation=seen.txt", status=2).err
    )


@pytest.mark.parametrize("release", ["0.1"])
def test_runs_whose_first_weights_were_overwritten_are_not_reused(expected, monkeypatch):
    monkeypatch.setattr("lightning_modules.migrations.experiments.depends_on_constructor", lambda _: True)
    points = make_plan(read_sweep("sweep.yaml", []), Path("sweep")).points
    assert not Path("sweep", points[1].runs[0]).exists()


@pytest.mark.parametrize("release", RELEASES)
def test_a_token_cache_is_read_and_nothing_is_encoded_again(lightning, expected, monkeypatch):
    monkeypatch.delattr(Tokenizer, "train")
    before = written("cache", "*.ids")
    lightning(*shlex.split(expected["runs"]["builtin"]["command"]), "--model.init=fan_in", "--run_dir=again")
    assert written("cache", "*.ids") == before != {}
    assert summary("again")["val_loss"] == pytest.approx(expected["runs"]["builtin"]["val_loss"], abs=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "decoder.huggingface.modeling.DecoderForCausalLM",
        "attention.plugins.loading.load_sources",
        "lightning_modules.callbacks.progress.ProgressLines",
        "lightning_modules.loggers.WandbLog",
    ],
)
def test_names_that_stored_files_hold_still_import(name):
    assert callable(pkgutil.resolve_name(name))


def test_a_sweep_of_format_1_keeps_its_runs_for_the_same_settings_and_text(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "format_1_sweep", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    Path("train.txt").write_text(stories(40, seed=0))
    Path("valid.txt").write_text(stories(4, seed=1))

    def kept(*flags):
        points = make_plan(read_sweep("sweep.yaml", flags), Path("sweep")).points
        return [Path("sweep", point.runs[0]).exists() for point in points]

    assert kept() == kept("--model.optimizer.lr=0.015", "--micro_batch_size=2") == [True, True]
    assert kept("--model.optimizer.lr=0.01") == [False, False]
    with monkeypatch.context() as patch:
        patch.setitem(DEFAULT_LR, "muon", 0.01)
        assert kept() == [False, False]
    Path("valid.txt").write_text(stories(5, seed=1))
    assert kept() == [False, False]


def test_a_run_of_format_1_loads_and_resumes(lightning):
    shutil.copytree(FIXTURES / "format_1", "run")
    expected = json.loads(Path("run/expected.json").read_text())
    decoder, tokenizer = load_model("run")
    logits = decoder(torch.tensor([tokenizer.encode("the cat saw")]))[0, -1, :8]
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-4)

    Path("train.txt").write_text(stories(40, seed=0))
    Path("valid.txt").write_text(stories(4, seed=1))
    assert "Resuming at step 4" in lightning("fit", "--config=run/config.yaml").err
    assert [row["step"] for row in metrics("run")] == list(range(1, 9))
    assert summary("run")["val_loss"] == pytest.approx(expected["val_loss_of_the_unbroken_run"], abs=1e-3)


def test_a_run_of_format_1_had_the_defaults_of_later_settings(lightning):
    shutil.copytree(FIXTURES / "format_1", "run")
    Path("train.txt").write_text(stories(40, seed=0))
    Path("valid.txt").write_text(stories(4, seed=1))
    flags = [
        "fit",
        "--config=run/config.yaml",
        "--model.shape.rope_yarn=true",
        "--model.shape.rope_context=8",
    ]
    assert "rope_yarn is true" in lightning(*flags, status=2).err
