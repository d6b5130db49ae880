"""The families beyond Llama's, against transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from attention import ConfigError
from decoder.generation.scoring import score
from decoder.huggingface import weights
from lightning_modules.inference.export import export_model
from lightning_modules.models import open_model
from tests.models import random_ids, randomize
from tests.pretrained import FAMILIES, save_pretrained
from tests.runs import summary

every_family = pytest.mark.parametrize("case", FAMILIES)


def assert_same_logits(folder, reference):
    decoder, ids = open_model(folder).load(), random_ids(2, 12)
    with torch.no_grad():
        expected, cache = reference(ids).logits, decoder.new_cache(12)
        assert_close(decoder(ids), expected, atol=5e-5, rtol=0)
        steps = [decoder(part, cache=cache) for part in ids.split([7, 1, 1, 3], dim=1)]
        assert_close(torch.cat(steps, dim=1), expected, atol=5e-5, rtol=0)


@every_family
def test_logits_and_exports_are_those_of_transformers(tmp_path, case):
    reference = save_pretrained(tmp_path / "model", case)
    assert_same_logits(tmp_path / "model", reference)

    assert "auto_map" not in export_model(tmp_path / "model", tmp_path / "out")
    exported = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", attn_implementation="eager"
    )
    assert type(exported) is type(reference)
    assert_same_logits(tmp_path / "model", exported)
    assert_same_logits(tmp_path / "out", reference)


@pytest.mark.parametrize("case", ["gemma2", "gpt2"])
def test_losses_and_gradients_are_those_of_transformers(tmp_path, case):
    reference, ids = save_pretrained(tmp_path, case), random_ids(2, 9)
    decoder, expected = open_model(tmp_path).load(), reference(ids, labels=ids).loss * 16
    loss = decoder.loss(ids[:, :-1], ids[:, 1:])
    assert_close(loss, expected)
    tables = zip((loss, expected), (decoder.embedding, reference.get_input_embeddings()), strict=True)
    assert_close(*(torch.autograd.grad(one, table.weight) for one, table in tables), atol=2e-4, rtol=1e-4)
    scored = score(decoder, ids[:, :1].tolist(), ids[:, 1:].tolist())
    assert sum(one.nats for one in scored) == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("case", "without", "settings"),
    [
        ("gpt_neox", ["rope_parameters"], {"rotary_pct": 0.5, "rotary_emb_base": 50}),
        ("smollm3", ["no_rope_layers", "layer_types"], {}),
        ("gemma2", ["layer_types", "hidden_activation", "tie_word_embeddings"], {"hidden_act": "gelu"}),
        (
            "gemma3_text",
            ["rope_parameters", "layer_types"],
            {"rope_local_base_freq": 20, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
            | {"sliding_window_pattern": 2},
        ),
    ],
)
def test_configs_in_their_older_form(tmp_path, edit, case, without, settings):
    save_pretrained(folder := tmp_path / "model", case)
    edit(without=without, **settings)
    assert_same_logits(
        folder, transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    )


def test_the_text_model_of_a_gemma_3_that_sees_images(tmp_path):
    text = save_pretrained(tmp_path, "gemma3_text").config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 8, "patch_size": 4}, mm_tokens_per_image=4
    )
    reference = randomize(transformers.Gemma3ForConditionalGeneration(config)).eval()
    reference.save_pretrained(tmp_path)
    assert_same_logits(tmp_path, reference)


@pytest.mark.parametrize("tied", [False, True])
def test_the_text_model_of_a_qwen3_5_that_sees_images(tmp_path, tied):
    rope = {"rope_type": "default", "rope_theta": 90.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    options = {
        "layer_types": None,
        "num_hidden_layers": 4,
        "rope_parameters": rope | {"partial_rotary_factor": 0.5},
    }
    text = save_pretrained(tmp_path, "qwen3_5_text", **options).config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=tied)
    reference = randomize(transformers.Qwen3_5ForConditionalGeneration(config)).eval()
    reference.save_pretrained(tmp_path)
    assert_same_logits(tmp_path, reference)
    assert open_model(tmp_path).architecture.attention.name == "3xgated_deltanet+gated"


def test_learned_positions_limit_the_context(lightning, tmp_path, tiny):
    save_pretrained(tmp_path / "model", "gpt2")
    with pytest.raises(ConfigError, match="learned 40 positions"):
        open_model("model").load()(random_ids(1, 41))
    assert "learned 40" in lightning("generate", "model", "--max_new_tokens=41", status=2).err
    lightning("generate", "model", "--max_new_tokens=40")
    assert (
        "learned 40"
        in lightning("validate", "--model.pretrained=model", *tiny[:2], "--data.context=48", status=2).err
    )


def test_weights_load_and_export_in_the_type_asked_for(lightning, tmp_path, tiny, monkeypatch):
    reference = save_pretrained(tmp_path / "model", "llama_biases")
    monkeypatch.setattr(weights, "SHARD_BYTES", 20_000)
    lightning("export", "model", "--dtype=bfloat16", "--out=half")
    assert json.loads((tmp_path / "half/config.json").read_text())["dtype"] == "bfloat16"
    assert len(list(tmp_path.glob("half/*.safetensors"))) > 2
    half = transformers.AutoModelForCausalLM.from_pretrained("half", dtype="auto")
    assert_close(half.state_dict(), reference.bfloat16().state_dict(), atol=0, rtol=0)

    stored = open_model("half")
    assert [stored.dtype_for(None, device) for device in ("cpu", "cuda")] == [torch.float32, torch.bfloat16]
    assert {p.dtype for p in stored.load(dtype="stored").parameters()} == {torch.bfloat16}
    for name in ("float32", "bfloat16"):
        flags = ["--model.pretrained=half", *tiny[:2], "--data.context=16", "--wandb=false"]
        lightning("validate", *flags, f"--dtype={name}", f"--run_dir={name}")
    assert summary("bfloat16")["precision"] == "bf16-true"
    assert 0 < abs(summary("bfloat16")["val_loss"] - summary("float32")["val_loss"]) < 0.05
    lightning(
        "evaluate",
        "half",
        "--tasks=position",
        f"--text={tiny[1].partition('=')[2]}",
        "--dtype=stored",
        "--run_dir=e",
    )
    assert summary("e")["dtypes"] == {"half": "bfloat16"}
    assert lightning("generate", "half", "--dtype=float16", "--max_new_tokens=3").out.strip()
    assert "trainer.precision" in lightning("fit", *tiny, "--dtype=bfloat16", status=2).err


def test_masks_that_older_files_hold_are_passed_over(tmp_path):
    reference, file = save_pretrained(tmp_path, "gpt_neox"), tmp_path / "model.safetensors"
    masks = {f"gpt_neox.layers.0.attention.{name}": torch.ones(1) for name in ("bias", "masked_bias")}
    save_file(load_file(file) | masks, file)
    assert_same_logits(tmp_path, reference)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "share"), [("openai-community/gpt2", 0), ("EleutherAI/pythia-70m", 2e-5)])
@torch.no_grad()
def test_real_weights(name, share):
    """Pythia's logits lie near 1,000, where a step of fp32 is already 1e-4."""
    stored, text = open_model(name), "The capital of France is Paris, and that of  Italy is"
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    assert [*stored.tokenizer.prefix_ids, *stored.tokenizer.encode(text)] == ids[0].tolist()
    decoder, expected = stored.load(), reference(ids).logits
    assert_close(decoder(ids), expected, atol=1e-3, rtol=share)
    decoder(ids[:, :-1], cache=(cache := decoder.new_cache(20)))
    assert_close(decoder(ids[:, -1:], cache=cache), expected[:, -1:], atol=1e-3, rtol=share)
