"""What a run on GPUs needs from the Lightning side, shown on CPUs."""

import json
import signal
from pathlib import Path

import pytest
import torch
from torch.distributed.utils import _to_kwargs

from lightning_modules import LanguageModel, load_model
from tests.lightning_modules.probes import compile_without_codegen, probe
from tests.models import packed, random_ids
from tests.processes import Job
from tests.runs import metrics, summary, weights


def test_ddp_finds_no_positions_to_move():
    device, batch = torch.device("meta"), {"inputs": random_ids(1, 4), "positions": packed([1, 3])}
    transferred = LanguageModel().transfer_batch_to_device(batch, device, 0)
    ((given,),), _ = _to_kwargs((transferred,), {}, device, False)
    assert given["inputs"].is_meta
    assert given["positions"] is batch["positions"]


def collectives(*flags):
    """How often a run on two ranks calls each collective, in its third step of two micro-batches."""
    short = ["--trainer.accumulate_grad_batches=2", "--trainer.max_steps=4", probe("Traffic", step=2)]
    short += ["--model.schedule=cosine"]  # The default one would save a checkpoint before its decay.
    Job("fit", *flags, *short, ranks=2).finish()
    return json.loads(Path("traffic.json").read_text())


def assert_never_synchronizes(calls):
    # A flag that is broadcast, or an object that is gathered, is read on the host. A barrier stops the host.
    assert not {"broadcast_", "allgather_", "barrier"} & set(calls)
    assert calls["allreduce_"]


@pytest.mark.slow
def test_a_ddp_step_never_synchronizes_with_the_device(lightning, tiny):
    calls = collectives(*tiny, "--trainer.strategy=ddp")
    assert calls.pop("allgather_") == 3  # Muon's results, for each shape of matrix. They stay on the device.
    assert_never_synchronizes(calls)


BF16 = ["--trainer.precision=bf16-mixed", "--model.optimizer=adamw", "--trainer.accumulate_grad_batches=2"]
CLIP = "--trainer.gradient_clip_val=0.5"
FSDP = ["--trainer.strategy=fsdp", CLIP]


def assert_tracks(folder, reference):
    for key, tolerance in (("train_loss", 1e-3), ("grad_norm", 2e-2)):
        found, expected = (torch.tensor([row[key] for row in metrics(f)]) for f in (folder, reference))
        print(f"{folder}: {key} differs by {(found / expected - 1).abs().max():.1e} of itself")
        torch.testing.assert_close(found, expected, atol=0, rtol=tolerance)
    print(
        f"{folder}: val_loss {summary(folder)['val_loss']:.5f} against {summary(reference)['val_loss']:.5f}"
    )
    assert summary(folder)["val_loss"] == pytest.approx(summary(reference)["val_loss"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attention", "more"),
    [
        ("differential", ["--sharded_checkpoints=true", "--model.activation_checkpointing=true"]),
        (
            "eg_mla",
            ["--model.layer_groups.size=2", "--model.layer_groups.share=gate", "--model.compile=true"],
        ),
    ],
)
def test_two_fsdp_ranks_in_bf16_track_one_process(lightning, tiny, attention, more):
    flags = [*tiny, *BF16, f"--model.attention={attention}", *more]
    alone = [
        CLIP,
        "--model.compile=false",
        "--sharded_checkpoints=false",
        probe("FirstGradients", path="one.pt"),
    ]
    lightning("fit", *flags, *alone, "--run_dir=one")
    flags += [*FSDP, probe("FirstGradients", path="two.pt"), "--run_dir=two"]
    if "--sharded_checkpoints=true" in more:
        Job("fit", *flags, probe("Signal", batch=5), ranks=2).finish(128 + signal.SIGTERM)
    Job("fit", *flags, ranks=2, before=compile_without_codegen).finish()
    assert_tracks("two", "one")
    found, expected = torch.load("two.pt"), torch.load("one.pt")
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() < 0.05 * gradient.norm(), name
    found = load_model("two")[0].state_dict()
    assert not any(torch.equal(t, t.bfloat16().float()) for t in found.values())


@pytest.mark.slow
def test_an_fsdp_step_never_synchronizes_and_can_reduce_gradients_once(lightning, tiny):
    reductions = {}
    for folder, extra in (("each", []), ("once", ["--fsdp_reduce_once=true"])):
        calls = collectives(*tiny, *BF16, "--model.optimizer=muon", *FSDP, *extra, f"--run_dir={folder}")
        assert_never_synchronizes(calls)
        reductions[folder] = sum(count for name, count in calls.items() if "reduce_scatter" in name)
    # Two blocks and the tables, in each of two micro-batches.
    assert reductions == {"each": 6, "once": 3}
    assert_tracks("once", "each")
    assert {t.dtype for t in weights("once").values()} == {torch.float32}
