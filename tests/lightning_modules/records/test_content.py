"""Inputs and code count by their content: an edit never gets the earlier result, and a move does."""

import importlib
import shutil
import sys
from pathlib import Path
from types import ModuleType

import fsspec
import pytest
import yaml
from lightning.pytorch import Callback

from attention import ConfigError
from datamodules import Tokenizer
from datamodules.roles import Role
from lightning_modules.experiment import Experiment, fit
from tests.runs import forget_plugins, stories, summary

SETTINGS = {
    "model": {"shape": {"layers": 1, "width": 16, "heads": 2}, "schedule": {"warmup_steps": 1}},
    "data": {"source": "fixed.txt", "context": 16, "batch_size": 4},
    "trainer": {"max_steps": 2, "accelerator": "cpu"},
    "sample_tokens": 0,
    "wandb": False,
}
PLUGIN = """
from attention import register
from attention.variants.gqa import MultiHeadAttention

@register("scaled")
class Scaled(MultiHeadAttention):
    def query(self, x, tokens):
        return {} * super().query(x, tokens)
"""
SUBCLASS = """
from lightning_modules import LanguageModel

class Penalised(LanguageModel):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + {} * self.decoder.embedding.weight.sum()
"""
CALLBACK = """
from lightning.pytorch import Callback

class Shrink(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.decoder.embedding.weight.data.mul_({})
"""
DATAMODULE = """
from datamodules import Corpus

class Longer(Corpus):
    def on_before_batch_transfer(self, batch, index):
        batch["targets"][:, : int(8 * {})] = -100
        return batch
"""


def text(place, version):
    Path(place, "a.txt").write_text(stories(40, seed=0))
    Path(place, "b.txt").write_text(stories(20, seed=1).replace("cat", ("cat", "cow")[version]))


def remote_text(place, version):
    with fsspec.open(f"memory://{place}/b.txt", "w") as file:
        file.write(stories(40, seed=1).replace("cat", ("cat", "cow")[version]))


def model(place, version):
    shutil.rmtree(place)
    fit(Experiment(["--config=small.yaml", f"--seed_everything={version + 1}", f"--run_dir={place}"]))


def tokenizer(place, version):
    Tokenizer.train([stories(20, seed=version)], 290).backend.save(f"{place}/tokenizer.json")


def code(template):
    def write(place, version):
        Path(place, f"{place}_code.py").write_text(template.format((0.5, 0.7)[version]))
        sys.path.insert(0, str(Path(place).resolve()))

    return write


def helper(place, version):
    Path(place, "main.py").write_text("from factor import FACTOR\n" + PLUGIN.format("FACTOR"))
    Path(place, "factor.py").write_text(f"FACTOR = {(0.5, 0.7)[version]}")


# How to write each version of it, and the settings that name it at a place.
CASES = {
    "text by path": (text, "data.source: PLACE/b.txt"),
    "text by folder": (text, "data.source: PLACE"),
    "text by glob": (text, "data.source: 'PLACE/*.txt'"),
    "text by list": (text, "data.source: [[PLACE/a.txt, PLACE/b.txt]]"),
    "text by address": (remote_text, "data.source: 'memory://PLACE/b.txt'"),
    "validation text": (text, "data.validation: PLACE/b.txt"),
    "base weights": (model, "model.pretrained: PLACE"),
    "teacher": (model, "model.teacher: PLACE"),
    "tokenizer": (tokenizer, "data.tokenizer: PLACE/tokenizer.json"),
    "plugin": (code(PLUGIN), "{plugin: PLACE/PLACE_code.py, model.attention: scaled}"),
    "plugin's helper": (helper, "{plugin: PLACE/main.py, model.attention: scaled}"),
    "subclass": (code(SUBCLASS), "model.class_path: PLACE_code.Penalised"),
    "DataModule": (code(DATAMODULE), "data.class_path: PLACE_code.Longer"),
    "callback": (code(CALLBACK), "trainer.callbacks: [[{class_path: PLACE_code.Shrink}]]"),
}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("fixed.txt").write_text(stories(60, seed=9))
    Path("small.yaml").write_text(yaml.safe_dump(SETTINGS))
    for place in ("here", "there"):
        Path(place).mkdir()
    yield
    for name in ("here_code", "there_code"):
        sys.modules.pop(name, None)


def logs():
    return {path: path.stat().st_mtime_ns for path in Path("out").rglob("metrics.csv")}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["fit", "sweep"])
@pytest.mark.parametrize("case", CASES)
def test_an_edit_is_seen_and_a_move_is_none(lightning, unrendered, case, command):
    write, named = CASES[case]

    def run(place, status=0):
        if place == "there":
            forget_plugins()  # As in another process, where the name is still free.
        given = named.replace("PLACE", place)
        if command == "fit":
            Path("given.yaml").write_text(given.replace("[[", "[").replace("]]", "]"))
            return lightning(
                "fit", "--config=small.yaml", "--config=given.yaml", "--run_dir=out", status=status
            )
        sweep = {"base": "small.yaml", "set": yaml.safe_load(given), "baseline": "a", "arms": {"a": {}}}
        Path("sweep.yaml").write_text(yaml.safe_dump(sweep))
        return lightning("sweep", "--config=sweep.yaml", "--run_dir=out")

    write("here", 0)
    run("here")
    first, before = summary("out"), logs()
    write("there", 0)
    shutil.rmtree("here")
    run("there")
    assert logs() == before

    write("there", 1)
    if command == "fit":
        assert "another --run_dir" in run("there", status=2).err
        assert summary("out") == first
    else:
        run("there")
        assert len(logs()) == 2
        assert summary("out")["points"][0]["val_loss_mean"] != first["points"][0]["val_loss_mean"]


@pytest.mark.parametrize(
    ("template", "settings"),
    [
        (PLUGIN, lambda names: {"model.attention": "scaled"}),
        (SUBCLASS, lambda names: {"model.class_path": names["Penalised"]}),
        (CALLBACK, lambda names: {"trainer.callbacks": [{"class_path": names["Shrink"]}]}),
    ],
    ids=["plugin", "subclass", "callback"],
)
@pytest.mark.parametrize("through", ["{}", "FACTOR", "factor()"])
def test_a_notebooks_class_counts_by_its_code(monkeypatch, template, settings, through):
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))

    def run(factor, blank_lines=0):
        cell = f"FACTOR = {factor}\ndef factor():\n    return FACTOR\n" * (through != "{}")
        cell += "\n" * blank_lines + template.format(through.format(factor))
        exec(compile(cell, f"<cell {blank_lines}>", "exec"), vars(notebook))
        return fit(Experiment(["--config=small.yaml", "--run_dir=out"], overrides=settings(vars(notebook))))

    assert not run(0.5).already_finished
    assert run(0.5, blank_lines=3).already_finished
    with pytest.raises(ConfigError, match="has changed"):
        run(0.7)


class Watcher(Callback):
    role = Role.SHOWN


def test_a_callback_is_part_of_the_experiment_unless_it_only_watches(lightning):
    code(CALLBACK)("here", 0)
    flags = ["fit", "--config=small.yaml", "--run_dir=out"]
    lightning(*flags)
    for callback in (f"{__name__}.Watcher", "LearningRateMonitor"):
        lightning(*flags, f"--trainer.callbacks+={callback}")
    assert "callbacks" in lightning(*flags, "--trainer.callbacks+=here_code.Shrink", status=2).err


def test_a_helper_that_a_function_imports_is_loaded_again_after_an_edit(lightning):
    sys.path.insert(0, str(Path("here").resolve()))
    Path("here/here_code.py").write_text(
        CALLBACK.replace("*_):", "*_):\n        from there_code import FACTOR").format("FACTOR")
    )
    flags = ["fit", "--config=small.yaml", "--trainer.callbacks+=here_code.Shrink"]
    for factor in (0.5, 0.7):
        Path("here/there_code.py").write_text(f"FACTOR = {factor}")
        importlib.invalidate_caches()
        lightning(*flags, f"--run_dir={factor}")
    assert summary("0.5")["val_loss"] != summary("0.7")["val_loss"]
    assert "has changed" in lightning(*flags, "--run_dir=0.5", status=2).err
