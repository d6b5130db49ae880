"""What was given, what a stored model says, and the defaults, resolved into one config."""

import random
from pathlib import Path

import pytest
import torch
import yaml

from attention import ConfigError, Recipe, available
from attention.plugins.recipe import parameters_of
from attention.plugins.registry import resolve
from decoder import Architecture, Decoder, Shape
from decoder.description import weight_shapes
from lightning_modules import LanguageModel
from lightning_modules.experiment import Experiment, fit
from lightning_modules.models import open_model
from lightning_modules.settings.config_files import dump_yaml
from studies.sweep.file import read_sweep
from studies.sweep.planning import make_plan
from tests.runs import checkpoint, summary

AWKWARD = [
    "1e3",
    "007",
    "a #1.txt",
    "#1",
    "~",
    "no",
    "a: b",
    "{x}",
    "[ab]*.txt",
    "Hello 😀",
    " a\n",
    "'",
    "a\x85b",
]


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored") / "run"
    fit(Experiment([*tiny, "--model.attention=lrkv", "--model.window=8", f"--run_dir={folder}"]))
    return str(folder)


def reloaded(experiment, folder, *flags):
    (folder / "config.yaml").write_text(dump_yaml(experiment.settings))
    return Experiment([f"--config={folder / 'config.yaml'}", *flags]).config


def test_any_text_survives_a_flag_a_config_and_a_reload(tmp_path):
    generator = random.Random(0)
    made_up = ["x" + "".join(generator.choices("ab1e.#:~'\"\\ \n,[]{}😀é\u2028", k=6)) for _ in range(4)]
    for text in AWKWARD + made_up:
        flags = [
            f"--run_dir={text}",
            f"--data.source=x{text}",
            "--data.validation",
            text,
            f"--sample_prompts+={text}",
        ]
        expected = {"run_dir": text, "data.validation": text, "sample_prompts": ["", text]}
        experiment = Experiment(flags)
        for config in (experiment.config, reloaded(experiment, tmp_path)):
            assert {key: config[key] for key in expected} == expected


def test_null_and_lists_are_syntax_in_a_flag_and_text_in_a_string():
    config = Experiment(["--wandb_group=null", "--data.source=[a.txt, 1e3]"]).config
    assert (config["wandb_group"], config["data.source"]) == (None, ["a.txt", "1e3"])
    config = Experiment(overrides={"wandb_group": "null", "data.source": "[a]"}).config
    assert (config["wandb_group"], config["data.source"]) == ("null", "[a]")


@pytest.mark.parametrize("text", ["a #1.txt", "1e3", "[ab]*.txt"])
def test_a_sweep_reads_a_flag_as_fit_does(tmp_path, text):
    (tmp_path / "s.yaml").write_text("baseline: a\narms: {a: {}}")
    flags = [f"--data.source={text}", "--trainer.max_steps=1e3", "--model.shape.layers=[1, 2]"]
    points = make_plan(read_sweep(str(tmp_path / "s.yaml"), flags), None).points
    assert [point.settings["model"]["shape"]["layers"] for point in points] == [1, 2]
    assert (points[0].settings["data"]["source"], points[0].settings["trainer"]["max_steps"]) == (text, 1000)
    with pytest.raises(ConfigError, match="is empty"):
        make_plan(read_sweep(str(tmp_path / "s.yaml"), ["--data.source="]), None)


def test_a_whole_number_may_have_an_exponent():
    given = {"trainer.max_steps": 2e3, "trainer.val_check_interval": 1e3, "trainer.limit_val_batches": 1.0}
    config = Experiment(["--data.token_limit=1e3"], overrides=given).config
    found = [config[key] for key in ("data.token_limit", *given)]
    assert list(map(repr, found)) == ["1000", "2000", "1000", "1.0"]


def test_a_config_may_have_a_section_for_each_command(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "data.context: 8\nfit: {data.batch_size: 2}\nvalidate: {data.context: 9}"
    )
    for command, expected in (("fit", (8, 2)), ("describe", (8, 2)), ("validate", (9, 16))):
        config = Experiment([f"--config={tmp_path / 'c.yaml'}"], command).config
        assert (config["data.context"], config["data.batch_size"]) == expected


def test_nothing_that_is_read_from_a_config_changes_it():
    config = Experiment().config
    config["sample_prompts"].append("x")
    config.nested()["sample_prompts"].append("x")
    assert config["sample_prompts"] == [""]


def test_a_run_stores_the_values_that_rules_gave(run):
    stored = checkpoint(run)["attnlab"]
    for model in (
        stored["architecture"],
        stored["config"]["model"],
        yaml.safe_load(Path(run, "config.yaml").read_text())["model"],
    ):
        assert (model["shape"]["head_dim"], model["attention"]["rank"]) == (8, 2)
    assert stored["config"]["model"]["optimizer"]["lr"] == 0.015


@pytest.mark.parametrize("name", available())
def test_a_resolved_architecture_is_the_same_network_and_leaves_no_size_to_a_rule(name):
    architecture = Architecture(Recipe.parse(name), 50, Shape(layers=1))
    resolved = architecture.resolved()
    assert weight_shapes(resolved) == weight_shapes(architecture)
    # No q_rank means no bottleneck, and no softcap no cap, and no logit_scale the usual one.
    assert {key for key in parameters_of(resolve(name)[1]) if resolved.attention.arguments[key] is None} <= {
        "q_rank",
        "softcap",
        "logit_scale",
    }


def test_derived_values_follow_a_change_unless_they_were_edited(tmp_path):
    experiment = Experiment(["--model.attention=mla"])
    changes = ["--model.shape.width=256", "--model.optimizer=adamw"]
    assert (
        reloaded(experiment, tmp_path, *changes).nested()
        == Experiment(["--model.attention=mla", *changes]).settings
    )
    experiment.settings["model"]["shape"]["head_dim"] = 16
    assert reloaded(experiment, tmp_path, *changes)["model.shape.head_dim"] == 16


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"attention": "mha"}, 'model.attention` is "mha" as given, but "lrkv"'),
        ({"shape": Shape(layers=4)}, "model.shape.layers` is 4 as given, but 2"),
        ({"shape": {"heads": 2}}, "model.shape.heads` is 2"),
        ({"attention": {"rank": 4}}, "model.attention.rank` is 4 as given, but 2"),
        ({"layer_groups": {"size": 2}}, "layer_groups.size"),
    ],
)
def test_what_conflicts_with_trained_weights_is_refused(run, given, cause):
    with pytest.raises(ConfigError, match=cause):
        LanguageModel(pretrained=run, **given)


def test_settings_that_need_no_new_weights_may_change(lightning, run):
    model = LanguageModel("lrkv", Shape(layers=2, rope_factor=2.0), window=3, pretrained=run)
    model.configure_model()
    stored = open_model(run)
    settings = stored.architecture.to_dict()
    settings |= {"window": 3, "shape": settings["shape"] | {"rope_factor": 2.0}}
    expected = Decoder(Architecture.from_dict(settings))
    expected.load_state_dict(stored.weights())
    ids = torch.arange(12)[None]
    torch.testing.assert_close(model(ids), expected(ids))

    losses = {summary(run)["val_loss"]}
    for flag in ("--model.window=3", "--model.window=null", "--model.shape.rope_factor=2"):
        lightning("validate", f"--ckpt_path={run}", flag, "--wandb=false", "--run_dir=changed")
        losses.add(summary("changed")["val_loss"])
    assert len(losses) == 4


def test_a_models_digest_tells_permuted_weights_apart(run):
    stored = open_model(run)
    weights = dict(stored.weights())
    permuted = weights | {"embedding.weight": weights["embedding.weight"].flip(0)}
    other = type(stored)(stored.architecture, stored.tokenizer, stored.context, lambda: permuted)
    assert other.digest() != stored.digest() == open_model(run).digest()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--trainer.gradient_clip_val=-1", "--trainer.gradient_clip_val must be at least 0"),
        ("--trainer.max_epochs=0", "--trainer.max_epochs does not apply"),
        ("--trainer.limit_train_batches=0", "does not apply"),
        ("--trainer.limit_val_batches=-1", "at least 0"),
        ("--seed_everything=-1", "--seed_everything must be at least 0"),
        ("--seed_everything=4294967296", "must be below"),
        ("--model.optimizer.lr=.inf", "--model.optimizer.lr must be"),
        ("--model.shape.width=1048576", "GB of memory"),
        ("--data.token_limit=1.5", "data.token_limit"),
        ("--qa_limit=0", "--qa_limit must be at least 1"),
        ("--run_dir", "needs a value"),
        ("--run_dir=", "--run_dir is empty"),
        ("--lr_scheduler=StepLR", "required: step_size"),
    ],
)
def test_a_senseless_value_is_refused_in_one_line(lightning, tiny, flag, cause):
    (line,) = lightning("fit", *tiny, flag, status=2).err.splitlines()
    assert cause in line


def test_help_shows_the_arguments_of_a_class(lightning):
    assert "save_dir" in lightning("fit", "--trainer.logger.help=CSVLogger").out
