"""The families of Hugging Face models that attnlab reads: for each, a table of names and settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from attention.variants.gqa import LLAMA_NAMES

Config = Mapping[str, Any]

_LLAMA_PARTS = LLAMA_NAMES | {
    "embedding": "model.embed_tokens",
    "blocks": "model.layers",
    "norm": "model.norm",
    "head": "lm_head",
    "attention_norm": "input_layernorm",
    "attention": "self_attn",
    "output_bias": "self_attn.o_proj.bias",
    "ffn_norm": "post_attention_layernorm",
    "ffn": "mlp",
    "gate": "gate_proj",
    "up": "up_proj",
    "down": "down_proj",
}
_POST_NORMS = {
    "attention_post_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}


@dataclass(frozen=True)
class Family:
    """How one `model_type` differs from Llama.

    Attributes:
        defaults: transformers' values for the keys that a config.json leaves out.
        keys: Its own names for the keys of Llama's config.
        fixed: Its options that change the result, each with the one value that attnlab implements.
        ignored: Keys of Llama's config that a file may hold, and that transformers does not read for it.
        shape: Settings of `Shape`.
        attention: Arguments of `gqa`.
        parts: Its names for the parts of a tensor's name. Tensors that get the same name are stored as one.
        renames: Patterns and replacements that bring the other names found in files to those.
        gated: Whether the feed-forward has three matrices.
        windowed: Whether its layers can differ in their window.
        transposed: The blocks' matrices are stored as `[in, out]`.
        interleaved: What a softmax layer stores as one lies head by head.
        gain_offset: Is added to the norms' stored gains, but for those of a recurrent layer's heads.
        in_layers: For a layer with this attention, names that take the place of those in `parts`.
    """

    model_class: str
    defaults: Config
    keys: Mapping[str, str] = field(default_factory=dict)
    fixed: Config = field(default_factory=dict)
    ignored: Sequence[str] = ()
    shape: Config = field(default_factory=dict)
    attention: Config = field(default_factory=dict)
    parts: Mapping[str, str] = field(default_factory=dict)
    renames: Mapping[str, str] = field(default_factory=dict)
    gated: bool = True
    windowed: bool = False
    transposed: bool = False
    interleaved: bool = False
    gain_offset: int = 0
    in_layers: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    def stored_name(self, name: str, attention: str = "") -> str:
        own = self.in_layers.get(attention, {}) if ".attention." in name else {}
        parts = _LLAMA_PARTS | dict(self.parts) | dict(own)
        return ".".join(filter(None, (parts.get(part, part) for part in name.split("."))))


_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_GEMMA = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_LIKE_GEMMA: dict[str, Any] = {
    "keys": {"hidden_act": "hidden_activation"},
    "shape": {"block": "sandwich"},
    "parts": _POST_NORMS,
    "ignored": ["mlp_bias"],
    "windowed": True,
    "gain_offset": 1,
}
_BIASES = ("attention_bias", "mlp_bias")
_GROUPING = ("num_key_value_heads", "head_dim")

FAMILIES = {
    "llama": Family("LlamaForCausalLM", {"max_position_embeddings": 2048}, fixed={"sliding_window": None}),
    "mistral": Family(
        "MistralForCausalLM",
        {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096},
        ignored=_BIASES,
    ),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, ignored=_BIASES, attention={"qkv_bias": True}, windowed=True),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _QWEN | {"head_dim": 128},
        ignored=["mlp_bias"],
        attention={"qk_norm": True},
        windowed=True,
    ),
    "qwen3_5_text": Family(
        "Qwen3_5ForCausalLM",
        {"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32_768}
        | {"partial_rotary_factor": 0.25, "full_attention_interval": 4, "linear_conv_kernel_dim": 4}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 32},
        keys={"partial_rotary_factor": "partial_rotary_factor", "layer_types": "layer_types"},
        fixed={"attention_bias": False, "hidden_act": "silu"},
        ignored=["mlp_bias", "sliding_window"],
        # It also sees images and predicts further tokens. Those parts are left out.
        renames={r"^model\.language_model\.": "model.", r"^(mtp|(model\.)?visual)\..*": ""},
        interleaved=True,
        gain_offset=1,
        in_layers={
            "gated": {"gate": "q_proj"},
            "gated_deltanet": {
                **dict.fromkeys(("to_query", "to_key", "to_value"), "in_proj_qkv"),
                **dict.fromkeys(("query_conv", "key_conv", "value_conv"), "conv1d"),
                **{"attention": "linear_attn", "gate": "in_proj_z", "to_beta": "in_proj_b"},
                **{"to_step": "in_proj_a", "decay": "", "log_rate": "A_log", "head_norm": "norm"},
                "out": "out_proj",
            },
        },
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        {
            "num_key_value_heads": 4,
            "max_position_embeddings": 32_768,
            "rope_theta": 2_000_000,
            "tie_word_embeddings": True,
            "no_rope_layer_interval": 4,
        },
        windowed=True,
    ),
    "olmo2": Family(
        "Olmo2ForCausalLM",
        {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5},
        fixed={"sliding_window": None},
        ignored=["mlp_bias"],
        shape={"block": "post_norm"},
        attention={"qk_norm": True, "norm_across_heads": True},
        parts=_POST_NORMS,
    ),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        _GEMMA
        | {"max_position_embeddings": 8192, "final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
        **_LIKE_GEMMA,
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        _GEMMA | {"vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1_000_000},
        fixed={"attn_logit_softcapping": None},
        attention={"qk_norm": True},
        # The larger models also see images. Their other towers are left out.
        renames={
            r"^model\.language_model\.": "model.",
            r"^language_model\.": "",
            r"^(model\.)?(vision_tower|multi_modal_projector)\..*": "",
        },
        **_LIKE_GEMMA,
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        {"n_positions": 1024, "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5}
        | {"tie_word_embeddings": True},
        keys={
            "num_hidden_layers": "n_layer",
            "hidden_size": "n_embd",
            "num_attention_heads": "n_head",
            "intermediate_size": "n_inner",
            "max_position_embeddings": "n_positions",
            "hidden_act": "activation_function",
            "rms_norm_eps": "layer_norm_epsilon",
        },
        fixed={"add_cross_attention": False, "sliding_window": None},
        ignored=(*_GROUPING, "intermediate_size"),
        shape={"norm": "layer", "ffn_bias": True, "output_bias": True},
        attention={"qkv_bias": True, "rope_fraction": 0.0},
        parts={
            **dict.fromkeys(("to_query", "to_key", "to_value"), "c_attn"),
            "embedding": "transformer.wte",
            "position_embedding": "transformer.wpe",
            "blocks": "transformer.h",
            "norm": "transformer.ln_f",
            "attention_norm": "ln_1",
            "attention": "attn",
            "out": "c_proj",
            "output_bias": "attn.c_proj.bias",
            "ffn_norm": "ln_2",
            "up": "c_fc",
            "down": "c_proj",
        },
        renames={r"^(?=wte|wpe|h\.|ln_f)": "transformer.", r".*\.attn\.(masked_)?bias$": ""},
        gated=False,
        transposed=True,
    ),
    "gpt_neox": Family(
        "GPTNeoXForCausalLM",
        {"max_position_embeddings": 2048, "hidden_act": "gelu", "layer_norm_eps": 1e-5, "rotary_pct": 0.25}
        | {"attention_bias": True, "use_parallel_residual": True},
        keys={
            "rms_norm_eps": "layer_norm_eps",
            "rope_theta": "rotary_emb_base",
            "partial_rotary_factor": "rotary_pct",
        },
        fixed={"sliding_window": None},
        ignored=_GROUPING,
        shape={"norm": "layer", "ffn_bias": True},
        parts={
            **dict.fromkeys(("to_query", "to_key", "to_value"), "query_key_value"),
            "embedding": "gpt_neox.embed_in",
            "blocks": "gpt_neox.layers",
            "norm": "gpt_neox.final_layer_norm",
            "head": "embed_out",
            "attention": "attention",
            "out": "dense",
            "output_bias": "attention.dense.bias",
            "up": "dense_h_to_4h",
            "down": "dense_4h_to_h",
        },
        renames={r"^lm_head\.": "embed_out.", r".*\.attention\.(masked_)?bias$": ""},
        gated=False,
        interleaved=True,
    ),
}


def text_config(config: Config) -> Config:
    """The config of the language model, which a model that sees images keeps inside its own."""
    if (name := config.get("model_type")) not in ("gemma3", "qwen3_5"):
        return config
    towers = ("text_config", "vision_config", "architectures")
    outer = {key: value for key, value in config.items() if key not in towers and value is not None}
    tied = {"tie_word_embeddings": outer.get("tie_word_embeddings", False)} if name == "qwen3_5" else {}
    return outer | dict(config["text_config"]) | tied | {"model_type": f"{name}_text"}
