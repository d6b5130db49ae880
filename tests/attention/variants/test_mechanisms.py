"""The attentions that change logits or recur, against transformers' layers and against their formulas."""

from itertools import product

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from attention import Context, Kernel, LayerSpec, Mask, Recipe, Rotary, Tokens
from attention.kernels import BACKENDS
from decoder import record
from tests.models import random_ids, randomize, tiny_decoder

LENGTH, WIDTH, HEADS, HEAD_DIM = 70, 48, 6, 8
X = torch.randn(2, LENGTH, WIDTH, generator=torch.Generator().manual_seed(1))
POSITIONS = torch.arange(LENGTH).expand(2, -1)
CAUSAL = torch.full((LENGTH, LENGTH), -torch.inf).triu(1)[None, None]
# Importing transformers takes many seconds.
oracle = pytest.mark.slow


def build(**recipe):
    return randomize(Recipe.parse(recipe).build(LayerSpec(WIDTH, HEADS, HEAD_DIM)))


@pytest.fixture
def assert_matches(record_property):
    def check(layer, expected, atol=1e-4):
        tokens = Tokens(POSITIONS, POSITIONS, Rotary())
        for backend in ("eager", "sdpa"):
            context = Context(tokens, tokens, Kernel(BACKENDS[backend], Mask()))
            found = layer(X.to(expected.dtype), context)[0]
            record_property(f"largest_difference_{backend}", (found - expected).abs().max().item())
            assert_close(found, expected, atol=atol, rtol=0)

    return check


def load(module, weights):
    module.load_state_dict(
        {
            name if name.endswith(("bias", "sinks", "_log", "D")) else f"{name}.weight": t
            for name, t in weights.items()
        }
    )
    return module.eval()


def llama_names(layer):
    ours = (layer.to_query, layer.to_key, layer.to_value, layer.out)
    return {f"{name}_proj": linear.weight for name, linear in zip("qkvo", ours, strict=True)}


def interleaved(*linears):
    """One matrix in which each head has its rows of every projection together."""
    return torch.cat([linear.weight.view(HEADS, -1, WIDTH) for linear in linears], dim=1).flatten(0, 1)


SIZES = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "attn_implementation": "eager"}
GROUPED = SIZES | {"num_key_value_heads": 3, "head_dim": HEAD_DIM, "num_hidden_layers": 1}
ROPE = {"rope_type": "default", "rope_theta": 10_000.0}


@oracle
def test_alibi_is_blooms(assert_matches):
    from transformers.models.bloom import modeling_bloom as bloom

    layer = build(name="alibi")
    weights = {
        "query_key_value": interleaved(layer.to_query, layer.to_key, layer.to_value),
        "dense": layer.out.weight,
    }
    weights |= {"query_key_value.bias": torch.zeros(3 * WIDTH), "dense.bias": torch.zeros(WIDTH)}
    theirs = load(bloom.BloomAttention(bloom.BloomConfig(hidden_size=WIDTH, n_head=HEADS), 0), weights)
    slopes = bloom.build_alibi_tensor(torch.ones(2, LENGTH), HEADS, torch.float32)
    assert_matches(layer, theirs(X, residual=0, alibi=slopes, attention_mask=CAUSAL)[0])


@oracle
def test_softcap_is_gemma2s(assert_matches):
    from transformers.models.gemma2 import modeling_gemma2 as gemma

    layer = build(name="gqa", softcap=1.5)
    config = gemma.Gemma2Config(**GROUPED, attn_logit_softcapping=1.5, query_pre_attn_scalar=HEAD_DIM)
    theirs, rope = (
        load(gemma.Gemma2Attention(config, 0), llama_names(layer)),
        gemma.Gemma2RotaryEmbedding(config),
    )
    assert_matches(layer, theirs(X, position_embeddings=rope(X, POSITIONS), attention_mask=CAUSAL)[0])


@oracle
def test_sinks_are_those_of_gpt_oss(assert_matches):
    from transformers.models.gpt_oss import modeling_gpt_oss as oss

    layer = build(name="gqa", sinks=True)
    layer.sinks.detach().mul_(8)
    config = oss.GptOssConfig(**GROUPED, attention_bias=False, rope_parameters=dict(ROPE))
    theirs = load(oss.GptOssAttention(config, 0), llama_names(layer) | {"sinks": layer.sinks})
    rope = oss.GptOssRotaryEmbedding(config)(X, POSITIONS)
    assert_matches(layer, theirs(X, position_embeddings=rope, attention_mask=CAUSAL)[0])


@oracle
@pytest.mark.parametrize("fraction", [0.25, 0.5])
def test_partial_rope_is_gpt_neoxs(fraction, assert_matches):
    from transformers.models.gpt_neox import modeling_gpt_neox as neox

    layer = build(name="gqa", kv_heads=HEADS, rope_fraction=fraction)
    rope = ROPE | {"partial_rotary_factor": fraction}
    config = neox.GPTNeoXConfig(**SIZES, attention_bias=False, rope_parameters=rope)
    weights = {
        "query_key_value": interleaved(layer.to_query, layer.to_key, layer.to_value),
        "dense": layer.out.weight,
    }
    theirs, rope = load(neox.GPTNeoXAttention(config, 0), weights), neox.GPTNeoXRotaryEmbedding(config)
    assert_matches(layer, theirs(X, attention_mask=CAUSAL, position_embeddings=rope(X, POSITIONS))[0])


@oracle
def test_nope_is_smollm3s(assert_matches):
    from transformers.models.smollm3 import modeling_smollm3 as smol

    layer, config = build(name="gqa", rope_fraction=0), smol.SmolLM3Config(**GROUPED, no_rope_layers=[0])
    theirs, rope = (
        load(smol.SmolLM3Attention(config, 0), llama_names(layer)),
        smol.SmolLM3RotaryEmbedding(config),
    )
    assert_matches(layer, theirs(X, position_embeddings=rope(X, POSITIONS), attention_mask=CAUSAL)[0])


@oracle
def test_mamba2_is_that_of_transformers(assert_matches):
    from transformers.models.mamba2 import modeling_mamba2 as mamba

    layer = build(name="mamba2", state_size=5)
    sizes = {"num_heads": HEADS, "head_dim": HEAD_DIM, "state_size": 5, "n_groups": 1, "expand": 1}
    config = mamba.Mamba2Config(hidden_size=WIDTH, **sizes, chunk_size=16, layer_norm_epsilon=1e-6)
    linears = (layer.gate, layer.to_value, layer.to_key, layer.to_query, layer.to_step)
    convs = (layer.value_conv, layer.key_conv, layer.query_conv)
    weights = {
        "in_proj": torch.cat([one.weight for one in linears]),
        "conv1d": torch.cat([one.weight for one in convs]),
        "conv1d.bias": torch.cat([one.bias for one in convs]),
        "dt_bias": layer.decay.dt_bias,
        "A_log": layer.decay.log_rate,
        "D": layer.skip,
        "norm": layer.norm.weight,
        "out_proj": layer.out.weight,
    }
    assert_matches(layer, load(mamba.Mamba2Mixer(config, 0), weights)(X))


def convolutions(layer):
    return torch.cat([one.weight for one in (layer.query_conv, layer.key_conv, layer.value_conv)])


@oracle
@pytest.mark.parametrize("name", ["deltanet", "gated_deltanet"])
@pytest.mark.parametrize("form", ["chunk", "recurrent"])
def test_the_delta_rules_are_qwen3_nexts(name, form, assert_matches, monkeypatch):
    from transformers.models.qwen3_next import modeling_qwen3_next as qwen

    monkeypatch.setattr(qwen, "torch_chunk_gated_delta_rule", getattr(qwen, f"torch_{form}_gated_delta_rule"))
    layer, gated = build(name=name), name == "gated_deltanet"
    sizes = {f"linear_num_{kind}_heads": HEADS for kind in ("key", "value")}
    sizes |= {f"linear_{kind}_head_dim": HEAD_DIM for kind in ("key", "value")}
    weights = {
        "in_proj_qkvz": interleaved(layer.to_query, layer.to_key, layer.to_value, layer.gate),
        "in_proj_ba": interleaved(layer.to_beta, layer.to_step if gated else layer.to_beta),
        "conv1d": convolutions(layer),
        "dt_bias": layer.decay.dt_bias if gated else torch.zeros(HEADS),
        "A_log": layer.decay.log_rate if gated else torch.full((HEADS,), -torch.inf),
        "norm": layer.head_norm.weight,
        "out_proj": layer.out.weight,
    }
    theirs = load(qwen.Qwen3NextGatedDeltaNet(qwen.Qwen3NextConfig(**SIZES, **sizes), 0), weights)
    assert_matches(layer, theirs(X))


@oracle
@pytest.mark.parametrize("form", ["chunk", "recurrent"])
def test_kda_is_kimi_linears(form, assert_matches, monkeypatch):
    from transformers.models.kimi_linear import modeling_kimi_linear as kimi

    monkeypatch.setattr(kimi, "chunk_kimi_delta_attention", getattr(kimi, f"{form}_kimi_delta_attention"))
    layer = build(name="kda")
    sizes = {"linear_num_heads": HEADS, "linear_head_dim": HEAD_DIM, "rms_norm_eps": 1e-6}
    weights = llama_names(layer) | {
        "conv1d": convolutions(layer),
        "b_proj": layer.to_beta.weight,
        "forget_gate.f_a_proj": layer.to_step[0].weight,
        "forget_gate.f_b_proj": layer.to_step[1].weight,
        "forget_gate.dt_bias": layer.decay.dt_bias,
        "forget_gate.A_log": layer.decay.log_rate.view(1, 1, -1, 1),
        "g_a_proj": layer.gate[0].weight,
        "g_b_proj": layer.gate[1].weight,
        "o_norm": layer.head_norm.weight,
    }
    config = kimi.KimiLinearConfig(**SIZES, num_key_value_heads=HEADS, **sizes)
    assert_matches(layer, load(kimi.KimiLinearDeltaAttention(config, 0), weights)(X))


def heads_of(layer, *names, x=X):
    """Each projection as `[B, H, T, D]`, in fp64."""
    layer.double()
    return [
        getattr(layer, name)(x.double()).unflatten(-1, (layer.spec.heads, -1)).transpose(1, 2)
        for name in names
    ]


def projected(layer, heads):
    return layer.out(heads.transpose(1, 2).flatten(2))


def test_forgetting_weighs_each_key_by_the_product_of_the_gates_since(assert_matches):
    layer = build(name="forgetting")
    q, k, v, gates = heads_of(layer, "to_query", "to_key", "to_value", "to_forget")
    kept = torch.zeros(2, HEADS, LENGTH, LENGTH, dtype=torch.float64)
    for i in range(LENGTH):
        for j in range(i + 1):
            kept[:, :, i, j] = gates[:, :, j + 1 : i + 1, 0].sigmoid().prod(dim=-1)
    weights = kept * (q @ k.mT / HEAD_DIM**0.5).exp()
    assert_matches(layer, projected(layer, weights / weights.sum(dim=-1, keepdim=True) @ v), 1e-11)


def test_linear_attention_is_a_normalised_kernel(assert_matches):
    layer = build(name="linear")
    q, k, v = heads_of(layer, "to_query", "to_key", "to_value")
    weights = (torch.where(q > 0, q + 1, q.exp()) @ torch.where(k > 0, k + 1, k.exp()).mT).tril()
    # The layer adds 1e-6 to the scaled denominator.
    assert_matches(
        layer, projected(layer, weights / (weights.sum(-1, keepdim=True) + 1e-6 * 8**0.5) @ v), 1e-11
    )


def test_gla_is_its_parallel_form(assert_matches):
    layer = build(name="gla", gate_rank=3, temperature=4.0)
    q, k, v, gate = heads_of(layer, "to_query", "to_key", "to_value", "gate")
    (alpha,) = heads_of(layer, "decay_up", x=layer.decay_down(X.double()))
    b = (alpha.sigmoid() ** (1 / 4)).cumprod(dim=2)
    heads = ((q * b) @ (k / b).mT).tril() @ v / HEAD_DIM**0.5
    normed = functional.rms_norm(heads, (HEAD_DIM,), layer.head_norm.weight, 1e-6)
    assert_matches(layer, projected(layer, normed * gate * gate.sigmoid()), 1e-10)


def test_value_residual_mixes_in_the_values_of_the_first_layer_and_no_other():
    decoder, inputs = tiny_decoder("value_residual", layers=3).double(), []
    for block in decoder.blocks:
        block.attention.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    with record(decoder, "weights") as weights, record(decoder, "attention") as outputs:
        decoder(random_ids(2, 9))
    layers = [block.attention for block in decoder.blocks]
    values = [heads_of(layer, "to_value", x=x)[0] for layer, x in zip(layers, inputs, strict=True)]
    for index, layer in enumerate(layers):
        a, b = layer.mix if index else (1, 0)
        assert_close(outputs[index], projected(layer, weights[index] @ (a * values[index] + b * values[0])))


def sigmoid(logits):
    return 1 / (1 + 128 * (-logits).exp())


def softpick(logits):
    return (logits.exp() - 1).relu() / ((logits.exp() - 1).abs().sum() + 1e-6 * logits.max().exp())


def stick_breaking(logits):
    shares = logits[:-1].sigmoid()
    return torch.stack(
        [*(share * (1 - shares[j + 1 :]).prod() for j, share in enumerate(shares)), 0 * logits[0]]
    )


@pytest.mark.parametrize("formula", [sigmoid, softpick, stick_breaking])
@torch.no_grad()
def test_other_normalisers_follow_their_formulas(formula, assert_matches):
    """Each formula takes the logits of one query, up to its own key."""
    layer, x, tokens = (
        build(name=formula.__name__, kv_heads=2).double(),
        X.double(),
        Tokens(POSITIONS, POSITIONS),
    )
    query, keys, values = (layer.split_heads(to(x)) for to in (layer.to_query, layer.to_key, layer.to_value))
    if formula is not stick_breaking:
        query, keys = tokens.rotate(query), tokens.rotate(keys)
    logits = torch.einsum("bthd,bshd->bhts", query, keys.repeat_interleave(3, dim=2)) / HEAD_DIM**0.5
    weights = torch.zeros_like(logits)
    for row, head, t in product(range(2), range(HEADS), range(LENGTH)):
        weights[row, head, t, : t + 1] = formula(logits[row, head, t, : t + 1])
    heads = torch.einsum("bhts,bshd->bthd", weights, values.repeat_interleave(3, dim=2))
    assert_matches(layer, layer.out(heads.flatten(2)), atol=1e-10)


@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_linear_attention_in_fp16_outlasts_the_overflow_of_its_sums(autocast):
    decoder, ids = tiny_decoder("linear", layers=1, heads=1), random_ids(1, 12_000)
    with record(decoder, "attention") as exact:
        decoder.hidden(ids)
    with record(decoder, "attention") as half, torch.autocast("cpu", torch.float16, enabled=autocast):
        (decoder if autocast else decoder.half()).hidden(ids)
    assert_close(half[0][:, -1].float(), exact[0][:, -1], atol=2e-3, rtol=0.01)
    decoder.blocks[0].attention.heads_in_fp32 = False
    assert decoder.half().hidden(ids)[:, -1].isnan().all()
