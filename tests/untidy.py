"""Seeded tokenizers and models with the untidy settings that published ones have."""

import json
import random
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.models import randomize
from tests.runs import stories

SPECIAL = ["<unk>", "<s>", "</s>", "<pad>", "<sep>"]
WORDS = "the pilot saw a naïve dog 東京 🙂 didn't 1851 fed, north. Story said: why? and my aunt"
TEMPLATES = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}",
    "{% for m in messages %}{{ pad_token }}{{ m.content | trim }}{{ unk_token }}{{ sep_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|tool|>{% endif %}",
    "{% if bos_token is defined %}{{ bos_token }}{% endif %}{{ messages | tojson }}{{ image_token }}",
)


def words(draw, count):
    return "".join(draw.choice(WORDS.split()) + draw.choice([" "] * 6 + ["  ", "\n"]) for _ in range(count))


@cache
def _trained(kind):
    if kind == "byte_level":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, own = decoders.ByteLevel(), {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        backend = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
        backend.pre_tokenizer, own = pre_tokenizers.Metaspace(prepend_scheme="first"), {}
    trainer = trainers.BpeTrainer(vocab_size=300 if own else 80, special_tokens=SPECIAL, **own)
    backend.train_from_iterator([stories(20, seed=0).replace("<|endoftext|>", "")], trainer)
    if kind == "byte_level":
        return backend.to_str()
    content = json.loads(backend.to_str())
    vocabulary = content["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    backend = Tokenizer.from_str(json.dumps(content))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    if kind == "prepending":  # As Llama 2's.
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return backend.to_str()


def save_tokenizer(folder, seed):
    """Returns transformers' reading of the files."""
    draw = random.Random(seed)
    kind = ("byte_level", "metaspace", "prepending")[seed % 3]
    backend = Tokenizer.from_str(_trained(kind))
    if adds_bos := draw.random() < 0.5:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    own_class = "GPT2Tokenizer" if kind == "byte_level" else "LlamaTokenizer"
    settings = {
        "tokenizer_class": draw.choice(["PreTrainedTokenizerFast", own_class]),
        "bos_token": draw.choice(["<s>", "<s>" if adds_bos else None]),
        "eos_token": draw.choice(["</s>", {"__type": "AddedToken", "content": "</s>", "special": True}]),
        "unk_token": "<unk>",
        "pad_token": draw.choice([None, "<pad>", "</s>", "[PAD]"]),
    }
    added = {"content": "<|tool|>", "special": draw.random() < 0.5, "lstrip": draw.random() < 0.5}
    extras = {
        "add_bos_token": adds_bos,
        "sep_token": "<sep>",
        "additional_special_tokens": ["<|end|>"],
        "extra_special_tokens": {"image_token": "<image>"},
        "added_tokens_decoder": {str(backend.get_vocab_size()): added},
    }
    settings |= {key: extras[key] for key in draw.sample(sorted(extras), draw.randrange(4))}
    folder.mkdir(parents=True, exist_ok=True)
    template, place = draw.choice(TEMPLATES), draw.randrange(3)
    if place:
        settings["chat_template"] = template if place == 1 else [{"name": "default", "template": template}]
    else:
        (folder / "chat_template.jinja").write_text(template)
    if draw.random() < 0.3:
        (folder / "special_tokens_map.json").write_text(json.dumps({"pad_token": "<sep>"}))
        (folder / "added_tokens.json").write_text(json.dumps({"<|old|>": backend.get_vocab_size()}))
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return transformers.AutoTokenizer.from_pretrained(folder)


FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "smollm3", "olmo2"),
    *("gemma2", "gemma3_text", "gpt2", "gpt_neox"),
)


def _settings(family, draw):
    def either(*names):
        return {name: draw.random() < 0.5 for name in names}

    window = {"sliding_window": draw.choice([3, 5])}
    layers = {"layer_types": draw.sample(["full_attention", "sliding_attention"], 2)}
    grouped = {"num_key_value_heads": draw.choice([1, 2, 4]), "intermediate_size": 48}
    sized = grouped | {"head_dim": draw.choice([4, 8, 12])}
    gemma = sized | window | layers | either("attention_bias") | {"query_pre_attn_scalar": 5}
    qwen = window | layers | {"use_sliding_window": True} if draw.random() < 0.5 else {}
    return (
        either("tie_word_embeddings")
        | {
            "llama": sized | either("attention_bias", "mlp_bias"),
            "mistral": sized | {"sliding_window": draw.choice([None, 4])} | either("attention_bias"),
            "qwen2": grouped | qwen,
            "qwen3": sized | qwen | either("attention_bias", "mlp_bias"),
            "smollm3": grouped
            | qwen
            | either("attention_bias")
            | {"no_rope_layer_interval": draw.choice([2, 4])},
            "olmo2": grouped | either("attention_bias"),
            "gemma2": gemma | {"attn_logit_softcapping": draw.choice([None, 2.0])},
            "gemma3_text": gemma | {"final_logit_softcapping": draw.choice([None, 3.0])},
            "gpt2": either("scale_attn_by_inverse_layer_idx", "scale_attn_weights") | {"n_inner": 40},
            "gpt_neox": grouped
            | either("attention_bias", "use_parallel_residual")
            | {"rotary_pct": draw.choice([0.25, 0.5, 1.0])},
        }[family]
    )


def save_model(folder, seed, families=FAMILIES, **options):
    """With the tokenizer of the same seed. Returns the model that transformers loads, in fp32."""
    draw, family = random.Random(seed), families[seed % len(families)]
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": len(save_tokenizer(folder, seed)) + draw.choice([0, 7]), "pad_token_id": None}
    sizes |= {"max_position_embeddings": 48, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **sizes | _settings(family, draw) | options)
    model = randomize(transformers.AutoModelForCausalLM.from_config(config), seed)
    model.to(draw.choice([torch.float32, torch.bfloat16, torch.float16])).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
