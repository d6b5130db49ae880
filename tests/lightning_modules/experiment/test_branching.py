"""A branch against the runs that were planned as it turns out."""

import shutil
from pathlib import Path

import pytest
from torch.testing import assert_close

from tests.processes import Job
from tests.runs import checkpoint, metrics, stories, summary, weights

pytestmark = pytest.mark.usefixtures("unrendered")

PARENT = ("--trainer.max_steps=12", "--keep_every=2")


@pytest.fixture
def at(trained):
    return lambda step: f"--branch_from={trained(*PARENT)}/checkpoints/kept-{step}.ckpt"


def assert_same(found, expected):
    assert_close(weights(found), weights(expected), atol=0, rtol=0)
    for key in ("val_loss", "tokens", "steps"):
        assert summary(found)[key] == summary(expected)[key]
    assert [row["train_loss"] for row in metrics(found)] == [row["train_loss"] for row in metrics(expected)]


@pytest.mark.parametrize("step", [2, 8])
def test_a_branch_that_changes_nothing_is_the_unbranched_run(lightning, trained, at, step):
    lightning("fit", at(step), "--wandb=false", "--run_dir=branch")
    assert_same("branch", trained(*PARENT))
    (fork,) = summary("branch")["lineage"]
    assert (fork["step"], fork["tokens"]) == (step, metrics("branch")[step - 1]["tokens"])


def test_one_that_decays_earlier_is_the_run_that_was_planned_so(lightning, trained, at):
    lightning("fit", at(4), "--trainer.max_steps=8", "--wandb=false", "--run_dir=early")
    assert_same("early", trained("--trainer.max_steps=8"))
    assert "is finished" in lightning("fit", "--config=early/config.yaml").out


def test_a_branch_of_a_branch_resumes_without_its_parent(lightning, trained, at):
    lightning("fit", at(2), "--keep_every=3", "--wandb=false", "--run_dir=first")
    second = ["fit", "--branch_from=first/checkpoints/kept-3.ckpt", "--wandb=false", "--run_dir=second"]
    lightning(*second, "--keep_every=7")
    shutil.rmtree("first")
    Path("second/summary.json").unlink()
    Path("second/checkpoints/kept-7.ckpt").replace("second/checkpoints/last.ckpt")
    lightning(*second)
    assert_same("second", trained(*PARENT))
    assert [fork["step"] for fork in summary("second")["lineage"]] == [2, 3]

    lightning("report", trained(*PARENT), "second", "--run_dir=report")
    assert "branched from first at step 3" in Path("report/report.html").read_text()


def test_another_batch_size_goes_on_at_the_same_place_and_other_rates_count(lightning, at, monkeypatch):
    from datamodules import batching

    drawn, continued = [], batching.continued
    monkeypatch.setattr(
        batching, "continued", lambda draw, *rest: drawn.append(draw) or continued(draw, *rest)
    )
    flags = ["--data.batch_size=2", "--model.optimizer.muon_lr=0.5", "--trainer.max_steps=10"]
    lightning("fit", at(4), *flags, "--wandb=false", "--run_dir=branch")
    assert drawn[:12] == list(range(4 * 8, 4 * 8 + 12))
    assert checkpoint("branch")["attnlab"]["history"]["progress"][-1]["drawn"] == 4 * 8 + 6 * 2
    assert (metrics("branch")[3]["lr"], metrics("branch")[4]["lr"]) == (0.02, 0.5)


def test_the_text_and_the_context_can_change(lightning, trained, at):
    Path("other.txt").write_text(stories(150, 21))
    flags = ["--data.source=other.txt", "--data.context=32", "--model.shape.rope_factor=2"]
    lightning("fit", at(6), *flags, "--wandb=false", "--run_dir=long")
    ours, theirs = (checkpoint(one)["attnlab"] for one in ("long", trained(*PARENT)))
    assert (ours["context"], ours["architecture"]["shape"]["rope_factor"]) == (32, 2)
    assert ours["tokenizer"] == theirs["tokenizer"]
    assert metrics("long")[:6] == metrics(trained(*PARENT))[:6]
    assert summary("long")["tokens"] == pytest.approx(6 * 8 * 16 + 6 * 8 * 32, rel=0.05)
    lightning("validate", "--run_dir=long", "--wandb=false")


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--model.shape.width=16", "cannot take another architecture"),
        ("--model.optimizer=adamw", "A branch keeps that"),
        ("--trainer.max_steps=4", "counts those too"),
        ("--ckpt_path=x", "not both"),
        ("--branch_from=nowhere", "no checkpoint or run folder"),
    ],
)
def test_what_cannot_change_is_refused(lightning, at, flag, cause):
    assert cause in lightning("fit", at(4), flag, "--run_dir=branch", status=2).err
    assert not Path("branch").exists()


def test_a_branch_never_overwrites_a_run(lightning, trained, at):
    assert "would overwrite" in lightning("fit", at(4), f"--run_dir={trained(*PARENT)}", status=2).err


@pytest.mark.slow
def test_two_fsdp_ranks_branch_from_one_device(trained, at, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Job("fit", at(4), "--config=trainer/fsdp", "--wandb=false", "--run_dir=two", ranks=2).finish()
    assert summary("two")["val_loss"] == pytest.approx(summary(trained(*PARENT))["val_loss"], abs=1e-5)
