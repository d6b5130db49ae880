"""Each setting is changed in turn. Either the record changes, or the result does not."""

from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
import torch

from attention import ConfigError
from attention.kernels import BACKENDS
from datamodules import DataError, Tokenizer
from datamodules.roles import Role, Shown
from lightning_modules import LanguageModel
from lightning_modules.experiment import Experiment, fit
from lightning_modules.experiment.recording import record_without_inputs
from lightning_modules.records.record import Record
from lightning_modules.settings.config import role_of
from tests.questions import facts, write_jsonl
from tests.runs import ROOT, stories

pytestmark = pytest.mark.slow

SHORT = [
    "--trainer.accelerator=cpu",
    "--trainer.max_steps=3",
    "--model.schedule.warmup_steps=1",
    "--wandb=false",
]
SHORT += ["--data.batch_size=4", "--sample_tokens=0"]
SMALL = ["--model.shape.layers=2", "--model.shape.width=16", "--model.shape.heads=2"]
TEXT = ["--data.source=train.txt", "--data.context=16"]
BASES = {
    "text": ("fit", [*SMALL, *TEXT, "--data.vocab_size=280"]),
    "conversion": (
        "convert",
        ["--model.source=base", "--model.attention=mqa", "--model.calibration_tokens=1024"],
    ),
    "questions": (
        "fit",
        [
            "--config=qa/questions",
            "--model.pretrained=base",
            "--data.source=q.jsonl",
            "--model.max_new_tokens=2",
        ],
    ),
    "recall": ("fit", ["--config=recall/mqar", *SMALL, "--data.pairs=2", "--data.validation_size=8"]),
}
# A setting that takes text gets each of these that it accepts.
WORDS = [
    "other.txt",
    "base",
    "other",
    "other.jsonl",
    "mine=q.jsonl",
    "tokenizer.json",
    "simple",
    "00:01:00:00",
    "auto",
]
WORDS += [*BACKENDS, str(ROOT / "examples/latent.py")]
# Another value starts processes, and `distributed/` compares those with one.
SEVERAL_PROCESSES = ("trainer.devices", "trainer.num_nodes", "trainer.strategy")
# Another value needs a hub, or is refused beside a stored model or a log.
NO_OTHER_VALUE = {"data.revision", "data.tokenizer", "trainer.barebones"}


def other_values(value, kinds):
    for kind in kinds:
        if get_origin(kind) is Literal:
            yield from get_args(kind)
        elif kind is bool:
            yield from (True, False)
        elif kind is int:
            yield from (2, 3, 8, 1024)
        elif kind is float:
            yield 0.25 if value == 0.5 else 0.5
        elif kind is str:
            yield from WORDS
        elif get_origin(kind) in (list, tuple) and str not in kinds:
            inner = other_values(None, [get_args(kind)[0]])
            yield from ([one] * len(value if get_origin(kind) is tuple and value else [0]) for one in inner)


class Trial:
    def __init__(self, command, flags):
        self.command, self.flags, self.folders = command, [*flags, *SHORT], count()
        self.base = self.experiment({})
        self.planned = record_without_inputs(self.base)
        self.record, self.weights = self.trained(self.base)

    def experiment(self, change):
        return Experiment(self.flags, self.command, {"run_dir": f"runs/{next(self.folders)}"} | change)

    def trained(self, experiment):
        summary = fit(experiment).summary
        return Record(**summary["record"]), experiment.model.state_dict() | {
            "loss": torch.tensor(summary["val_loss"])
        }

    def role(self, key):
        return role_of(key, self.base.config.model_class, self.base.config.data_class)

    def is_unseen(self, key, value):
        """Whether this changes the result and not the record."""
        experiment = self.experiment({key: value})
        if record_without_inputs(experiment).differences(self.planned):
            return False
        record, weights = self.trained(experiment)
        if record.differences(self.record):
            return False
        rounding = 1e-3 if self.role(key) is Role.ROUNDING else 0
        return weights.keys() != self.weights.keys() or not all(
            torch.allclose(one, self.weights[name], rtol=0, atol=rounding) for name, one in weights.items()
        )

    def verdicts(self, key):
        """For up to two other values that the setting accepts."""
        config, found = self.base.config, []
        for value in other_values(config[key], config.parser.types.get(key, [str])):
            if value != config[key] and len(found) < 2:
                with suppress(ConfigError, DataError):
                    found.append(self.is_unseen(key, value))
        return found


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for seed, name in enumerate(("train.txt", "other.txt")):
        Path(name).write_text(stories(60, seed))
    for seed, name in enumerate(("q.jsonl", "other.jsonl")):
        write_jsonl(name, facts(24, seed))
    Tokenizer.train([stories(20, seed=3)], 270).backend.save("tokenizer.json")
    for seed, name in enumerate(("base", "other")):
        flags = [*BASES["text"][1], *SHORT, "--data.context=64", f"--seed_everything={seed}"]
        fit(Experiment([*flags, f"--run_dir={name}"]))


@pytest.mark.parametrize("base", BASES)
def test_no_setting_changes_the_result_and_not_the_record(inputs, base):
    trial = Trial(*BASES[base])
    keys = [key for key in trial.base.config.explicit if key not in SEVERAL_PROCESSES]
    if base != "text":  # The others are the same code.
        shared = Experiment(BASES["text"][1]).config.explicit
        keys = [key for key in keys if key.startswith("data.") or key not in shared]
    verdicts = {key: trial.verdicts(key) for key in keys}
    assert [key for key, found in verdicts.items() if any(found)] == []
    # A setting that took no other value is safe only if the record holds it as it is.
    untried = {key for key, found in verdicts.items() if not found} - trial.record.settings.keys()
    assert untried <= NO_OTHER_VALUE, sorted(untried)


class Careless(LanguageModel):
    def __init__(self, *args, shown: Shown[float] = 0.0, undeclared: float = 0.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.penalty = shown + undeclared

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.penalty * self.decoder.embedding.weight.sum()


def test_a_wrong_role_is_found_and_a_forgotten_one_is_safe(inputs):
    trial = Trial("fit", [*BASES["text"][1], f"--model={__name__}.Careless"])
    assert trial.verdicts("model.shown") == [True]
    assert trial.verdicts("model.undeclared") == [False]
