"""Each command refuses a plugin that fails a check which its result depends on, or marks that result."""

import csv
import json
from pathlib import Path

import pytest

from attention import ConfigError
from decoder.check import gate
from lightning_modules import load_model
from lightning_modules.experiment import Experiment, evaluate, fit
from tests.runs import metrics, summary

pytestmark = pytest.mark.slow

PLUGINS = """
from torch.nn import functional
from attention import register
from attention.variants.gqa import MultiHeadAttention

@register("ahead")
class Ahead(MultiHeadAttention):
    def memory(self, x, tokens):
        return super().memory(x + x.roll(-1, 1), tokens)

@register("miscached")
class Miscached(MultiHeadAttention):
    def query(self, x, tokens):
        return super().query(x + tokens.shift(x), tokens)

@register("only_decoding")
class OnlyDecoding(MultiHeadAttention):
    def decode(self, query, memory, tokens, kernel):
        return super().decode(2 * query, memory, tokens, kernel)

@register("dropping")
class Dropping(MultiHeadAttention):
    def output(self, heads, x):
        return super().output(functional.dropout(heads, 0.3, self.training), x)
"""
PLUGIN = "--plugin=mine.py"


@pytest.fixture
def flags(lightning, tiny):
    Path("mine.py").write_text(PLUGINS)
    Path("questions.jsonl").write_text('{"question": "who", "answer": "the cat"}\n')
    return [*tiny, PLUGIN, "--trainer.max_steps=2"]


def test_a_leak_is_refused_and_a_skipped_check_stays_marked(lightning, flags):
    flags += ["--model.attention=ahead", "--run_dir=run"]
    (line,) = lightning("fit", *flags, status=2).err.splitlines()
    assert all(words in line for words in ("long_causal", "over time", "--skip_check"))
    for command, work in (("fit", fit), ("validate", evaluate)):
        with pytest.raises(ConfigError, match="long_causal"):
            work(Experiment(flags, command))
    assert not Path("run").exists()

    assert "unchecked" in lightning("fit", "--skip_check", *flags).out
    assert summary("run")["check_skipped"]
    assert load_model("run")[0].architecture.attention.name == "ahead"
    for command in (["diversity", "run"], ["pathways", "run"], ["validate", "--run_dir=run"]):
        assert "long_causal" in lightning(*command, PLUGIN, status=2).err
    lightning("export", "run", PLUGIN, "--out=out", "--skip_check")
    assert json.loads(Path("out/config.json").read_text())["attnlab"]["check_skipped"]


def test_a_mechanism_that_would_not_be_trained_is_refused(lightning, flags):
    flags += ["--model.attention=only_decoding", "--sample_tokens=0"]
    assert "belongs in `attend`" in lightning("fit", *flags, status=2).err


def test_a_broken_cache_stops_only_what_generates(lightning, flags):
    flags += ["--model.attention=miscached"]
    assert "writes no samples" in lightning("fit", *flags, "--run_dir=run").err
    assert (summary("run")["samples"], summary("run")["check_skipped"]) == ([], False)
    questions = ["--config=qa/questions", "--data.source=questions.jsonl", "--model.max_new_tokens=2"]
    for command in (
        ["generate", "run", PLUGIN],
        ["export", "run", PLUGIN, "--out=out"],
        ["test", *questions, PLUGIN, "--model.pretrained=run"],
        ["fit", *flags, "--qa=mine=questions.jsonl"],
    ):
        assert "fails the check lookback" in lightning(*command, status=2).err
    assert not Path("out").exists()
    assert "unchecked" in lightning("generate", "run", PLUGIN, "--skip_check", "--max_new_tokens=2").err


def test_checks_change_no_loss_and_the_mark_outlives_the_flag(lightning, flags):
    flags += ["--model.attention=dropping"]
    lightning("fit", *flags, "--run_dir=checked")
    lightning("fit", *flags, "--run_dir=run", "--skip_check")
    checked, skipped = ([row.get("train_loss") for row in metrics(name)] for name in ("checked", "run"))
    assert checked == skipped
    assert summary("checked")["val_loss"] == summary("run")["val_loss"]
    lightning("fit", *flags, "--run_dir=run", "--trainer.max_steps=3")
    lightning("validate", PLUGIN, "--run_dir=run", "--wandb=false")
    assert summary("run")["check_skipped"]
    assert summary("run/validate")["check_skipped"]


@pytest.mark.usefixtures("unrendered")
def test_a_sweep_checks_before_its_first_run_and_marks_its_report(lightning, flags):
    Path("sweep.yaml").write_text(
        "baseline: mha\nseeds: [0]\narms: {mha: {}, ahead: {model.attention: ahead}}"
    )
    sweep = ["sweep", "--config=sweep.yaml", "--run_dir=out", *flags]
    for more in ([], ["--dry_run"]):
        assert "Arm ahead: The attention ahead fails" in lightning(*sweep, *more, status=2).err
    assert not Path("out").exists()
    lightning(*sweep, "--skip_check")
    assert [point["check_skipped"] for point in summary("out")["points"]] == [False, True]
    with Path("out/results.csv").open() as file:
        assert [row["check_skipped"] for row in csv.DictReader(file)] == ["False", "True"]
    assert (
        "ahead: This rests on a plugin that --skip_check left unchecked"
        in Path("out/report.html").read_text()
    )


@pytest.mark.usefixtures("unrendered")
def test_a_sweeps_runs_repeat_no_check_and_the_flag_names_no_other_run(lightning, flags, monkeypatch):
    class Forgetful(dict):  # As the cache is to a run in a process of its own.
        def __contains__(self, key):
            asked.append(key)
            return False

    asked = []
    monkeypatch.setattr(gate, "_faults", Forgetful())
    Path("sweep.yaml").write_text(
        "baseline: dropping\nseeds: [0, 1]\narms: {dropping: {model.attention: dropping}}"
    )
    sweep = ["sweep", "--config=sweep.yaml", "--run_dir=out", *flags, "--sample_tokens=0"]
    lightning(*sweep)
    assert len(asked) == 1
    assert "of which 0 are still to do" in lightning(*sweep, "--skip_check").err


def test_check_takes_a_runs_settings(lightning, flags):
    Path("run.yaml").write_text("model: {attention: ahead, window: 5}\ntrainer: {precision: 32}")
    found = lightning("check", "--config=run.yaml", *flags, "--json", status=1).out
    (report,) = json.loads(found)["reports"]
    assert (report["attention"]["name"], report["shape"]["width"]) == ("ahead", 32)
    assert report["conditions"] == {"context": 16, "precision": "32"}
