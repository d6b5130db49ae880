"""What a model says about itself, through fine-tuning and export, and tokenizers of another size."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from lightning_modules.models import open_model
from tests.models import random_ids

TEMPLATES = [{"name": name, "template": name + "{{ messages[0].content }}"} for name in ("default", "rag")]


@pytest.fixture
def flags(tiny):
    kept = [flag for flag in tiny if not flag.startswith(("--model.shape", "--data.vocab_size"))]
    return [*kept, "--config=qa/finetune", "--trainer.max_steps=2", "--sample_tokens=0"]


def test_settings_survive_two_fine_tunings_and_an_export(saved, edit, lightning, flags, tmp_path):
    source = tmp_path / "model"
    saved("mistral", sliding_window=None, max_position_embeddings=777, bos_token_id=3, pad_token_id=4)
    edit(attention_dropout=0.1, licence="ours")
    edit("generation_config.json", do_sample=True, temperature=0.6, eos_token_id=[0, 7])
    tokens = {"bos_token": "#", "eos_token": "<|endoftext|>", "pad_token": "$", "unk_token": "%"}
    edit(
        "tokenizer_config.json", **tokens, model_max_length=555, padding_side="right", chat_template=TEMPLATES
    )
    edit("special_tokens_map.json", sep_token="&")
    lightning("fit", *flags, f"--model.pretrained={source}", "--run_dir=first")
    lightning("fit", *flags, "--model.pretrained=first", "--run_dir=second")
    lightning("export", "second", "--out=out")

    before, after = (AutoConfig.from_pretrained(folder).to_dict() for folder in (source, "out"))
    assert {key for key in before if before[key] != after[key]} == {"_name_or_path"}
    assert GenerationConfig.from_pretrained("out") == GenerationConfig.from_pretrained(source)
    before, after = (AutoTokenizer.from_pretrained(folder) for folder in (source, "out"))
    for name in ("special_tokens_map", "model_max_length", "padding_side", "chat_template"):
        assert getattr(after, name) == getattr(before, name)
    ids = random_ids(1, 6)
    expected = open_model("second").load()(ids)
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained("out")(ids).logits, expected, atol=5e-5, rtol=0
    )


def test_a_changed_setting_is_not_undone_by_the_source(saved, lightning, flags, tmp_path):
    saved()
    changed = ["--model.shape.rope_theta=50", "--model.window=3"]
    lightning("fit", *flags, f"--model.pretrained={tmp_path / 'model'}", *changed, "--run_dir=run")
    lightning("export", "run", "--out=out")
    config = AutoConfig.from_pretrained("out")
    assert (config.rope_parameters["rope_theta"], config.sliding_window) == (50, 3)


@pytest.mark.parametrize("rows", [300, 320], ids=["larger", "smaller"])
def test_a_tokenizer_of_another_size_works_as_in_transformers(
    saved, tokenizer, lightning, flags, tmp_path, rows
):
    saved(vocab_size=rows)
    backend = type(tokenizer.backend).from_str(tokenizer.backend.to_str())
    backend.add_tokens([f"<added{number}>" for number in range(301 - len(tokenizer))])
    backend.save(str(tmp_path / "model/tokenizer.json"))
    last, model = backend.id_to_token(300), f"--model.pretrained={tmp_path / 'model'}"
    lightning("fit", *flags, model, "--run_dir=run")
    lightning("generate", "run", "--prompt=the", "--temperature=9")
    lightning("export", "run", "--out=out")
    assert json.loads(Path("out/config.json").read_text())["vocab_size"] == rows

    Path("odd.txt").write_text(f"the cat {last}")
    for command in (
        ["generate", "run", f"--prompt={last}"],
        ["validate", *flags, model, "--data.validation=odd.txt"],
    ):
        refused = rows == 300
        assert (f"{last}' (id 300)" in lightning(*command, status=2 * refused).err) == refused
