"""However often it is interrupted, it is the unbroken run."""

import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

from lightning_modules.checkpoints.format import AtomicCheckpointIO, find_checkpoint
from lightning_modules.experiment.run_folder import RunFolder
from tests.lightning_modules.probes import probe, register_dropout
from tests.processes import Job
from tests.runs import checkpoint, metrics, summary

STOPPED = 128 + signal.SIGTERM


@pytest.fixture
def finished(lightning, trained):
    """A finished run in the folder `run`."""
    shutil.copytree(trained(), "run")


@pytest.fixture
def stopped(lightning, trained):
    """A run in the folder `run`, stopped after three of its steps."""
    shutil.copytree(trained(probe("Signal", batch=2), status=STOPPED), "run")


def assert_identical(folder, reference):
    found, expected = (AtomicCheckpointIO().load_checkpoint(find_checkpoint(f)) for f in (folder, reference))
    torch.testing.assert_close(found["state_dict"], expected["state_dict"], atol=0, rtol=0)
    states = [one["optimizer_states"][0]["state"] for one in (found, expected)]
    torch.testing.assert_close(*states, atol=0, rtol=0)
    logs = [[row | {"tokens_per_second": 0} for row in metrics(one)] for one in (folder, reference)]
    assert logs[0] == logs[1]
    for key in ("val_loss", "tokens", "steps", "samples"):
        assert summary(folder)[key] == summary(reference)[key]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_stopped_at_step_7_of_20_it_sees_the_same_batches_rates_and_weights(lightning, tiny, workers):
    register_dropout()
    # An epoch is five and a half steps.
    flags = [*tiny, "--model.attention=dropout", "--data.token_limit=700", f"--data.num_workers={workers}"]
    flags += ["--trainer.max_steps=20", "--trainer.val_check_interval=3"]
    lightning("fit", *flags, probe("Batches", path="unbroken.txt"), "--run_dir=unbroken")
    flags += [probe("Batches", path="resumed.txt"), "--run_dir=resumed"]
    lightning("fit", *flags, probe("Signal", batch=6), status=STOPPED)
    assert checkpoint("resumed")["global_step"] == 7
    lightning("fit", *flags)
    assert Path("resumed.txt").read_text() == Path("unbroken.txt").read_text()
    assert_identical("resumed", "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1], ids=lambda n: n.name)
def test_a_signal_in_the_middle_of_accumulation_saves_at_the_next_step(lightning, tiny, trained, number):
    short = ["--trainer.accumulate_grad_batches=4", "--trainer.max_steps=3"]
    flags = [*tiny, *short]
    handler = signal.getsignal(number)
    output = lightning(
        "fit", *flags, probe("Signal", batch=5, number=number), "--run_dir=a", status=128 + number
    )
    assert f"Stopped by {number.name} and saved at step 2" in output.err
    assert signal.getsignal(number) is handler
    assert not Path("a/summary.json").exists()
    lightning("fit", *flags, "--run_dir=a")
    assert_identical("a", trained(*short))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "split"),
    [
        (1, []),
        (2, ["--trainer.strategy=ddp"]),
        (2, ["--trainer.strategy=fsdp", "--sharded_checkpoints=true"]),
    ],
    ids=["one", "ddp", "sharded"],
)
def test_killed_at_random_moments_and_in_a_write_it_ends_bit_identical(lightning, tiny, ranks, split):
    flags = ["fit", *tiny, *split, "--trainer.max_steps=16", "--trainer.val_check_interval=7"]
    flags += ["--model.shape.layers=1"]
    Job(*flags, "--run_dir=unbroken", ranks=ranks).finish()
    flags += ["--checkpoint_every=2", "--run_dir=killed"]

    job = Job(*flags, probe("KillInWrite", step=4), ranks=ranks)
    job.until(lambda: False).kill()
    assert job.ranks[0].exitcode == -signal.SIGKILL
    assert list(Path("killed/checkpoints").rglob("*.partial"))

    generator = random.Random(ranks)
    for step in sorted(generator.sample(range(5, 11), 2)):
        job = Job(*flags, ranks=ranks)
        job.until(lambda step=step, job=job: "Resuming" in job.output and logged("killed") >= step)
        time.sleep(generator.uniform(0, 0.03))
        job.kill()
    assert "Resuming" in Job(*flags, ranks=ranks).finish()
    assert_identical("killed", "unbroken")
    assert not list(Path("killed").rglob("*.partial"))


def logged(folder):
    return Path(folder, "metrics.csv").read_text().count("\n") - 1


def test_killed_after_its_last_checkpoint_it_still_writes_its_summary(lightning, tiny, trained, finished):
    Path("run/summary.json").unlink()
    lightning("fit", *tiny, "--run_dir=run")
    assert_identical("run", trained())


def test_a_finished_run_is_left_alone(lightning, tiny, finished):
    before = snapshot("run")
    assert "is finished" in lightning("fit", *tiny, "--run_dir=run").out
    assert snapshot("run") == before


def snapshot(folder):
    return {
        path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"
    }


@pytest.mark.slow
def test_more_steps_extend_a_run_to_what_a_longer_one_would_be(lightning, tiny):
    flags = [*tiny, "--trainer.val_check_interval=2"]
    lightning("fit", *flags, "--run_dir=long", "--trainer.max_steps=20")
    lightning("fit", *flags, "--run_dir=run", "--trainer.max_steps=8")
    short = summary("run")
    assert "Resuming at step 4" in lightning("fit", *flags, "--run_dir=run", "--trainer.max_steps=12").err
    lightning(
        "fit", *flags, "--run_dir=run", "--trainer.max_steps=20", probe("Signal", batch=7), status=STOPPED
    )
    lightning("fit", *flags, "--run_dir=run", "--trainer.max_steps=20")
    assert_identical("run", "long")
    lightning("validate", "--ckpt_path=run/checkpoints/step-8.ckpt", "--run_dir=kept", "--wandb=false")
    assert summary("kept")["val_loss"] == pytest.approx(short["val_loss"])


@pytest.mark.slow
def test_a_run_that_ended_with_its_warm_up_can_be_extended_twice(lightning, tiny):
    flags = [*tiny, "--model.schedule.warmup_steps=4", "--trainer.val_check_interval=2"]
    lightning("fit", *flags, "--run_dir=long", "--trainer.max_steps=12")
    for steps in (4, 6, 12):
        lightning("fit", *flags, "--run_dir=run", f"--trainer.max_steps={steps}")
    assert_identical("run", "long")
    assert all(Path(f"run/checkpoints/step-{steps}.ckpt").exists() for steps in (4, 6))


def test_a_cosine_run_cannot_be_extended(lightning, tiny):
    flags = ["fit", *tiny, "--model.schedule=cosine", "--run_dir=run"]
    lightning(*flags)
    assert "cosine schedule cannot be extended" in lightning(*flags, "--trainer.max_steps=9", status=2).err


@pytest.mark.parametrize(
    "flag",
    [
        "--model.attention=mqa",
        "--model.shape.width=64",
        "--model.optimizer.muon_lr=0.1",
        "--model.schedule.warmup_steps=3",
        "--model.document_mask=false",
        "--data.batch_size=4",
        "--data.context=8",
        "--data.source=other.txt",
        "--trainer.max_steps=5",
        "--trainer.gradient_clip_val=2",
        "--trainer.precision=bf16-mixed",
        "--seed_everything=3",
    ],
)
def test_a_conflicting_setting_is_refused_by_name(lightning, tiny, stopped, flag):
    Path("other.txt").write_text(Path(tiny[0].partition("=")[2]).read_text() + "One more story.\n")
    before = snapshot("run")
    assert flag[2:].partition("=")[0] in lightning("fit", *tiny, "--run_dir=run", flag, status=2).err
    assert snapshot("run") == before


def test_a_moved_run_with_moved_text_resumes(lightning, tiny, trained, stopped):
    shutil.copy(tiny[0].partition("=")[2], "moved.txt")
    Path("run").rename("moved")
    lightning("fit", *tiny, "--data.source=moved.txt", "--run_dir=moved")
    assert_identical("moved", trained())


@pytest.mark.slow
def test_a_second_process_on_the_folder_is_refused(lightning, tiny):
    with RunFolder(Path("run")).lock():
        assert "Another process is using run" in Job("fit", *tiny, "--run_dir=run").finish(2)


def test_a_checkpoint_without_permission_is_an_error_and_keeps_the_previous(
    lightning, tiny, stopped, monkeypatch
):
    flags = ["fit", *tiny, "--run_dir=run"]
    before, open_ = snapshot("run/checkpoints"), Path.open

    def refusing(path, mode="r", *arguments, **options):
        if "w" in mode and path.parent.name == "checkpoints":
            raise PermissionError(13, os.strerror(13))
        return open_(path, mode, *arguments, **options)

    # Root ignores a folder's mode.
    monkeypatch.setattr(Path, "open", refusing)
    assert "Permission denied" in lightning(*flags, status=1).err
    assert snapshot("run/checkpoints") == before


def test_a_truncated_or_newer_checkpoint_is_named(lightning, tiny, finished):
    path, stored = Path("run/checkpoints/last.ckpt"), checkpoint("run")
    content = path.read_bytes()
    commands = (["fit", *tiny, "--run_dir=run"], ["generate", "run"])
    for length in (0, 100, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        for command in commands:
            assert f"{path} is truncated" in lightning(*command, status=2).err
    stored["attnlab"]["format"] += 1
    torch.save(stored, path)
    for command in commands:
        assert "format 3 of a newer attnlab" in lightning(*command, status=2).err
