"""Settings that name classes, and the arguments of a user's own."""

from pathlib import Path
from typing import Any

import numpy as np
import pytest
import yaml
from torch import nn

from lightning_modules import LanguageModel
from lightning_modules.experiment import Experiment
from tests.runs import relabel_as_format_1

SGD = {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.1, "momentum": 0.9}}


class Own(LanguageModel):
    def __init__(
        self,
        *args,
        weights: dict[str, float] | None = None,
        files: list[Path] | None = None,
        file: Path | None = None,
        anything: Any = None,
        activation: nn.Module | None = None,
        **kwargs,
    ):
        super().__init__(*args, **kwargs)
        self.given = (weights, files, file, anything, activation.negative_slope)


class Demanding(LanguageModel):
    def __init__(self, weight: float, **kwargs):
        super().__init__(**kwargs)


OWN = [f"--model={__name__}.Own", "--model.weights={a: 1}", "--model.files=[a, b]", "--model.file=c"]
OWN += [
    "--model.anything={a: {b: 1}}",
    "--model.activation=torch.nn.LeakyReLU",
    "--model.activation.negative_slope=0.3",
]


@pytest.mark.parametrize(
    "later",
    [{"class_path": "SGD", "init_args": {"lr": 0.5}}, {"init_args": {"lr": 0.5}}, {"lr": 0.5}],
)
def test_a_later_config_refines_a_class(tmp_path, later):
    for name, optimizer in (("a", SGD), ("b", later)):
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump({"optimizer": optimizer}))
    flags = [f"--config={tmp_path / name}.yaml" for name in "ab"]
    for more in ([], ["--optimizer=SGD"]):
        found = Experiment([*flags, *more]).config["optimizer"]["init_args"]
        assert (found["lr"], found["momentum"]) == (0.5, 0.9)
    assert Experiment([*flags, "--optimizer=null"]).config["optimizer"] is None


def test_arguments_get_their_types_from_flags_and_from_a_runs_config(lightning, tiny):
    lightning("fit", *tiny, *OWN, "--run_dir=run")
    for flags in (OWN, ["--config=run/config.yaml"]):
        given = Experiment(flags).model.given
        assert given == ({"a": 1.0}, [Path("a"), Path("b")], Path("c"), {"a": {"b": 1}}, 0.3)


def test_a_run_of_format_1_with_such_arguments_continues(lightning, tiny):
    lightning("fit", *tiny, *OWN, "--run_dir=run")
    relabel_as_format_1("run")
    Path("run/summary.json").unlink()
    assert "weights" in lightning("fit", *tiny, *OWN, "--model.weights={a: 2}", "--run_dir=run", status=2).err
    assert "Resuming" in lightning("fit", *tiny, *OWN, "--trainer.max_steps=8", "--run_dir=run").err


def test_numpys_numbers_and_leading_zeros_are_numbers():
    config = Experiment(
        ["--model.shape.layers=010"], overrides={"model.optimizer.lr": np.float64(0.01)}
    ).config
    assert (config["model.shape.layers"], repr(config["model.optimizer.lr"])) == (10, "0.01")


def test_an_argument_without_a_default_is_named(lightning):
    assert "weight" in lightning("fit", f"--model={__name__}.Demanding", status=2).err
