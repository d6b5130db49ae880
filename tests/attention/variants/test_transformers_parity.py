"""With copied weights, logits match transformers' implementations of the same attentions."""

import pytest
import torch
from torch.testing import assert_close

from attention.kernels import BACKENDS
from tests.models import VOCABULARY, random_ids, tiny_decoder

# Importing transformers takes many seconds.
pytestmark = pytest.mark.slow

BLOCK = {
    "attention_norm": "input_layernorm",
    "attention.out": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn.gate": "mlp.gate_proj",
    "ffn.up": "mlp.up_proj",
    "ffn.down": "mlp.down_proj",
}


def common_settings(decoder):
    shape = decoder.architecture.shape
    return {
        "vocab_size": VOCABULARY,
        "hidden_size": shape.width,
        "intermediate_size": shape.ffn_size,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "rms_norm_eps": shape.norm_eps,
        "rope_parameters": {"rope_type": "default", "rope_theta": shape.rope_theta},
        "tie_word_embeddings": shape.tie_embeddings,
        "attn_implementation": "eager",
    }


def projections(layer):
    return {"q_proj": layer.to_query.weight, "k_proj": layer.to_key.weight, "v_proj": layer.to_value.weight}


def assert_same_logits(decoder, oracle, attention_weights, record_property, gain_offset=0):
    weights = {
        "model.embed_tokens.weight": decoder.embedding.weight,
        "model.norm.weight": decoder.norm.weight,
        "lm_head.weight": decoder.head_weight,
    }
    for index, block in enumerate(decoder.blocks):
        layer = {theirs: block.get_submodule(ours).weight for ours, theirs in BLOCK.items()}
        layer |= {f"self_attn.{name}": t for name, t in attention_weights(block.attention).items()}
        for name, t in layer.items():
            weights[
                f"model.layers.{index}.{name}{'' if 'lambda_' in name or 'bias' in name else '.weight'}"
            ] = t
    weights |= {name: t - gain_offset for name, t in weights.items() if name.endswith("norm.weight")}
    oracle.load_state_dict(weights, strict=True)
    ids = random_ids(2, 40)
    expected = oracle.eval()(ids).logits
    for backend in ("eager", "sdpa"):
        decoder.backend = BACKENDS[backend]
        found = decoder(ids)
        record_property(f"largest_difference_{backend}", (found - expected).abs().max().item())
        assert_close(found, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("name", "kv_heads"), [("mha", 4), ("gqa", 2), ("mqa", 1)])
@pytest.mark.parametrize(
    "shape", [{}, {"tie_embeddings": False, "head_dim": 12, "rope_theta": 500.0, "norm_eps": 1e-3}], ids=str
)
def test_llama(name, kv_heads, shape, record_property):
    from transformers import LlamaConfig, LlamaForCausalLM

    decoder = tiny_decoder(name, **shape)
    config = LlamaConfig(
        **common_settings(decoder), num_key_value_heads=kv_heads, head_dim=shape.get("head_dim", 8)
    )
    assert_same_logits(decoder, LlamaForCausalLM(config), projections, record_property)


@pytest.mark.parametrize("window", [1, 7])
def test_mistrals_window(window, record_property):
    from transformers import MistralConfig, MistralForCausalLM

    decoder = tiny_decoder("gqa", window=window)
    config = MistralConfig(**common_settings(decoder), num_key_value_heads=2, sliding_window=window)
    assert_same_logits(decoder, MistralForCausalLM(config), projections, record_property)


def test_diffllama(record_property):
    from transformers import DiffLlamaConfig, DiffLlamaForCausalLM

    def weights(layer):
        # It pairs head h with h + H/2, where attnlab pairs neighbours.
        reordered = {
            name: t.view(4, 8, 32)[[0, 2, 1, 3]].flatten(0, 1) for name, t in projections(layer).items()
        }
        return reordered | {name: t for name, t in layer.named_parameters() if name.startswith("lambda_")}

    decoder = tiny_decoder("differential", layers=3)
    config = DiffLlamaConfig(**common_settings(decoder), num_key_value_heads=4)
    assert_same_logits(decoder, DiffLlamaForCausalLM(config), weights, record_property)


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_qwen3_next(kv_heads, record_property):
    from transformers import Qwen3NextConfig, Qwen3NextForCausalLM

    def weights(layer):
        query_and_gate = torch.cat([t.weight.view(4, 8, 32) for t in (layer.to_query, layer.gate)], dim=1)
        norms = {"q_norm": layer.query_norm.weight, "k_norm": layer.key_norm.weight}
        return projections(layer) | norms | {"q_proj": query_and_gate.flatten(0, 1)}

    decoder = tiny_decoder({"name": "gated", "kv_heads": kv_heads, "qk_norm": True})
    settings = common_settings(decoder)
    settings["rope_parameters"]["partial_rotary_factor"] = 1.0
    config = Qwen3NextConfig(
        **settings,
        num_key_value_heads=kv_heads,
        head_dim=8,
        layer_types=["full_attention"] * 2,
        mlp_only_layers=[0, 1],
    )
    # Its norms store their gain less one.
    assert_same_logits(decoder, Qwen3NextForCausalLM(config), weights, record_property, gain_offset=1)


@pytest.mark.parametrize("q_rank", [None, 10])
def test_deepseek(q_rank, record_property):
    from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

    def weights(layer):
        queries = {"q_proj": layer.to_query.weight}
        if q_rank:
            queries = {
                "q_a_proj": layer.query_down.weight,
                "q_a_layernorm": layer.query_norm.weight,
                "q_b_proj": layer.to_query.weight,
            }
        return queries | {
            "kv_a_proj_with_mqa": torch.cat([layer.down.weight, layer.to_rotary_key.weight]),
            "kv_a_layernorm": layer.latent_norm.weight,
            "kv_b_proj": layer.up.weight,
        }

    decoder = tiny_decoder({"name": "mla", "kv_rank": 12, "rope_dim": 6, "q_rank": q_rank})
    config = DeepseekV3Config(
        **common_settings(decoder),
        num_key_value_heads=4,
        first_k_dense_replace=2,
        kv_lora_rank=12,
        q_lora_rank=q_rank,
        qk_rope_head_dim=6,
        qk_nope_head_dim=8,
        v_head_dim=8,
        rope_interleave=False,
    )
    assert_same_logits(decoder, DeepseekV3ForCausalLM(config), weights, record_property)


@pytest.mark.parametrize(("family", "reuses"), [("DeepseekV32", False), ("GlmMoeDsa", True)])
def test_deepseeks_sparse_attention(family, reuses, record_property):
    import transformers

    def interleaved(t):
        """The last six rows, which RoPE rotates, in the order in which it pairs neighbours."""
        return torch.cat([t[..., :-6, :], t[..., [-6, -3, -5, -2, -4, -1], :]], dim=-2)

    def weights(layer):
        own = {
            "q_a_proj": layer.query_down.weight,
            "q_a_layernorm": layer.query_norm.weight,
            "q_b_proj": interleaved(layer.to_query.weight.view(4, 14, 10)).flatten(0, 1),
            "kv_a_proj_with_mqa": interleaved(torch.cat([layer.down.weight, layer.to_rotary_key.weight])),
            "kv_a_layernorm": layer.latent_norm.weight,
            "kv_b_proj": layer.up.weight,
        }
        if layer.selection.reuse:
            return own
        (key, norm), order = layer.index_key, [0, 3, 1, 4, 2, 5, *range(6, 12)] if reuses else range(12)
        key.bias.data.zero_(), layer.index_weight.bias.data.zero_()
        return own | {
            "indexer.wq_b": layer.index_query.weight.view(16, 12, 10)[:, order].flatten(0, 1),
            "indexer.wk": key.weight[order, :],
            "indexer.k_norm": norm.weight[list(order)],
            "indexer.k_norm.bias": norm.bias[list(order)],
            "indexer.weights_proj": layer.index_weight.weight,
        }

    # With so many index heads no score is exactly zero, which would be a tie.
    sizes = {"kv_rank": 12, "rope_dim": 6, "q_rank": 10, "top_k": 7, "index_heads": 16, "index_dim": 12}
    decoder = tiny_decoder([{"name": "dsa_mla", **sizes, "reuse": reuse} for reuse in (False, reuses)])
    config = getattr(transformers, f"{family}Config")(
        **common_settings(decoder),
        **({"indexer_types": ["full", "shared"]} if reuses else {}),
        num_key_value_heads=4,
        mlp_layer_types=["dense"] * 2,
        kv_lora_rank=12,
        q_lora_rank=10,
        qk_rope_head_dim=6,
        qk_nope_head_dim=8,
        v_head_dim=8,
        index_topk=7,
        index_n_heads=16,
        index_head_dim=12,
    )
    assert_same_logits(
        decoder, getattr(transformers, f"{family}ForCausalLM")(config), weights, record_property
    )
