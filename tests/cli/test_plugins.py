import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs import LIGHTNING, ROOT, checkpoint, forget_plugins, summary

EXAMPLE = (ROOT / "examples/latent.py").read_text()
TRACE = "\nopen('ran', 'a').close()\n"


@pytest.mark.slow
def test_the_example_file_is_checked_trained_used_and_exported(lightning, tiny):
    Path("attention.py").write_text(EXAMPLE)
    plugin = "--plugin=attention.py"
    lightning("check", "attention.py")
    assert "latent" in lightning("list", plugin).out
    lightning("fit", *tiny, plugin, "--model.attention=Latent", "--model.attention.rank=5", "--run_dir=run")
    assert summary("run")["cache_values_per_token"] == 2 * 5
    text = lightning("generate", "run", plugin, "--prompt=the").out
    lightning("export", "run", plugin, "--out=exported")
    assert lightning("generate", "exported", plugin, "--prompt=the").out == text


def test_a_checkpoint_says_what_to_pass_and_runs_nothing(lightning, tiny):
    Path("mine.py").write_text(EXAMPLE + TRACE)
    lightning("fit", *tiny, "--plugin", "mine.py", "--model.attention=latent", "--run_dir=run")
    assert checkpoint("run")["attnlab"]["architecture"]["attention"] == {"name": "latent", "rank": 32}
    Path("ran").unlink()
    forget_plugins()
    for command in (["generate", "run"], ["validate", "--run_dir=run"], ["export", "run", "--out=out"]):
        assert f"--plugin={Path('mine.py').resolve()}" in lightning(*command, status=2).err
    assert not Path("ran").exists()
    lightning("validate", "--config=run/config.yaml")
    assert summary("run/validate")["val_loss"] == pytest.approx(summary("run")["val_loss"])


@pytest.mark.slow
def test_changed_code_is_not_mistaken_for_the_run(lightning, tiny):
    fit = ["fit", *tiny, "--plugin=mine.py", "--model.attention=latent", "--run_dir=run"]
    Path("mine.py").write_text(EXAMPLE)
    lightning(*fit)
    forget_plugins()
    Path("mine.py").write_text(EXAMPLE.replace("one small vector", "a vector") + "# A comment.\n")
    assert "is finished" in lightning(*fit).out
    forget_plugins()
    Path("mine.py").write_text(EXAMPLE.replace("self.down(x)", "self.down(x).tanh()"))
    assert "has changed" in lightning(*fit, status=2).err
    generate = ["generate", "run", "--plugin=mine.py", "--max_new_tokens=1"]
    assert "has changed" in lightning(*generate, status=2).err
    assert "other code" in lightning(*generate, "--allow_changed_code").err


def test_a_class_path_needs_no_registration(lightning, tiny):
    Path("unregistered_module.py").write_text(EXAMPLE.replace('@register("latent")\n', ""))
    path = "unregistered_module.LatentAttention"
    lightning("fit", *tiny, f"--model.attention={path}", "--model.attention.rank=3", "--run_dir=run")
    assert summary("run")["attention"] == "latent_attention"
    forget_plugins()
    assert f"--plugin={path}" in lightning("generate", "run", status=2).err
    lightning("generate", "run", f"--plugin={path}", "--max_new_tokens=1")
    forget_plugins()
    lightning("fit", "--config=run/config.yaml", "--run_dir=again")
    assert summary("again")["val_loss"] == summary("run")["val_loss"]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (EXAMPLE + "1 / 0\n", 'broken.py", line 32, in <module>'),
        ("def (", "SyntaxError"),
        ("import torch\n", "registers no attention"),
        (EXAMPLE.replace('"latent")\nclass', '"M-H-A")\nclass'), "is taken"),
        (EXAMPLE.replace("(Attention)", "(nn.Module)"), "must be a subclass"),
    ],
    ids=["raises", "syntax", "empty", "taken", "base class"],
)
def test_a_broken_file_shows_its_cause_and_leaves_the_rest(lightning, code, cause):
    Path("broken.py").write_text(code)
    assert cause in lightning("describe", "--plugin=broken.py", status=2).err
    assert not re.search("^latent ", lightning("list").out, re.MULTILINE)
    lightning("describe", "--model.attention=mha")


def test_a_missing_plugin_is_named(lightning):
    assert "no plugin file" in lightning("describe", "--plugin=gone.py", status=2).err
    assert "no module or class gone" in lightning("describe", "--model.attention=gone.Class", status=2).err


def test_a_broken_installed_plugin_fails_alone(lightning, monkeypatch):
    Path("site/faulty-1.dist-info").mkdir(parents=True)
    Path("site/faulty-1.dist-info/METADATA").write_text("Name: faulty\nVersion: 1\n")
    Path("site/faulty-1.dist-info/entry_points.txt").write_text(
        "[attnlab.attention]\nfaulty = faulty:Class\n"
    )
    Path("site/faulty.py").write_text("raise KeyError('its own fault')\n")
    monkeypatch.syspath_prepend(Path("site").resolve())
    forget_plugins()
    lightning("describe", "--model.attention=gqa")
    assert re.search("faulty .*Broken: KeyError", lightning("list").out)
    assert 'faulty.py", line 1' in lightning("describe", "--model.attention=faulty", status=2).err


@pytest.mark.slow
def test_the_example_package_works_once_installed(lightning, tiny, monkeypatch):
    shutil.copytree(ROOT / "examples/shared_value_package", "package")
    install = ["install", "--quiet", "--no-index", "--no-build-isolation", "--target=site", "./package"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    with monkeypatch.context() as installed:
        installed.syspath_prepend(Path("site").resolve())
        forget_plugins()
        lightning("check", "shared-value")
        groups = ["--model.layer_groups.size=2", "--model.layer_groups.share=cache"]
        lightning("fit", *tiny, "--model.attention=SharedValue", *groups, "--run_dir=run")
        assert summary("run")["cache_values_per_token"] == 32 + 8
        lightning("generate", "run", "--max_new_tokens=2")
    forget_plugins()
    assert "Install the package shared-value" in lightning("generate", "run", status=2).err


@pytest.mark.slow
def test_every_rank_loads_a_plugin_file(lightning, tiny):
    Path("attention.py").write_text(EXAMPLE)
    flags = [*tiny, "--plugin=attention.py", "--model.attention=latent", "--model.optimizer=adamw"]
    lightning("fit", *flags, "--run_dir=one")
    # The real command, which Lightning repeats to start the second rank.
    split = ["--trainer.devices=2", "--trainer.strategy=fsdp"]
    subprocess.run([LIGHTNING, "fit", *flags, *split, "--run_dir=two"], check=True, timeout=600)
    assert summary("two")["world_size"] == 2
    assert summary("two")["val_loss"] == pytest.approx(summary("one")["val_loss"], abs=1e-4)


@pytest.mark.slow
def test_the_page_write_an_attention_runs(lightning):
    page = (ROOT / "docs/write-an-attention.md").read_text()
    for name, code in re.findall(r"Save this as `(\S+)`:\s+```python\n(.*?)```", page, re.DOTALL):
        Path(name).write_text(code)
    commands = [shlex.split(line)[1:] for line in re.findall("^lightning .*", page, re.MULTILINE)]
    short = ["--trainer.max_steps=8", "--trainer.limit_val_batches=2", "--wandb=false"]
    for command in commands:
        forget_plugins()
        lightning(*command, *{"fit": short, "check": ["--data.context=128"]}.get(command[0], []))
    assert summary("runs/tied")["val_loss"] < 7.6  # Guessing among 2,048 tokens gives 7.62.
    assert 2 * summary("runs/tied")["cache_values_per_token"] == summary("runs/gqa")["cache_values_per_token"]
    assert Path("exported/config.json").exists()
    hybrid = summary("runs/hybrid")
    assert hybrid["val_loss"] < 7.6
    assert (hybrid["cache_values_per_token"], hybrid["state_values"]) == (2 * 2 * 128, 2 * 4 * 32 * 32)
