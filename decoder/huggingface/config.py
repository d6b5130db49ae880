"""Reads a config.json as an `Architecture`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, TypeVar

from attention import ConfigError, Recipe, Yarn, require
from decoder.architecture import Architecture, Shape
from decoder.huggingface.families import FAMILIES, Config, Family, text_config

Entry = TypeVar("Entry")

# Options that change the result, each with the one value that the decoder implements.
_FIXED = {
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "attention_chunk_size": None,
    "per_layer_config": None,
    "transformers_weights": None,
}

# The feed-forward for each activation, with three matrices and with two.
_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
_FEED_FORWARDS = {
    True: {"silu": "swiglu", "swish": "swiglu"} | dict.fromkeys(_TANH_GELUS, "geglu"),
    False: {"gelu": "gelu"} | dict.fromkeys(_TANH_GELUS, "gelu_tanh"),
}

# The keys of each kind of RoPE scaling, with their names in `Shape`.
SCALINGS: dict[str, dict[str, str]] = {
    "default": {},
    "linear": {"factor": "rope_factor"},
    "llama3": {
        "factor": "rope_factor",
        "original_max_position_embeddings": "rope_context",
        "low_freq_factor": "rope_low_turns",
        "high_freq_factor": "rope_high_turns",
    },
    "yarn": {
        "factor": "rope_factor",
        "original_max_position_embeddings": "rope_context",
        "beta_fast": "rope_beta_fast",
        "beta_slow": "rope_beta_slow",
        "attention_factor": "rope_attention_factor",
        "truncate": "rope_truncate",
    },
}


def read_config(config: Config, model: str) -> Architecture:
    """The network that transformers would build. Refuses any that the decoder cannot reproduce."""
    try:
        _require_supported(config := text_config(config))
        return _architecture(_in_llama_keys(config), FAMILIES[config["model_type"]])
    except ConfigError as error:
        raise ConfigError(f"Cannot load {model}: {error}") from None
    except KeyError as error:
        raise ConfigError(f"Cannot load {model}: its config.json lacks {error}.") from error
    except (TypeError, ValueError) as error:
        raise ConfigError(f"Cannot load {model}: its config.json has an invalid value ({error}).") from error


def context_of(config: Config) -> int:
    config = text_config(config)
    return int(
        (_in_llama_keys(config) if config["model_type"] in FAMILIES else config)["max_position_embeddings"]
    )


def family_of(config: Config) -> Family:
    return FAMILIES[text_config(config)["model_type"]]


def _require_supported(config: Config) -> None:
    name = config["model_type"]
    require(name in FAMILIES, f"its model_type is {name!r}, and attnlab reads {', '.join(FAMILIES)}.")
    family = FAMILIES[name]
    classes = config.get("architectures") or [family.model_class]
    require(
        # The first Llama conversions spell it LLaMA.
        family.model_class.lower() in map(str.lower, classes),
        f"it is a {classes[0]}, and attnlab reads only {family.model_class}.",
    )
    require(not config.get("quantization_config"), "it is quantised. Use the model that it was made from.")
    require(
        not {"AutoConfig", "AutoModelForCausalLM"} & set(config.get("auto_map") or ()),
        "it brings its own code (auto_map), which attnlab does not run.",
    )
    fixed = _FIXED | ({} if family.windowed else {"layer_types": None})
    for key, value in (
        {key: fixed[key] for key in fixed if key not in family.keys} | dict(family.fixed)
    ).items():
        require(config.get(key) in (None, value), f"attnlab does not implement {key}={config.get(key)!r}.")


def _in_llama_keys(config: Config) -> Config:
    family = FAMILIES[config["model_type"]]
    whole = {**family.defaults, **{key: config[key] for key in config if key not in family.ignored}}
    return whole | {ours: whole[theirs] for ours, theirs in family.keys.items() if theirs in whole}


def _architecture(config: Config, family: Family) -> Architecture:
    name, width, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
    activation, biased = config.get("hidden_act") or "silu", bool(config.get("attention_bias"))
    require(
        activation in _FEED_FORWARDS[family.gated], f"attnlab does not implement hidden_act={activation!r}."
    )
    rope, local_theta = _rope_of(config)
    fraction = (
        rope.pop("partial_rotary_factor", config["partial_rotary_factor"])
        if "partial_rotary_factor" in family.keys
        else 1
    )
    for key in ("mrope_section", "mrope_interleaved") if name == "qwen3_5_text" else ():
        rope.pop(key, None)  # On text, all three of its axes have the token's position.
    windows = _windows(config, family)
    shape = {
        "layers": config["num_hidden_layers"],
        "width": width,
        "heads": heads,
        "head_dim": config.get("head_dim") or width // heads,
        "ffn_width": (config.get("intermediate_size") or 4 * width)
        if name == "gpt2"
        else config["intermediate_size"],
        "ffn": _FEED_FORWARDS[family.gated][activation],
        "tie_embeddings": bool(config.get("tie_word_embeddings")),
        "norm_eps": float(config.get("rms_norm_eps", 1e-6)),
        "ffn_bias": bool(config.get("mlp_bias")),
        "output_bias": biased,
        **_rope_settings(rope, config),
        **family.shape,
    }
    attention = {
        "name": "gqa",
        "kv_heads": config.get("num_key_value_heads") or heads,
        "qkv_bias": biased,
        "rope_fraction": float(fraction),
        **family.attention,
    }
    layers = [dict(attention) for _ in windows]
    if name == "gpt2":
        shape["learned_positions"] = config["max_position_embeddings"]
        for number, layer in enumerate(layers, 1):
            scale = shape["head_dim"] ** -0.5 if config.get("scale_attn_weights", True) else 1.0
            scale /= number if config.get("scale_attn_by_inverse_layer_idx") else 1
            layer["logit_scale"] = None if scale == shape["head_dim"] ** -0.5 else scale
    elif name == "gpt_neox" and config["use_parallel_residual"]:
        shape["block"] = "parallel"
    elif name == "smollm3":
        for layer, rotates in zip(layers, _rotating_layers(config), strict=False):
            layer["rope_fraction"] = float(rotates)
    elif name == "qwen3_5_text":
        layers = _qwen3_5_layers(config, attention)
    elif name.startswith("gemma"):
        shape |= {"embedding_scale": width**0.5, "logit_softcap": config.get("final_logit_softcapping")}
        if local_theta:
            shape["rope_local_thetas"] = _period([local_theta if window else None for window in windows])
        logits = {
            "logit_scale": config["query_pre_attn_scalar"] ** -0.5,
            "softcap": config.get("attn_logit_softcapping"),
        }
        layers = [layer | logits for layer in layers]
    window = windows[0] if len(set(windows)) == 1 else windows
    return Architecture(Recipe.parse(_period(layers)), config["vocab_size"], Shape(**shape), window=window)


def _qwen3_5_layers(config: Config, attention: Config) -> list[dict[str, Any]]:
    kinds = {
        "full_attention": {"name": "gated", "qk_norm": True}
        | {key: attention[key] for key in ("kv_heads", "rope_fraction")},
        "linear_attention": {
            "name": "gated_deltanet",
            "conv_size": config["linear_conv_kernel_dim"],
            "heads": config["linear_num_value_heads"],
            "key_heads": config["linear_num_key_heads"],
            "key_dim": config["linear_key_head_dim"],
            "value_dim": config["linear_value_head_dim"],
        },
    }
    count, every = config["num_hidden_layers"], config["full_attention_interval"]
    types = config.get("layer_types") or [list(kinds)[n % every > 0] for n in range(1, count + 1)]
    require(
        len(types) == count and set(types) <= set(kinds),
        f"its layer_types must give each of {count} layers one of: {', '.join(kinds)}.",
    )
    return [kinds[one] for one in types]


def _period(entries: Sequence[Entry]) -> list[Entry]:
    """The shortest pattern that gives these entries when it repeats."""
    patterns = (list(entries[:size]) for size in range(1, len(entries) + 1))
    return next((one for one in patterns if one * (len(entries) // len(one)) == list(entries)), [])


def _rotating_layers(config: Config) -> list[bool]:
    """Despite its name, SmolLM3's `no_rope_layers` has a 1 for each layer with RoPE."""
    numbers = range(1, config["num_hidden_layers"] + 1)
    return list(
        map(bool, config.get("no_rope_layers") or [n % config["no_rope_layer_interval"] for n in numbers])
    )


def _rope_of(config: Config) -> tuple[dict[str, Any], float | None]:
    """RoPE's options, and the base of Gemma 3's windowed layers."""
    if config["model_type"] != "gemma3_text":
        return dict(config.get("rope_scaling") or config.get("rope_parameters") or {}), None
    kinds = config.get("rope_parameters") or {}
    local = dict(kinds.get("sliding_attention") or {})
    theta = local.pop("rope_theta", config.get("rope_local_base_freq", 10_000))
    require(local in ({}, {"rope_type": "default"}), "attnlab does not scale the RoPE of windowed layers.")
    return {**(kinds.get("full_attention") or {}), **(config.get("rope_scaling") or {})}, float(theta)


def _rope_settings(rope: dict[str, Any], config: Config) -> dict[str, Any]:
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    require(kind in SCALINGS, f"its RoPE scaling is {kind!r}, and attnlab has {', '.join(SCALINGS)}.")
    settings: dict[str, Any] = {"rope_theta": float(rope.pop("rope_theta", config.get("rope_theta", 10_000)))}
    if kind in ("llama3", "yarn"):
        key = "original_max_position_embeddings"
        rope[key] = config.get(key) or rope.get(key) or config["max_position_embeddings"]
    if kind == "yarn":
        rope = asdict(Yarn()) | {key: value for key, value in rope.items() if value is not None}
        rope.setdefault(
            "factor", config["max_position_embeddings"] / rope["original_max_position_embeddings"]
        )
        settings["rope_yarn"] = True
    settings |= {name: rope.pop(key) for key, name in SCALINGS[kind].items()}
    for key, value in rope.items():
        require(
            value in (None, _FIXED.get(key)), f"attnlab does not implement the RoPE option {key}={value!r}."
        )
    return settings


def _windows(config: Config, family: Family) -> list[int | None]:
    name, size, layers = config["model_type"], config.get("sliding_window"), config["num_hidden_layers"]
    if not family.windowed:
        return [size] * layers
    if not name.startswith("gemma") and not config.get("use_sliding_window"):
        size = None
    if (kinds := config.get("layer_types")) is not None:
        known = {"full_attention": None} | ({"sliding_attention": size} if size else {})
        require(
            len(kinds) == layers and set(kinds) <= set(known),
            f"its layer_types must give each of {layers} layers one of: {', '.join(known)}.",
        )
        return [known[kind] for kind in kinds]
    if name == "smollm3":
        return [None if rotates else size for rotates in _rotating_layers(config)[:layers]]
    if name.startswith("gemma"):
        every = 2 if name == "gemma2" else config.get("sliding_window_pattern", 6)
        return [size if number % every else None for number in range(1, layers + 1)]
    return [size if layer >= config["max_window_layers"] else None for layer in range(layers)]
