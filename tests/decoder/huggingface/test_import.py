"""Folders that transformers wrote, read into the decoder."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from attention import ConfigError
from lightning_modules.models import open_model
from tests.models import random_ids
from tests.runs import summary

LLAMA_3_2 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256, "rope_theta": 100.0}
WINDOWED = {"use_sliding_window": True, "sliding_window": 3}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def assert_same_logits(folder, reference):
    ids = random_ids(2, 12)
    assert_close(open_model(folder).load()(ids), reference(ids).logits, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("family", "options", "window"),
    [
        ("llama", {"num_key_value_heads": 4, "rms_norm_eps": 1e-2}, None),
        ("llama", {"tie_word_embeddings": True, "head_dim": 12, "shard": "20KB"}, None),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0}}, None),
        ("llama", {"rope_parameters": YARN}, None),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False}}, None),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 0.7}}, None),
        ("mistral", {"sliding_window": 3}, 3),
        ("mistral", {"sliding_window": None}, None),
        ("qwen2", {"sliding_window": 3, "max_window_layers": 0}, None),
        ("qwen2", WINDOWED | {"max_window_layers": 1}, [None, 3]),
        ("qwen3", WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}, [3, None]),
    ],
)
def test_each_family_gives_transformers_logits(saved, folder, family, options, window):
    assert_same_logits(folder, saved(family, **options))
    assert open_model(folder).architecture.window == window
    assert (folder / "model.safetensors.index.json").exists() == ("shard" in options)


@pytest.mark.parametrize("switched_on", [False, True])
def test_older_qwen_configs_list_no_layer_types(saved, edit, folder, switched_on):
    reference = saved("qwen2", use_sliding_window=switched_on, sliding_window=3, max_window_layers=1)
    edit(without=["layer_types"], sliding_window=3)
    assert_same_logits(folder, reference)


@pytest.mark.parametrize("older_form", [False, True])
@torch.no_grad()
def test_llama_3_scaling_matches_beyond_position_8192(saved, edit, folder, older_form):
    rope = LLAMA_3_2 | {"rope_theta": 500_000.0}
    reference = saved(head_dim=64, max_position_embeddings=131_072, rope_parameters=rope)
    if older_form:
        edit(without=["rope_parameters"], rope_scaling=LLAMA_3_2, rope_theta=500_000.0)
    ids, positions = random_ids(1, 40), 300 * torch.arange(40)[None]
    expected = reference(ids, torch.ones_like(ids), position_ids=positions).logits
    assert_close(open_model(folder).load()(ids, positions), expected, atol=1e-3, rtol=0)

    edit(rope_scaling=LLAMA_3_2 | {"factor": 8.0}, rope_theta=500_000.0)
    assert (open_model(folder).load()(ids, positions) - expected).abs().max() > 0.01


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "gemma"}, "model_type is 'gemma'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"auto_map": {"AutoModelForCausalLM": "a.B"}}, "its own code"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"attention_bias": True}, "8 missing, such as model.layers.0.self_attn"),
        ({"sliding_window": 4}, "sliding_window=4"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "RoPE scaling is 'dynamic'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "mscale": 2}}, "mscale=2"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "lacks 'factor'"),
        ({"hidden_size": "wide"}, "invalid value"),
        ({"num_hidden_layers": 3}, "9 missing, such as model.layers.2"),
        ({"num_hidden_layers": 1}, "9 unexpected, such as model.layers.1"),
        ({"intermediate_size": 64}, "6 of another shape"),
        ({"tie_word_embeddings": True}, "lm_head.weight of its own"),
        ({"attnlab": {"format": 99}}, "newer attnlab"),
    ],
)
def test_what_would_change_the_result_is_refused(saved, edit, folder, settings, cause):
    saved()
    edit(**settings)
    with pytest.raises(ConfigError, match=cause):
        open_model(folder)


def test_redundant_tensors_are_passed_over(saved, folder):
    reference = saved(tie_word_embeddings=True)
    weights = {name: tensor.clone() for name, tensor in reference.state_dict().items()}
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    save_file(weights, folder / "model.safetensors")
    assert_same_logits(folder, reference)


def test_unusable_files_are_named(saved, folder):
    saved()
    file = folder / "model.safetensors"
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ConfigError, match=r"no tokenizer\.json"):
        open_model(folder)
    save_file({name: t.to(torch.float8_e4m3fn) for name, t in load_file(file).items()}, file)
    with pytest.raises(ConfigError, match="quantised"):
        open_model(folder)
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(ConfigError, match="truncated"):
        open_model(folder)
    file.rename(folder / "pytorch_model.bin")
    with pytest.raises(ConfigError, match="no pickles"):
        open_model(folder)


def test_training_continues_from_a_folder(saved, folder, lightning, tiny):
    rope = LLAMA_3_2 | {"rope_theta": 100.0, "original_max_position_embeddings": 16}
    reference = saved("qwen2", rope_parameters=rope, max_window_layers=1, **WINDOWED)
    flags = [
        flag for flag in tiny if not flag.startswith(("--model.shape", "--model.init", "--data.vocab_size"))
    ]
    lightning("validate", *flags, f"--model.pretrained={folder}", "--run_dir=before")
    lightning("fit", *flags, f"--model.pretrained={folder}", "--run_dir=after")
    assert summary("after")["val_loss"] < summary("before")["val_loss"]

    start, end = open_model(folder), open_model("after")
    assert end.architecture == start.architecture
    assert end.tokenizer.to_dict() == start.tokenizer.to_dict()
    pair = (end.weights()["embedding.weight"].flatten(), reference.model.embed_tokens.weight.flatten())
    assert torch.cosine_similarity(*pair, dim=0) > 0.9


def test_a_tied_table_may_be_stored_as_the_head(saved, folder):
    reference = saved(tie_word_embeddings=True)
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, folder / "model.safetensors")
    assert_same_logits(folder, reference)
