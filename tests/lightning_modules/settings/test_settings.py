import random
from pathlib import Path

import pytest
import yaml

from attention import ConfigError
from lightning_modules.experiment import Experiment
from lightning_modules.settings.assignments import assignments_of
from lightning_modules.settings.config_files import parse_yaml
from lightning_modules.settings.plain import flatten


def attention_of(*flags):
    return Experiment(flags).settings["model"]["attention"]


@pytest.mark.parametrize(
    "text",
    [
        "model: {attention: {rank: 4, name: LRKV}}",
        "model: {attention: {class_path: lr-kv, init_args: {rank: 4}}}",
        "model.attention.rank: 4\nmodel.attention: lrkv",
        "model: {class_path: LanguageModel, init_args: {attention: lrkv, attention.rank: 4}}",
    ],
)
def test_every_spelling_gives_the_same_attention(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    expected = {"name": "lrkv", "rank": 4, "rope": "full", "qk_norm": False, "rope_fraction": 1}
    assert attention_of("-c", str(tmp_path / "c.yaml")) == expected


def test_switching_attention_discards_the_earlier_arguments():
    first = ["--model.attention=mla", "--model.attention.kv_rank=8"]
    assert attention_of(*first, "--model.attention=eg_mla")["kv_rank"] == 128 // 4
    assert attention_of(*first, "--model.attention=MLA")["kv_rank"] == 8
    assert attention_of(*first, "--model.attention.rank=2", "--model.attention", "lrkv")["rank"] == 2
    assert attention_of("--model.attention.qk_norm=true", "--model.attention=mqa")["qk_norm"] is True


def test_later_settings_win_and_others_stay(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "model: {shape: {layers: 3}, optimizer: {lr: 3e-4}}\ndata: {context: 32}"
    )
    flags = ["--model.shape.width=64", "--config=quickstart", f"--config={tmp_path / 'c.yaml'}"]
    found = flatten(Experiment([*flags, "--data.batch_size", "2", "--model.optimizer=adamw"]).settings)
    expected = {
        "model.shape.width": 64,
        "model.shape.layers": 3,
        "model.optimizer.lr": 3e-4,
        "model.optimizer.name": "adamw",
        "data.context": 32,
        "data.batch_size": 2,
        "trainer.val_check_interval": 100,
    }
    assert {key: found[key] for key in expected} == expected


def test_any_mix_of_nested_and_dotted_keys_reads_alike():
    generator = random.Random(0)
    flat = {
        "model.shape.layers": 2,
        "model.shape.width": 8,
        "model.kernel": "sdpa",
        "data.source": ["a", "b"],
    }
    for _ in range(50):
        config = {}
        for key, value in flat.items():
            first, *rest = key.split(".")
            *parents, leaf = "".join([first, *(generator.choice("./") + part for part in rest)]).split("/")
            level = config
            for parent in parents:
                level = level.setdefault(parent, {})
            level[leaf] = value
        read = assignments_of(parse_yaml(yaml.safe_dump(config), "test"), "test")
        assert {one.key: one.value for one in read} == flat


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_alike(tmp_path, encoding):
    (tmp_path / "c.yaml").write_bytes("model:\r\n  attention: mqa\r\n".encode(encoding))
    assert attention_of(f"--config={tmp_path / 'c.yaml'}")["name"] == "mqa"


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("data:\n  context: 8\n  context: 9\n", "line 3: the key 'context' appears twice"),
        ("data: {context: 8}\ndata.context: 9\n", "data.context is set twice"),
        ("model: {shape: {layrs: 2}}", "Did you mean model.shape.layers"),
        ("trainer: {max_steps: many}", "trainer.max_steps"),
        ("data: [", "line 1"),
        ("", "is empty"),
        ("- a list", "key: value"),
        ("a: " + "[" * 5000, "nested more than 32"),
        ("a: &a [*a]", "nested more than 32"),
        (ALIAS_BOMB, "more than 100,000 values"),
        ("#" * 2**21, "larger than a config may be"),
        ("a: \x00", "not YAML text"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_config_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        Experiment([f"--config={tmp_path / 'c.yaml'}"])


def test_a_users_file_wins_over_a_packaged_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("attention").mkdir()
    Path("attention/mla.yaml").write_text("model: {attention: mqa}")
    assert attention_of("--config=attention/mla.yaml")["name"] == "mqa"
    assert attention_of("--config=attention/mla")["name"] == "mla"


def test_help_gives_the_trainers_flags_as_they_work_here(lightning):
    text = " ".join(lightning("fit", "--help").out.split())
    assert text.startswith("usage: lightning fit [--config NAME_OR_FILE] [--key=value ...] Flags and")
    assert "VAL_CHECK_INTERVAL Optimizer steps between validations." in text
    assert "MAX_EPOCHS Does not apply" in text
    trainers = text[text.index("--trainer.accelerator") :]
    assert not any(noise in trainers for noise in ("Default: ", "`", ":class:"))
