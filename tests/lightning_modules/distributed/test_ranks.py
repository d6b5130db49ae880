"""However the work is split, it is the run of one process."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from attention import available
from lightning_modules import load_model
from tests.lightning_modules.probes import compile_without_codegen, probe
from tests.models import HYBRID, SPARSE, VARIANTS, task_of
from tests.processes import PATIENCE, Job, free_port
from tests.runs import LIGHTNING, metrics, summary

pytestmark = pytest.mark.slow

TOLERANCE = 1e-5
GROUPED = ["--model.attention=eg_mla", "--model.shape.layers=3", "--model.layer_groups.size=2"]
SPLITS = {
    "one": (1, []),
    "ddp": (2, ["--trainer.strategy=ddp"]),
    "fsdp": (2, ["--trainer.strategy=fsdp"]),
    "sharded": (2, ["--trainer.strategy=fsdp", "--sharded_checkpoints=true"]),
    "sharded3": (3, ["--trainer.strategy=fsdp", "--sharded_checkpoints=true"]),
}


def fit(split, *flags, **options):
    ranks, strategy = SPLITS[split]
    return Job("fit", *flags, *strategy, ranks=ranks, **options)


def assert_same_run(folder, reference):
    found, expected = summary(folder), summary(reference)
    print(f"{folder}: validation loss differs by {abs(found['val_loss'] - expected['val_loss']):.1e}")
    assert found["val_loss"] == pytest.approx(expected["val_loss"], abs=TOLERANCE)
    assert (found["tokens"], found["val_tokens"]) == (expected["tokens"], expected["val_tokens"])
    for key in ("step", "lr", "train_loss"):
        assert [row[key] for row in metrics(folder)] == pytest.approx(
            [row[key] for row in metrics(reference)], abs=TOLERANCE
        )
    # The saved weights are the trained ones too.
    ids = torch.arange(16)[None]
    torch.testing.assert_close(
        load_model(folder)[0](ids), load_model(reference)[0](ids), atol=50 * TOLERANCE, rtol=0
    )


@pytest.mark.parametrize(
    ("share", "optimizer", "recompute"),
    [("weights", "muon", True), ("cache", "adamw", True), ("cache", "muon", False), ("gate", "adamw", False)],
)
def test_ddp_and_fsdp_equal_one_device_with_layer_groups(lightning, tiny, share, optimizer, recompute):
    flags = [*tiny, *GROUPED, f"--model.layer_groups.share={share}", f"--model.optimizer={optimizer}"]
    flags += ["--trainer.max_steps=4", "--trainer.val_check_interval=3", "--trainer.gradient_clip_val=0.5"]
    lightning("fit", *flags, "--run_dir=one")
    assert max(row["grad_norm"] for row in metrics("one")) > 0.5
    extras = ["--trainer.accumulate_grad_batches=2", f"--model.activation_checkpointing={recompute}"]
    for split in ("ddp", "fsdp"):
        fit(split, *flags, *extras, f"--run_dir={split}").finish()
        assert summary(split)["world_size"] == 2
        assert_same_run(split, "one")


# Each start of two ranks takes seconds, so the attentions go together, as the layers of a hybrid.
# Each norm on a recurrence's heads magnifies rounding. Through eight, even two micro-batches differ from one.
RECURRENCES = [name for name in available() if task_of(name) == "recurrence" and name not in HYBRID]
PATTERNS = {
    "three-to-one": HYBRID,
    "softmax": [name for name in available() if task_of(name) == "softmax"],
    "score_mod": [
        {"name": "gqa", "sinks": True, "softcap": 5},
        *(name for name in available() if task_of(name) in ("score_mod", "weigh")),
    ],
    "recurrence": RECURRENCES[::2],
    "other-recurrences": RECURRENCES[1::2],
    "selection": [
        *(variant for variant in VARIANTS.values() if variant["name"] in SPARSE),
        {"name": "dsa", "top_k": 4, "warmup_steps": 1},
        {"name": "dsa", "reuse": True},
    ],
    "scan-and-parallel": ["mesanet", {"name": "parallel", "of": [{"name": "dsa", "top_k": 4}, "mamba2"]}],
}
# value_residual needs the first layer to have its values' shape.
PATTERNS["softmax"].sort(key=lambda name: name != "mha")


@pytest.mark.parametrize("pattern", PATTERNS.values(), ids=list(PATTERNS))
def test_every_attention_trains_on_two_ranks(lightning, tiny, pattern):
    flags = [*tiny, f"--model.attention={json.dumps(pattern)}", "--model.shape.tie_embeddings=false"]
    flags += [f"--model.shape.layers={len(pattern)}", "--trainer.max_steps=3"]
    lightning("fit", *flags, "--run_dir=one")
    for split in ("ddp", "fsdp"):
        fit(split, *flags, f"--run_dir={split}").finish()
        assert_same_run(split, "one")


def test_compiled_blocks_train_under_ddp(lightning, tiny):
    """`test_device_path.py` compiles under FSDP."""
    flags = [*tiny, *GROUPED, "--model.shape.layers=2", "--trainer.max_steps=3"]
    trace_only = partial(compile_without_codegen, "eager")
    fit("ddp", *flags, "--model.compile=true", "--run_dir=two", before=trace_only).finish()
    lightning("fit", *flags, "--run_dir=one")
    assert_same_run("two", "one")


def test_two_ddp_nodes_equal_one_device(lightning, tiny, trained):
    Job("fit", *tiny, *GROUPED, "--config=trainer/ddp", "--run_dir=two", ranks=2, as_nodes=True).finish()
    assert summary("two")["world_size"] == 2
    assert_same_run("two", trained(*GROUPED))


def test_two_fsdp_nodes_under_torchrun_equal_one_device(lightning, tiny, trained, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
    command = [LIGHTNING, "fit", *tiny, *GROUPED, "--config=trainer/fsdp", "--trainer.num_nodes=2"]
    # An empty cache, which one node fills while the other waits.
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "ATTNLAB_CACHE": str(tmp_path / "cache")}
    nodes = [
        subprocess.Popen(
            [*launch, f"--node-rank={node}", "--no-python", *command, "--run_dir=two"], env=environment
        )
        for node in range(2)
    ]
    try:
        assert [node.wait(PATIENCE) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert summary("two")["world_size"] == 2
    assert_same_run("two", trained(*GROUPED))


def test_under_fsdp_a_rank_holds_half_and_never_builds_the_whole(lightning, tiny):
    flags = [*tiny, "--model.shape.layers=8", "--trainer.max_steps=1", "--sample_tokens=0", probe("Holdings")]
    fit("one", *flags).finish()
    fit("fsdp", *flags, "--run_dir=two").finish()
    whole = json.loads(Path("held-0-of-1.json").read_text())
    for rank in range(2):
        held = json.loads(Path(f"held-{rank}-of-2.json").read_text())
        shares = {key: held[key] / whole[key] for key in whole}
        print(shares)
        # While building: half of seven blocks, and all of the eighth.
        assert shares == pytest.approx({"parameters": 0.5, "optimizer": 0.5, "building": 4.5 / 8}, abs=0.02)


@pytest.mark.parametrize(("batches", "ddp_ranks"), [(1, 2), (7, 3)])
def test_few_validation_items_score_the_same_on_any_number_of_ranks(lightning, trained, batches, ddp_ranks):
    Path("short.txt").write_text("the cat saw my aunt.\n" * (1 if batches == 1 else 10))
    flags = ["validate", f"--ckpt_path={trained()}", "--data.validation=short.txt", "--data.batch_size=6"]
    lightning(*flags, "--wandb=false", "--run_dir=1")
    assert -(-summary("1")["val_tokens"] // 16) == batches
    for ranks, strategy in ((ddp_ranks, "ddp"), (3, "fsdp")):
        folder = f"{strategy}{ranks}"
        Job(
            *flags, "--wandb=false", f"--trainer.strategy={strategy}", f"--run_dir={folder}", ranks=ranks
        ).finish()
        assert summary(folder)["val_tokens"] == summary("1")["val_tokens"]
        assert summary(folder)["val_bpb"] == pytest.approx(summary("1")["val_bpb"], abs=1e-5)


def test_a_run_moves_between_strategies_and_world_sizes(lightning, tiny):
    """With Muon, whose optimizer also holds AdamW's state for the parameters that are not matrices."""
    flags = [*tiny, *GROUPED, "--data.batch_size=6", "--trainer.max_steps=9"]
    lightning("fit", *flags, "--run_dir=unbroken")
    route = ["one", "fsdp", "ddp", "sharded", "sharded3", "ddp", "fsdp"]
    for leg, split in enumerate(route):
        # The last rank alone is signalled.
        stop = probe("Signal", batch=leg, rank=SPLITS[split][0] - 1)
        output = fit(split, *flags, stop, "--run_dir=moved").finish(128 + signal.SIGTERM)
        assert f"saved at step {leg + 1}" in output
    lightning("fit", *flags, "--run_dir=moved")
    assert_same_run("moved", "unbroken")
    assert not list(Path("moved/checkpoints").glob("shards-*.partial"))


def test_commands_read_a_sharded_checkpoint_as_a_single_file(lightning, tiny):
    for split in ("fsdp", "sharded"):
        fit(split, *tiny, *GROUPED, "--trainer.max_steps=1", f"--run_dir={split}").finish()
    assert Path("sharded/checkpoints/last.ckpt/rank-1.pt").is_file()
    expected = load_model("fsdp")[0].state_dict()
    for reference in ("sharded", "sharded/checkpoints/last.ckpt"):
        torch.testing.assert_close(load_model(reference)[0].state_dict(), expected, atol=0, rtol=0)
    assert len({lightning("generate", run, "--max_new_tokens=8").out for run in ("sharded", "fsdp")}) == 1
    lightning("export", "sharded", "--out=exported")
    torch.testing.assert_close(load_model("exported")[0].state_dict(), expected, atol=0, rtol=0)
    Path("sharded/checkpoints/last.ckpt/rank-1.pt").unlink()
    assert "damaged" in lightning("generate", "sharded", status=2).err


@pytest.mark.parametrize(("split", "rank"), [("one", 0), ("ddp", 0), ("sharded", 1)])
def test_a_full_disk_stops_every_rank_and_keeps_the_previous_checkpoint(lightning, tiny, split, rank):
    flags = [*tiny, "--checkpoint_every=2", "--run_dir=run", "--model.schedule=cosine"]
    flags += ["--trainer.max_steps=4"]
    output = fit(split, *flags, probe("FullDisk", step=3, rank=rank)).finish(1)
    assert "Cannot write the checkpoint" in output
    assert "File too large" in output
    assert not list(Path("run/checkpoints").glob("*partial"))
    assert "Resuming at step 2" in lightning("fit", *flags).err


def test_a_slurm_allocation_of_one_task_still_uses_every_device(lightning, tiny, monkeypatch):
    for name, value in {"NTASKS": 1, "JOB_NAME": "job", "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    fit("ddp", *tiny, "--trainer.max_steps=1", "--run_dir=run").finish()
    assert summary("run")["world_size"] == 2
