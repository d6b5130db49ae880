"""Selections, scans and parallel layers through the commands."""

import json
from pathlib import Path

import pandas
import pytest
import torch
import transformers
from torch.testing import assert_close

from lightning_modules import load_model
from tests.models import random_ids
from tests.pretrained import save_pretrained
from tests.runs import ROOT, forget_plugins, stories, summary, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unrendered")]

DSA = {"name": "dsa", "top_k": 4, "warmup_steps": 3}
PATTERN = [
    DSA,
    DSA | {"reuse": True},
    {"name": "parallel", "of": ["mesanet", {"name": "moba", "top_k": 4, "block_size": 2}]},
    "deltaproduct",
]
FLAGS = [f"--model.attention={json.dumps(PATTERN)}", "--model.shape.layers=4"]


def test_they_resume_exactly_across_the_warm_up_and_export(lightning, tiny, trained):
    whole = trained(*FLAGS)
    Path("stop.py").write_text(
        "from lightning.pytorch import Callback\nfrom datamodules.roles import Role\n\n"
        "class Stop(Callback):\n    role = Role.SHOWN\n\n"
        "    def on_train_batch_start(self, trainer, *_):\n"
        "        if trainer.global_step == 2:\n            raise KeyboardInterrupt\n"
    )
    flags = ["fit", *tiny, *FLAGS, "--checkpoint_every=1", "--run_dir=out"]
    lightning(*flags, "--trainer.callbacks=[{class_path: stop.Stop}]", status=1)
    lightning(*flags)
    assert_close(weights("out"), weights(whole), atol=0, rtol=0)
    assert "added_loss/indexer/layer_0" in Path("out/metrics.csv").read_text()

    lightning("export", "out", "--out=exported")
    ids = random_ids(1, 14)
    with torch.no_grad():
        assert_close(load_model("exported")[0](ids), load_model("out")[0](ids))


def test_a_plugin_in_a_parallel_layer_is_checked_and_kept(lightning, tiny):
    latent = ROOT / "examples/latent.py"
    flags = ["--model.attention=parallel", f"--model.attention.of=[mamba2, {latent}]"]
    lightning("fit", *tiny, *flags, "--run_dir=out")
    assert summary("out")["attention"] == "mamba2&latent"
    assert "is finished" in lightning("fit", "--config=out/config.yaml").out
    forget_plugins()
    assert "latent.py" in lightning("generate", "out", status=2).err
    lightning("generate", "out", f"--plugin={latent}", "--max_new_tokens=2")


def converting(*flags):
    Path("text.txt").write_text(stories(400, 0).replace("<|endoftext|>", ""))
    Path("valid.txt").write_text("\n".join(f"{n} of the {n * n}" for n in range(300)))
    text = ["--data.source=text.txt", "--data.validation=valid.txt", "--data.context=32", "--wandb=false"]
    return ["convert", "model", *flags, *text, "--calibration_tokens=2048", "--run_dir=out"]


def test_a_grafted_indexer_stands_beside_the_dense_model_and_a_window(lightning, tmp_path):
    save_pretrained(tmp_path / "model", max_position_embeddings=64)
    flags = ["--model.attention=dsa", "--model.attention.top_k=8", "--model.attention.index_dim=32"]
    output = lightning(*converting(*flags, "--match_steps=20", "--trainer.max_steps=1")).out
    assert all(one["start"] == "closed form" for one in summary("out")["layer_errors"])
    assert any(one["matched_error"] < one["start_error"] for one in summary("out")["layer_errors"])
    shares = pandas.read_csv("out/selection/attention_held.csv").pivot_table("share", "layer", "model")
    assert (shares["selection"] > shares["window"] + 0.1).all()
    assert {row["model"] for row in summary("out/selection")["scores"]} == {"dense", "window", "selection"}
    assert "attention held" in output


def test_the_first_part_of_a_parallel_layer_starts_as_the_source(lightning, tmp_path):
    save_pretrained(tmp_path / "model", "qwen3")
    lightning(
        *converting(
            "--model.attention=parallel", "--model.attention.of=[gqa, mamba2]", "--trainer.max_steps=0"
        )
    )
    assert summary("out")["val_loss"] == pytest.approx(summary("out")["teacher_loss"], abs=1e-5)


def test_qwen3_5_generates_converts_and_exports(lightning, tmp_path):
    save_pretrained(tmp_path / "model", "qwen3_5_text")
    lightning("generate", "model", "--max_new_tokens=3")
    lightning(*converting("--model.attention=[keep, {name: gated, kv_heads: 4}]", "--trainer.max_steps=1"))
    assert summary("out")["start_loss"] == pytest.approx(summary("out")["teacher_loss"], abs=1e-5)
    lightning("export", "out", "--out=exported")
    exported, ids = (
        transformers.AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True),
        random_ids(1, 9),
    )
    with torch.no_grad():
        assert_close(exported(ids).logits, load_model("out")[0](ids))
