"""Tiny random models of each Hugging Face family, written by transformers."""

from functools import cache

import transformers

from datamodules import Tokenizer
from tests.models import randomize
from tests.runs import stories

SIZES = {
    "vocab_size": 300,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 40,
    "bos_token_id": None,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48}
_GEMMA = _GROUPED | {"head_dim": 12, "sliding_window": 3, "query_pre_attn_scalar": 5}
_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0},
}
FAMILIES = {
    "llama": ("llama", _GROUPED),
    "llama_biases": ("llama", _GROUPED | {"attention_bias": True, "mlp_bias": True}),
    "qwen3": ("qwen3", _GROUPED | {"head_dim": 8}),
    "qwen3_5_text": (
        "qwen3_5_text",
        _GROUPED
        | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "linear_conv_kernel_dim": 3}
        | {"linear_key_head_dim": 6, "linear_value_head_dim": 10}
        | {"linear_num_key_heads": 3, "linear_num_value_heads": 6},
    ),
    "gpt2": ("gpt2", {}),
    "gpt2_scaled": (
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True, "n_inner": 40, "activation_function": "gelu"},
    ),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 48}),
    "gpt_neox_serial": (
        "gpt_neox",
        {"intermediate_size": 48, "use_parallel_residual": False, "attention_bias": False},
    ),
    "smollm3": (
        "smollm3",
        _GROUPED | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 3},
    ),
    "olmo2": ("olmo2", _GROUPED),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3_text": (
        "gemma3_text",
        _GEMMA | {"layer_types": ["full_attention", "sliding_attention"], "rope_parameters": _ROPES},
    ),
}


@cache
def _tokenizer():
    return Tokenizer.train([stories(20, seed=0), "1234 " * 50], 300)


def save_pretrained(folder, case="llama", **options):
    """Returns transformers' model."""
    family, own = FAMILIES[case]
    config = transformers.AutoConfig.for_model(family, **SIZES | own | options)
    model = randomize(
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    ).eval()
    model.save_pretrained(folder)
    _tokenizer().backend.save(str(folder / "tokenizer.json"))
    return model
