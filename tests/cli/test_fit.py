import math
import socket
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
import yaml

from attention import available
from tests.processes import Job
from tests.runs import metrics, summary, weights


@pytest.mark.slow
@pytest.mark.parametrize("name", available())
def test_every_attention_learns(lightning, tiny, name):
    lightning("fit", *tiny, f"--model.attention={name}", "--trainer.max_steps=30", "--run_dir=run")
    assert summary("run")["attention"] == {"parallel": "gqa&mamba2"}.get(name, name)
    assert summary("run")["val_loss"] < 0.55 * math.log(300)


def test_a_run_leaves_its_folder_and_ends_with_a_table(lightning, tiny, rendered_figures):
    output = lightning("fit", *tiny, "--model.attention=lrkv", "--model.attention.rank=2")
    (folder,) = Path("runs").iterdir()
    for name in ("config.yaml", "metrics.csv", "checkpoints/last.ckpt", "loss.png", "summary.json"):
        assert (folder / name).stat().st_size
        assert str(folder / name) in output.out
    found = summary(folder)
    assert f"{found['val_bpb']:.4f}" in output.out
    assert (found["format"], found["kernel"], found["steps"], found["tokens"]) == (2, "sdpa", 6, 6 * 8 * 16)
    assert "CUDA" in found["kernel_reason"]
    assert found["tokens_per_second"] > 0
    assert found["params_total"] == sum(tensor.numel() for tensor in weights(folder).values())
    assert found["versions"]["torch"] == metadata.version("torch")
    assert {"train_loss", "lr", "grad_norm", "tokens", "tokens_per_second", "val_bpb"} <= set(
        metrics(folder)[-1]
    )
    assert [row["lr"] for row in metrics(folder)][:3] == [0.01, 0.02, 0.02]


def test_the_saved_config_repeats_the_run_and_another_seed_does_not(lightning, tiny):
    lightning("fit", *tiny, "--model.attention=mla", "--model.attention.kv_rank=6", "--run_dir=a")
    lightning("fit", "--config=a/config.yaml", "--run_dir=b")
    lightning("fit", "--config=a/config.yaml", "--run_dir=c", "--seed_everything=1")
    torch.testing.assert_close(weights("a"), weights("b"), atol=0, rtol=0)
    assert summary("c")["val_loss"] != summary("a")["val_loss"]


def test_print_config_gives_a_config(lightning):
    printed = lightning("fit", "--config=quickstart", "--model.attention=GQA", "--print_config").out
    assert yaml.safe_load(printed)["model"]["attention"]["name"] == "gqa"
    Path("printed.yaml").write_text(printed)
    assert lightning("fit", "--config=printed.yaml", "--print_config").out == printed


def test_help_shows_the_chosen_attentions_arguments(lightning):
    assert "Rank of each correction" in lightning("fit", "--model.attention=lrkv", "--help").out


def test_validate_gives_the_runs_score_and_leaves_its_summary(lightning, tiny):
    lightning("fit", *tiny, "--model.attention=eg_mla", "--run_dir=run")
    trained = summary("run")
    lightning("validate", "--config=run/config.yaml", "--ckpt_path=run/checkpoints/last.ckpt")
    lightning("validate", "--ckpt_path=run", "--run_dir=alone", "--wandb=false")
    lightning(
        "validate", "--model.pretrained=run", tiny[1], "--data.context=16", "--run_dir=m", "--wandb=false"
    )
    assert summary("run") == trained
    for folder in ("run/validate", "alone", "m"):
        assert summary(folder)["val_bpb"] == pytest.approx(trained["val_bpb"])
    output = lightning("validate", "--ckpt_path=run", "--model.attention=mha", status=2)
    assert '--model.attention is "mha" in the command line, but "eg_mla" in run' in output.err


def test_validate_says_when_the_weights_are_untrained(lightning, tiny):
    assert "untrained" in lightning("validate", *tiny).err


def test_a_users_own_config_in_the_run_folder_is_kept(lightning, tiny):
    Path("config.yaml").write_text("# mine\nmodel: {attention: mqa}\n")
    lightning("fit", "--config=config.yaml", *tiny, "--run_dir=.")
    assert Path("config.own.yaml").read_text().startswith("# mine")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model.attention=flash"], ", ".join(available())),
        (["--model.attention.rank=8"], "mha has no argument 'rank'"),
        (["--model.attention=lrkv", "--model.attention.rank=low"], "model.attention.rank"),
        (["--model.attention=gqa", "--model.attention.kv_heads=3"], "kv_heads must divide"),
        (["--model.shape.heads=5"], "does not divide into 5 heads"),
        (["--model.shape.head_dim=7"], "must be even"),
        (["--model.shape.layers=0"], "layers must be positive"),
        (["--model.layer_groups.size=2", "--model.layer_groups.share=gate"], "no submodule 'gate'"),
        (["--model.kernel=xformers"], "xformers kernel cannot run"),
        (["--model.optimizer=sgd"], "adamw"),
        (["--trainer.max_step=3"], "Did you mean trainer.max_steps?"),
        (["--trainer.max_steps=0"], "max_steps must be 1 or more"),
        (["--trainer.max_epochs=2"], "max_epochs does not apply"),
        (["--trainer.strategy=nope"], "invalid strategy"),
        (["--trainer.accumulate_grad_batches=3"], "multiple of 3"),
        (["--config=quikstart"], "Did you mean quickstart?"),
        (["--ckpt_path=gone.ckpt"], "no checkpoint or run folder at gone.ckpt"),
        (["--data.source=gone.txt"], "gone.txt"),
        (["--data.source=empty.txt"], "empty"),
        (["--data.source=binary.txt"], "binary"),
        (["--data.source=table.csv"], "--data.column"),
        (["--data.source=latin.txt"], "--data.encoding"),
        (["--data.context=100000"], "too small"),
        (["--run_dir=empty.txt/run"], "Cannot write"),
        (["quickstart"], "--key=value"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_mistake_exits_2_with_its_cause(lightning, tiny, flags, cause):
    Path("empty.txt").touch()
    Path("binary.txt").write_bytes(bytes(range(256)) * 9)
    Path("table.csv").write_text("title,body\na,b\n")
    Path("latin.txt").write_bytes("déjà vu\n".encode("cp1252") * 99)
    message = lightning("fit", *tiny, *flags, status=2).err.splitlines()[-1]
    assert message.startswith("error: ")
    assert cause in message
    assert not Path("runs").exists()


def uninstall_datasets_and_wandb():
    assert not {"datasets", "wandb"} & set(sys.modules)
    sys.modules.update(datasets=None, wandb=None)


@pytest.mark.slow
def test_a_prepared_run_imports_neither_datasets_nor_wandb(lightning, tiny):
    assert "train_tokens" in lightning("prepare", *tiny).out
    assert "W&B" not in Job("fit", *tiny, before=uninstall_datasets_and_wandb).finish()


@pytest.mark.slow
def test_without_a_key_wandb_goes_offline_and_never_prompts(lightning, tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    # Should the guard fail, W&B finds only a socket of this test's, which accepts nothing.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        Job("fit", *tiny, "--wandb=true", "--run_dir=run").finish()
    assert len(list(Path("run").glob("wandb/offline-run-*/*.wandb"))) == 1


@pytest.mark.slow
def test_the_quickstart_model_beats_xz_on_wikitext(lightning, shared_data):
    train, valid = (shared_data / f"corpus/wikitext2_raw_{split}.txt" for split in ("test", "valid"))
    flags = [f"--data.source={train}", f"--data.validation={valid}", "--trainer.val_check_interval=null"]
    lightning("fit", "--config=quickstart", *flags, "--wandb=false", "--run_dir=run")
    found = summary("run")
    assert found["data"]["validation_bytes"] == valid.stat().st_size
    assert found["tokens"] <= 410_000
    assert found["val_bpb"] <= 2.30


def test_fine_tuning_at_the_rates_for_a_new_model_warns(lightning, tiny):
    def warns(*flags):
        return "training from scratch" in lightning("fit", *tiny, "--trainer.max_steps=1", *flags).err

    assert not warns("--run_dir=first")
    assert warns("--model.pretrained=first", "--model.optimizer.lr=1e-4", "--run_dir=second")
    assert not warns("--model.pretrained=first", "--config=qa/finetune", "--run_dir=third")
