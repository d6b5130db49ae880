"""A list for `model.attention`, through every command."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
import yaml

from lightning_modules import LanguageModel, load_model
from studies.sweep.file import read_sweep
from studies.sweep.planning import make_plan
from tests.lightning_modules.probes import probe
from tests.models import HYBRID
from tests.runs import ROOT, forget_plugins, metrics, summary, weights

pytestmark = pytest.mark.slow

NAME = "3xgated_deltanet+gqa"
FLAGS = (f"--model.attention=[{','.join(HYBRID)}]", "--model.shape.layers=4", "--trainer.max_steps=20")
LATENT = (ROOT / "examples/latent.py").read_text()
SECOND = LATENT.replace('"latent"', '"second"').replace("LatentAttention", "Second")


def test_three_to_one_trains_and_resumes_exactly(lightning, trained, tiny):
    whole = trained(*FLAGS)
    assert metrics(whole)[-1]["train_loss"] < 0.7 * metrics(whole)[0]["train_loss"]
    assert (summary(whole)["attention"], summary(whole)["kernel"]) == (NAME, "chunked+sdpa")
    assert [key for key in metrics(whole)[-1] if "entropy" in key] == ["attention_entropy/layer_3"]
    lightning("fit", *tiny, *FLAGS, probe("Signal", batch=6), "--run_dir=run", status=128 + signal.SIGTERM)
    shutil.copytree("run", "copy")
    assert "Resuming at step 7" in lightning("fit", *tiny, *FLAGS, "--run_dir=run").err
    lightning("fit", "--ckpt_path=copy", "--run_dir=continued", "--wandb=false")
    for folder in ("run", "continued"):
        torch.testing.assert_close(weights(folder), weights(whole), atol=0, rtol=0)
    assert "is finished" in lightning("fit", "--config=run/config.yaml", "--run_dir=run").out
    other = "--model.attention=[gated_deltanet,gated_deltanet,gated_deltanet,{name: gqa, softcap: 9}]"
    assert "softcap" in lightning("fit", *tiny, *FLAGS, other, "--run_dir=run", status=2).err


def test_three_to_one_is_validated_generates_and_exports(lightning, trained):
    shutil.copytree(trained(*FLAGS), "run")
    lightning("validate", "--run_dir=run")
    assert summary("run/validate")["val_loss"] == pytest.approx(summary("run")["val_loss"], abs=1e-6)
    text = lightning("generate", "run", "--prompt=the cat", "--max_new_tokens=8").out
    assert (
        lightning("generate", "run", "--prompt=the cat", "--max_new_tokens=8", "--kernel=eager").out == text
    )
    lightning("export", "run", "--out=exported")
    assert lightning("generate", "exported", "--prompt=the cat", "--max_new_tokens=8").out == text
    assert LanguageModel.load_from_checkpoint("run").architecture == load_model("exported")[0].architecture


def test_head_diversity_measures_the_softmax_layers_and_names_the_others(lightning, trained):
    said = lightning("diversity", trained(*FLAGS), "--run_dir=heads", "--tokens=32").err
    assert "0 (gated_deltanet), 1 (gated_deltanet), 2 (gated_deltanet)" in said
    assert list(summary("heads")["recurrent_layers"].values()) == [[0, 1, 2]]
    refusal = lightning("diversity", trained("--model.attention=gla"), "--run_dir=none", status=2).err
    assert "every layer here is recurrent" in refusal


@pytest.mark.parametrize(
    "flags",
    [
        ["--model.attention=[Gated-DeltaNet, gated_deltanet, gated_deltanet, {name: gqa, kv_heads: 2}]"],
        ["--model.attention", NAME],
        ["--config=attention/hybrid"],
        ["--config=attention/lrkv", "--model.attention.rank=3", "--config=attention/hybrid"],
        [f"--model={json.dumps({'attention': HYBRID})}"],
    ],
)
def test_every_spelling_is_the_same_network(lightning, flags):
    described = json.loads(lightning("describe", *flags, "--json").out)
    assert (described["attention"], described["cache_values_per_token"]) == (NAME, 2 * 2 * 32)
    assert described["state_values"] == 3 * (4 * 32 * 32 + 3 * 128)


def test_a_later_attention_replaces_a_hybrid_and_an_edited_pattern_renames_it(lightning):
    assert (
        json.loads(lightning("describe", "--config=attention/hybrid", "--model.attention=mqa", "--json").out)[
            "state_values"
        ]
        == 0
    )
    config = yaml.safe_load(lightning("fit", "--config=attention/hybrid", "--print_config").out)
    config["model"]["attention"]["layers"][0] = {"name": "gla", "temperature": "1e1"}
    Path("edited.yaml").write_text(yaml.safe_dump(config))
    edited = yaml.safe_load(lightning("fit", "--config=edited.yaml", "--print_config").out)["model"][
        "attention"
    ]
    assert (edited["name"], edited["layers"][0]["temperature"]) == ("gla+2xgated_deltanet+gqa", 10.0)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model.attention=[gla,gqa]", "--model.attention.kv_heads=1"], "inside the list"),
        (["--model.attention=[gla,{name: gqa, kv_heads: few}]"], "takes a whole number"),
        (["--model.attention=[gla,{name: gqa, rank: 1}]"], "gqa has no argument 'rank'"),
        (["--model.attention=[gla,gqa,mha]"], "do not repeat evenly"),
        (["--model.attention=[gla,3]"], "Each entry"),
        (["--model.attention=[]"], "one or more"),
        (["--model.attention=[gla,"], "--model.attention"),
        (["--model.attention=gla+"], "Unknown attention ''"),
        (["--model.shape.rope_yarn=true"], "YaRN needs"),
        (["--model.shape.rope_beta_fast=8"], "would do nothing"),
    ],
)
def test_a_mistake_is_named(lightning, flags, cause):
    assert cause in lightning("describe", *flags, status=2).err


def test_a_sweep_takes_a_hybrid_alone_or_on_an_axis(tmp_path):
    arms = {
        "axis": {"model.attention": ["mha", "gla"]},
        "repeats": {"model.attention": HYBRID},
        "mixed": {"model.attention": ["mqa", ["gla", "gqa"], ["gla", {"name": "gqa", "kv_heads": 1}]]},
    }
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump({"arms": arms, "baseline": "axis"}, sort_keys=False))
    points = make_plan(read_sweep(str(tmp_path / "sweep.yaml")), None).points
    assert [point.attention for point in points] == ["mha", "gla", NAME, "mqa", "gla+gqa", "gla+gqa"]
    assert [point.sizes["cache_values_per_token"] for point in points[-2:]] == [256, 128]
    assert len({point.runs[0] for point in points}) == 6


@pytest.mark.parametrize(
    "files", [{"a.py": LATENT, "b.py": SECOND}, {"a.py": LATENT + SECOND}], ids=["two", "one"]
)
def test_a_hybrid_of_plugins_carries_them_all(lightning, tiny, files):
    for name, text in files.items():
        Path(name).write_text(text)
    plugins = [f"--plugin={name}" for name in files]
    fit = ["fit", *tiny, "--model.attention=[latent,gla,second]", "--model.shape.layers=3", "--run_dir=run"]
    lightning(*fit, *plugins)
    text = lightning("generate", "run", *plugins, "--prompt=the").out
    forget_plugins()
    refusal = lightning("generate", "run", status=2).err
    assert all(f"--plugin={Path(name).resolve()}" in refusal for name in files)

    Path(name).write_text(files[name].replace("self.down(x)", "self.down(x).tanh()"))
    assert "has changed" in lightning(*fit, *plugins, status=2).err
    forget_plugins()
    copy = f"--plugin=run/plugin/{'attention_plugin.py' if len(files) > 1 else 'a.py'}"
    lightning("export", "run", copy, "--out=exported")
    forget_plugins()
    assert (
        lightning("generate", "exported", "--plugin=exported/attention_plugin.py", "--prompt=the").out == text
    )


def test_the_gate_keeps_each_kind_of_layer_of_a_deep_hybrid(lightning, tiny):
    Path("leak.py").write_text(LATENT.replace("self.down(x)", "self.down(x.roll(-1, 1))"))
    flags = ["--plugin=leak.py", "--model.attention=[gla,gla,gla,gla,gla,latent]", "--model.shape.layers=12"]
    assert "later tokens" in lightning("fit", *tiny, *flags, status=2).err


@pytest.mark.filterwarnings("ignore:The plugin 'alibi' takes the place")
def test_a_plugin_keeps_a_name_that_was_later_built_in(lightning, tiny, trained):
    built_in = trained("--model.attention=alibi")
    Path("mine.py").write_text(LATENT.replace('"latent"', '"alibi"'))
    fit = ["fit", *tiny, "--model.attention=alibi", "--run_dir=run"]
    with pytest.warns(UserWarning, match="takes the place of the built-in"):
        lightning(*fit, "--plugin=mine.py")
    assert summary("run")["cache_values_per_token"] == 2 * 32
    assert "whose name a plugin has taken" in lightning("generate", built_in, status=2).err
    forget_plugins()
    for command in (["generate", "run"], fit):
        assert "--plugin=" in lightning(*command, status=2).err
    lightning("generate", built_in, "--max_new_tokens=1")
