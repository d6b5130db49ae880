"""Only the planned last step, or early stopping, finishes a run."""

import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from datamodules.roles import Role
from lightning_modules import load_model
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.state import state_of
from tests.runs import checkpoint, summary, weights

EARLY = [
    "--trainer.val_check_interval=2",
    "--trainer.callbacks+=EarlyStopping",
    "--trainer.callbacks.monitor=val_loss",
]
IMPATIENT = [*EARLY, "--trainer.callbacks.min_delta=9", "--trainer.callbacks.patience=1"]


class Ends(Callback):
    role = Role.SHOWN

    def __init__(self, step: int = 2, crash: bool = False):
        self.step, self.crash = step, crash

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            assert not self.crash, "on purpose"
            trainer.should_stop = True


def state(folder="run"):
    return state_of(RunFolder(Path(folder)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "flag",
    [
        "--trainer.max_time=00:00:00:00",
        f"--trainer.callbacks+={__name__}.Ends",
        "--trainer.fast_dev_run=true",
    ],
)
def test_a_run_that_is_cut_short_has_no_result_and_continues(lightning, tiny, flag):
    assert state().name == "waiting"
    assert "Not finished" in lightning("fit", *tiny, flag, "--run_dir=run").err
    assert (state().name, Path("run/summary.json").exists()) == ("interrupted", False)
    lightning("fit", *tiny, "--run_dir=run")
    assert (state().name, summary("run")["state"], summary("run")["steps"]) == ("finished", "finished", 6)
    lightning("fit", *tiny, "--run_dir=whole")
    torch.testing.assert_close(weights("run"), weights("whole"), atol=0, rtol=0)


def test_a_released_summary_of_a_run_cut_short_is_no_result(lightning, tiny):
    lightning("fit", *tiny, f"--trainer.callbacks+={__name__}.Ends", "--run_dir=run")
    Path("run/summary.json").write_text(json.dumps({"format": 1, "steps": 2}))
    assert state().name == "interrupted"
    assert "step 2 of a run of 6" in lightning("validate", "--run_dir=run", "--wandb=false").out
    assert "Resuming at step 2" in lightning("fit", *tiny, "--run_dir=run").err


def test_early_stopping_finishes_a_run_even_if_its_summary_is_lost(lightning, tiny):
    lightning("fit", *tiny, *IMPATIENT, "--run_dir=run")
    first = summary("run")
    assert (first["state"], first["steps"], state().has_result) == ("stopped_early", 4, True)
    assert "is finished" in lightning("fit", *tiny, *IMPATIENT, "--run_dir=run").out
    Path("run/summary.json").unlink()
    lightning("fit", *tiny, *IMPATIENT, "--run_dir=run")
    assert {key: summary("run")[key] for key in ("state", "steps", "val_loss")}.items() <= first.items()


def test_early_stopping_for_divergence_is_no_result(lightning, tiny):
    flags = [*EARLY, "--trainer.callbacks.divergence_threshold=0.1", "--run_dir=run"]
    assert "diverged at step 2" in lightning("fit", *tiny, *flags, status=1).err
    assert state().name == "diverged"


def test_an_extension_that_fails_at_once_leaves_a_model_and_its_cause(lightning, tiny):
    lightning("fit", *tiny, "--run_dir=run")
    crash = [
        f"--trainer.callbacks+={__name__}.Ends",
        "--trainer.callbacks.crash=true",
        "--trainer.callbacks.step=4",
    ]
    with pytest.raises(AssertionError, match="on purpose"):
        lightning("fit", *tiny, *crash, "--trainer.max_steps=12", "--run_dir=run")
    assert (state().name, checkpoint("run")["global_step"]) == ("failed", 3)
    assert "on purpose" in state().reason
    assert torch.load("run/checkpoints/step-6.ckpt")["global_step"] == 6
    expected = weights("run")["decoder.norm.weight"]
    Path("run/checkpoints/last.ckpt").unlink()  # As the first release left it.
    assert torch.equal(load_model("run")[0].norm.weight, expected)


def test_weights_alone_cannot_be_resumed(lightning, tiny):
    saving = {"dirpath": "kept", "filename": "early", "every_n_train_steps": 3, "save_weights_only": True}
    callback = json.dumps({"class_path": "ModelCheckpoint", "init_args": saving})
    lightning("fit", *tiny, f"--trainer.callbacks+={callback}", "--run_dir=a")
    output = lightning("fit", *tiny, "--ckpt_path=kept/early.ckpt", status=2)
    assert "weights only" in output.err
    assert "--model.pretrained" in output.err
