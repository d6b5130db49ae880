"""A model is scored on its own held-out text, or on text that it has not seen."""

import json
import shutil
from pathlib import Path

import pytest

from lightning_modules import LanguageModel
from lightning_modules.models import open_model
from tests.fixtures.store import text
from tests.runs import summary

QUIET = ["--trainer.accelerator=cpu", "--wandb=false", "--sample_tokens=0"]
SMALL = ["--model.shape.layers=1", "--model.shape.width=16", "--model.shape.heads=2", "--data.vocab_size=270"]
FIT = ["fit", *QUIET, *SMALL, "--data.source=books", "--data.batch_size=4", "--trainer.max_steps=4"]
CONVERT = [*QUIET, "--model.attention=keep", "--trainer.max_steps=0", "--calibration_tokens=1024"]


@pytest.fixture
def run(lightning):
    Path("books").mkdir()
    Path("books/a.txt").write_text(text(0, 300))
    lightning(*FIT, "--data.context=32", "--run_dir=run")
    return summary("run")


@pytest.fixture
def scored(lightning):
    def validate(*flags):
        shutil.rmtree("scored", ignore_errors=True)
        lightning("validate", *QUIET, *flags, "--run_dir=scored")
        return summary("scored")

    return validate


@pytest.mark.parametrize("named", ["--ckpt_path=run", "--model.pretrained=run"])
def test_the_held_out_text_outlives_its_source(run, scored, named):
    Path("books/b.txt").write_text(text(1, 300))
    assert scored(named)["val_loss"] == pytest.approx(run["val_loss"], abs=1e-6)
    shutil.rmtree("books")
    assert scored(named)["val_loss"] == pytest.approx(run["val_loss"], abs=1e-6)


def test_fewer_validation_bytes_are_the_start_of_the_held_out_text(lightning, run, scored):
    kept = [json.loads(line)["text"] for line in Path("run/validation_text.jsonl").read_text().splitlines()]
    Path("start.txt").write_text("<|endoftext|>\n".join(kept[:3]))
    size = f"--data.validation_bytes={len(''.join(kept[:3]))}"
    expected = scored("--ckpt_path=run", "--data.validation=start.txt")["val_loss"]
    assert expected != run["val_loss"]
    assert scored("--ckpt_path=run", size)["val_loss"] == pytest.approx(expected, abs=1e-6)
    lightning("convert", "run", *CONVERT, size, "--data.context=32", "--run_dir=converted")
    assert summary("converted")["teacher_loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["run", "run/checkpoints/last.ckpt", "exported", "tuned"])
def test_text_that_was_trained_on_is_refused_under_any_name(lightning, run, model):
    lightning("export", "run", "--out=exported")
    Path("new.txt").write_text(text(2, 100))
    lightning(
        "fit",
        *QUIET,
        "--model.pretrained=exported",
        "--data.source=new.txt",
        "--trainer.max_steps=1",
        "--run_dir=tuned",
    )
    Path("unseen.txt").write_text(text(3, 20))
    Path("seen.txt").write_text(text(3, 20) + text(0, 300)[9000:12000])
    for name, status in (("unseen.txt", 0), ("seen.txt", 2)):
        for command in (
            ["validate", *QUIET, f"--model.pretrained={model}", f"--data.validation={name}"],
            ["evaluate", model, "--tasks=position", f"--text={name}", "--context=16"],
        ):
            assert ("was trained on" in lightning(*command, status=status, drawn=False).err) == bool(status)


def test_an_export_loads_without_its_hashes(lightning, run):
    lightning("export", "run", "--out=exported")
    assert len(open_model("exported").history.seen.hashes)
    Path("exported/trained_on.json").unlink()
    assert not len(open_model("exported").history.seen.hashes)


def test_a_model_keeps_its_context_after_shorter_rows(lightning, run):
    lightning("convert", "run", *CONVERT, "--data.context=8", "--run_dir=converted")
    lightning("fit", *QUIET, "--model.pretrained=converted", "--trainer.max_steps=1", "--run_dir=tuned")
    assert [open_model(name).context for name in ("converted", "tuned")] == [32, 32]


@pytest.fixture
def rows(monkeypatch):
    """All that are trained on."""
    rows, step = [], LanguageModel.training_step

    def training_step(self, batch, index):
        rows.extend(map(tuple, batch["inputs"].tolist()))
        return step(self, batch, index)

    monkeypatch.setattr(LanguageModel, "training_step", training_step)
    return rows


def test_a_continuation_on_a_text_that_has_grown_is_no_replay(lightning, rows, run):
    Path("books/b.txt").write_text(text(7, 3))
    lightning(
        "fit",
        *QUIET,
        "--model.pretrained=run",
        "--data.source=books",
        "--data.context=32",
        "--data.batch_size=4",
        "--trainer.max_steps=4",
    )
    assert len(set(rows)) == len(rows) == 32


@pytest.mark.parametrize("seed", [0, 1])
def test_a_continuation_goes_on_where_the_run_stopped(lightning, rows, seed):
    Path("books").mkdir()
    Path("books/a.txt").write_text(text(0, 30))
    lightning(*FIT, "--data.context=32", "--run_dir=0")
    for number in (1, 2):
        flags = [
            f"--model.pretrained={number - 1}",
            f"--seed_everything={seed * number}",
            f"--run_dir={number}",
        ]
        lightning("fit", *QUIET, *flags, "--trainer.max_steps=4", "--data.batch_size=8")
    assert len(set(rows)) == len(rows) == 4 * (4 + 8 + 8)


def test_naming_the_runs_own_text_keeps_its_context(run, scored):
    assert scored("--model.pretrained=run", "--data.source=books")["val_loss"] == pytest.approx(
        run["val_loss"]
    )


def test_models_get_the_held_out_text_that_all_of_them_have_left_out(lightning, run):
    lightning(*FIT, "--data.context=32", "--data.validation_bytes=600", "--run_dir=small")
    said = lightning("evaluate", "run", "small", "--tasks=position", drawn=False).out
    assert "held-out text of small" in said
