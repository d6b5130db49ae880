from pathlib import Path

import pandas
import pytest
import torch
import transformers
from torch.testing import assert_close

from datamodules import Corpus
from lightning_modules import Conversion, load_model, make_trainer
from lightning_modules.conversion import stages
from tests.models import random_ids
from tests.pretrained import save_pretrained
from tests.runs import ROOT, summary, weights
from tests.studies.sweep.files import written

pytestmark = pytest.mark.slow

LOSSES = ("teacher_loss", "start_loss", "matched_loss", "val_loss")


@pytest.fixture(scope="module")
def teacher(trained):
    return trained("--trainer.max_steps=40")


@pytest.fixture
def settings(tiny):
    quick = ["--model.match_steps=8", "--model.calibration_tokens=1536", "--trainer.max_steps=4"]
    return [
        *tiny[:2],
        *quick,
        "--wandb=false",
        "--trainer.accelerator=cpu",
        "--model.schedule.warmup_steps=1",
    ]


def test_each_stage_lowers_the_loss_and_the_result_is_an_ordinary_run(
    lightning, teacher, settings, tiny, rendered_figures
):
    flags = ["convert", teacher, *settings, "--model.attention=low_rank", "--model.attention.rank=2"]
    flags += ["--model.optimizer.lr=0.003", "--trainer.max_steps=12"]
    lightning(*flags, "--run_dir=out")
    found = summary("out")
    assert found["teacher_loss"] == pytest.approx(summary(teacher)["val_loss"], abs=1e-5)
    assert found["start_loss"] > found["matched_loss"] > found["val_loss"]
    assert (found["teacher_cache_values_per_token"], found["cache_values_per_token"]) == (128, 4)
    assert pandas.read_csv("out/layer_errors.csv")["start"].tolist() == ["closed form"] * 2
    assert Path("out/layer_errors.png").stat().st_size

    assert "is finished" in lightning("fit", "--config=out/config.yaml").out
    lightning("generate", "out", "--max_new_tokens=3")
    lightning("export", "out", "--out=exported")
    lightning("validate", "--run_dir=out")
    assert summary("out/validate")["val_loss"] == pytest.approx(found["val_loss"])

    lightning(*flags, "--run_dir=later", "--trainer.max_steps=0")
    assert summary("later")["val_loss"] == pytest.approx(found["matched_loss"], abs=1e-5)
    lightning(*flags, "--run_dir=later")
    assert_close(weights("later"), weights("out"), atol=0, rtol=0)
    assert [summary("later")[key] for key in LOSSES] == [found[key] for key in LOSSES]

    lightning(*flags, "--run_dir=unmatched", "--trainer.max_steps=0", "--match_steps=0")
    assert summary("unmatched")["val_loss"] == pytest.approx(found["start_loss"], abs=1e-5)


def test_an_interrupted_conversion_keeps_its_finished_layers(lightning, teacher, settings, monkeypatch):
    flags = ["convert", teacher, *settings, "--model.attention=mqa"]
    lightning(*flags, "--run_dir=whole")
    match, layers = stages.match, []

    def failing_once(student, *arguments):
        layers.append(student.spec.layer)
        if layers == [0, 1]:
            raise KeyboardInterrupt
        return match(student, *arguments)

    monkeypatch.setattr(stages, "match", failing_once)
    lightning(*flags, "--run_dir=out", status=130)
    lightning(*flags, "--run_dir=out")
    assert layers == [0, 1, 1]
    assert_close(weights("out"), weights("whole"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("case", "attention"),
    [
        ("llama", "[keep, gated_deltanet]"),
        ("smollm3", "[keep, {name: low_rank, rank: 8}]"),
        ("gpt2", "[keep, latent]"),
        ("gemma3_text", "keep+value_residual"),
    ],
)
def test_a_kept_layer_is_left_as_it_is(lightning, settings, case, attention):
    save_pretrained(Path("model"), case)
    plugin = f"--plugin={ROOT / 'examples/latent.py'}"
    flags = ["convert", "model", *settings, f"--model.attention={attention}", plugin, "--trainer.max_steps=0"]
    lightning(*flags, "--run_dir=out")
    before, after = (load_model(name)[0].state_dict() for name in ("model", "out"))
    kept = [name for name in before if not name.startswith("blocks.1.attention.")]
    assert all(before[name].equal(after[name]) for name in kept)
    (errors,) = summary("out")["layer_errors"]
    assert errors["layer"] == 1
    assert summary("out")["val_loss"] == pytest.approx(summary("out")["matched_loss"], abs=1e-5)
    assert "is finished" in lightning("fit", "--config=out/config.yaml").out


def test_a_converted_gemma_generates_in_transformers(lightning, settings):
    reference, ids = save_pretrained(Path("model"), "gemma2"), random_ids(1, 6)
    target = ["--model.attention=low_rank", "--model.attention.rank=32", "--trainer.max_steps=0"]
    lightning("convert", "model", *settings, *target, "--run_dir=out")
    lightning("export", "out", "--out=exported")
    exported = transformers.AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True)
    assert_close(exported(ids).logits, reference(ids).logits, atol=1e-3, rtol=0)
    assert torch.equal(*(one.generate(ids, max_new_tokens=5) for one in (exported, reference)))


@pytest.mark.usefixtures("unrendered")
def test_a_sweep_converts_beside_the_unconverted_control(lightning, teacher, settings):
    arms = {"low_rank": {"model.attention": "low_rank", "model.attention.rank": [2, 64]}}
    flags = [*written(arms, baseline=None, convert=str(teacher)), *settings]
    # Adam turns an exact student's rounding noise into steps of the full rate.
    flags.append("--model.optimizer.lr=1e-6")
    lightning(*flags)
    control, small, whole = summary("out")["points"]
    assert (control["arm"], small["reference"]) == ("unconverted", "unconverted")
    assert abs(whole["delta_mean"]) < 1e-3 < small["delta_mean"]
    assert sorted(pandas.read_csv("out/quality_against_cache.csv")["cache_values_per_token"]) == [4, 128, 128]
    assert "converted from" in summary("out")["setup"]
    assert "of which 0 are still" in lightning(*flags).err


def test_from_python_with_a_trainer_of_ones_own(teacher, tiny):
    module = Conversion(
        str(teacher), attention=["keep", "mqa"], match_steps=1, calibration_tokens=1024, optimizer="adamw"
    )
    source, validation = (flag.partition("=")[2] for flag in tiny[:2])
    data = Corpus(source, validation=validation, context=16, batch_size=4)
    make_trainer(max_steps=1, accelerator="cpu", logger=False).fit(module, data)
    assert [block.attention.kv_heads for block in module.decoder.blocks] == [4, 1]
    assert module.scores["val_loss"] == pytest.approx(module.facts["matched_loss"], abs=0.2)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "needs --model.attention"),
        (["--model.attention=[keep, mqa, mqa]"], "do not repeat evenly"),
        (["--model.attention=mqa", "--model.shape.width=64"], "--model.shape.width is 64"),
        (["--model.attention=keep", "--model.attention.rank=2"], "takes no arguments"),
        (["--model.attention=mqa", "--trainer.limit_val_batches=1"], "--data.validation_bytes"),
        (["--model.attention=mqa", "--match_steps=-1"], "0 or more"),
        (["--model.attention=mqa", "--model.pretrained=other"], "Leave --model.pretrained out"),
    ],
)
def test_a_mistake_is_named(lightning, teacher, settings, flags, cause):
    assert cause in lightning("convert", teacher, *settings, *flags, "--run_dir=out", status=2).err
    assert not Path("out").exists()


def test_a_windowed_teacher_becomes_recurrent(lightning, settings, tmp_path):
    save_pretrained(tmp_path / "model", "gemma3_text")
    flags = ["--model.attention=[keep, gla]", "--trainer.max_steps=0", "--run_dir=out"]
    lightning("convert", "model", *settings, *flags)
    assert load_model("out")[0].architecture.windows == [None, None]
