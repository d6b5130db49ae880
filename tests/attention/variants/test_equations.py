"""Variants against their equations in float64, written without the framework's helpers."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from attention import Context, Kernel, LayerSpec, Mask, Recipe, Tokens
from attention.kernels import BACKENDS
from tests.models import VOCABULARY, every_variant, random_ids, randomize, shares_a_cache

LENGTH, WIDTH, HEADS, HEAD_DIM = 9, 20, 4, 8
SPEC = LayerSpec(WIDTH, HEADS, HEAD_DIM, vocab_size=VOCABULARY)
IDS = random_ids(1, LENGTH)
X = torch.randn(LENGTH, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def build(**recipe):
    return randomize(Recipe.parse(recipe).build(SPEC).double())


def run(layer, start=0):
    tokens = Tokens(IDS, start + torch.arange(LENGTH)[None])
    return layer(X[None], Context(tokens, tokens, Kernel(BACKENDS["sdpa"], Mask())))[0][0]


def rope(t):
    """`[T, D]`: each pair of channels is a complex number, turned by position times frequency."""
    pairs = t.shape[1] // 2
    angles = torch.arange(len(t))[:, None] * 10_000 ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
    turned = torch.complex(t[:, :pairs], t[:, pairs:]) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], dim=1)


def attend(logits, values):
    weights = logits.exp().tril()
    return weights / weights.sum(dim=1, keepdim=True) @ values


def rms_norm(t, gain):
    return t / (t.square().mean(dim=1, keepdim=True) + 1e-6).sqrt() * gain


def per_head(linear):
    return linear(X).chunk(HEADS, dim=1)


@pytest.fixture
def assert_equal(record_property):
    def check(found, expected):
        record_property("largest_difference", (found - expected).abs().max().item())
        assert_close(found, expected, atol=1e-12, rtol=0)

    return check


def test_qk_norm_comes_after_the_bias_and_before_rope(assert_equal):
    layer = build(name="mha", qk_norm=True, qkv_bias=True)
    heads = []
    for q, k, v in zip(*map(per_head, (layer.to_query, layer.to_key, layer.to_value)), strict=True):
        q, k = rope(rms_norm(q, layer.query_norm.weight)), rope(rms_norm(k, layer.key_norm.weight))
        heads.append(attend(q @ k.T / HEAD_DIM**0.5, v))
    assert_equal(run(layer), layer.out(torch.cat(heads, dim=1)))


def test_eg_mla(assert_equal):
    layer = build(name="eg_mla", kv_rank=6, rope_dim=4, gate_dim=5)
    latent = rms_norm(layer.down(X), layer.latent_norm.weight)
    gated = layer.up(latent) * layer.gate_up(layer.gate.weight[IDS[0]])
    centered = gated - gated.mean(dim=1, keepdim=True)
    normed = rms_norm(centered, layer.gate_norm.weight) + layer.gate_norm.bias
    heads = []
    for q, kv in zip(per_head(layer.to_query), normed.chunk(HEADS, dim=1), strict=True):
        logits = q[:, :HEAD_DIM] @ kv[:, :HEAD_DIM].T + rope(q[:, HEAD_DIM:]) @ rope(layer.to_rotary_key(X)).T
        heads.append(attend(logits / (HEAD_DIM + 4) ** 0.5, kv[:, HEAD_DIM:]))
    assert_equal(run(layer), layer.out(torch.cat(heads, dim=1)))


def test_eg_mla_without_gate_and_norm_is_mla(assert_equal):
    gated, plain = build(name="eg_mla"), build(name="mla")
    gated.load_state_dict(plain.state_dict(), strict=False)
    gated.gate_up.register_forward_hook(lambda module, inputs, gate: torch.ones_like(gate))
    gated.gate_norm = nn.Identity()
    assert_equal(run(gated), run(plain))


@pytest.mark.parametrize("qk_norm", [False, True])
def test_lrkv_multiplied_out_is_mha(qk_norm, assert_equal):
    lrkv, mha = build(name="lrkv", rank=3, qk_norm=qk_norm), build(name="mha", qk_norm=qk_norm)
    weights = lrkv.state_dict()
    for kind in ("key", "value"):
        shared = weights[f"to_{kind}.weight"]
        downs, bases = weights.pop(f"to_{kind}_residual.weight").chunk(HEADS), weights.pop(f"{kind}_basis")
        weights[f"to_{kind}.weight"] = torch.cat([shared + b @ u for b, u in zip(bases, downs, strict=True)])
    mha.load_state_dict(weights)
    assert_equal(run(lrkv), run(mha))


@pytest.mark.parametrize("form", ["full", "factored"])
def test_lrkv_of_rank_zero_is_mqa(form, assert_equal):
    lrkv, mqa = build(name="lrkv", rank=0, rope=form), build(name="mqa")
    mqa.load_state_dict({name: t for name, t in lrkv.state_dict().items() if t.numel()})
    assert_equal(run(lrkv), run(mqa))


def test_lrkv_factored(assert_equal):
    layer = build(name="lrkv", rank=4, rope="factored")
    queries, keys, values = map(per_head, (layer.to_query, layer.to_key_residual, layer.to_value_residual))
    heads = []
    for h, q in enumerate(queries):
        logits = rope(q) @ rope(layer.to_key(X)).T + rope(q @ layer.key_basis[h]) @ rope(keys[h]).T
        heads.append(attend(logits / HEAD_DIM**0.5, layer.to_value(X) + values[h] @ layer.value_basis[h].T))
    assert_equal(run(layer), layer.out(torch.cat(heads, dim=1)))


def test_tpa(assert_equal):
    layer = build(name="tpa", rank=3)

    def mixed(mixture, vectors):
        return sum(mixture[:, r, None] * vector for r, vector in enumerate(vectors(X).chunk(3, dim=1))) / 3

    heads = []
    for q, a, b in zip(
        *map(per_head, (layer.to_query, layer.to_key_mixture, layer.to_value_mixture)), strict=True
    ):
        # The whole key is rotated here, and its factor in the layer.
        logits = rope(q) @ rope(mixed(a, layer.to_key_vectors)).T
        heads.append(attend(logits / HEAD_DIM**0.5, mixed(b, layer.to_value_vectors)))
    assert_equal(run(layer), layer.out(torch.cat(heads, dim=1)))


@pytest.mark.parametrize(("rope_dim", "tied"), [(None, 4), (2, 6), (8, 0)])
def test_gta(rope_dim, tied, assert_equal):
    layer = build(name="gta", rope_dim=rope_dim)
    first, second = layer.to_state(X).chunk(2, dim=1)
    heads = []
    for q, state in zip(per_head(layer.to_query), (first, first, second, second), strict=True):
        logits = q[:, :tied] @ state[:, :tied].T + rope(q[:, tied:]) @ rope(layer.to_rotary_key(X)).T
        heads.append(attend(logits / HEAD_DIM**0.5, state))
    assert_equal(run(layer), layer.out(torch.cat(heads, dim=1)))


def test_differential_rounds_an_odd_number_of_heads_up(assert_equal):
    odd = Recipe.parse("differential").build(LayerSpec(WIDTH, HEADS - 1, HEAD_DIM)).double()
    even = build(name="differential")
    odd.load_state_dict(even.state_dict())
    assert_equal(run(odd), run(even))


@every_variant
def test_only_relative_positions_matter(variant):
    # Blocks and the first tokens count from a document's start, so a selection gets room for all keys.
    layer = build(**variant | ({"top_k": 99} if "top_k" in variant else {}))
    assert_close(run(layer, start=1000), run(layer), atol=1e-10, rtol=0)


@every_variant
def test_bilinear_forms_give_the_logits_between_tokens_at_one_position(variant):
    layer = build(**variant)
    forms = layer.bilinear_forms()
    if variant["name"] in ("eg_mla", "tpa", "nsa") or not shares_a_cache(variant):
        assert forms is None
        return
    # The forms leave out norms, biases and a separate rotary key.
    for name, module in list(layer.named_children()):
        if isinstance(module, nn.RMSNorm):
            setattr(layer, name, nn.Identity())
        elif isinstance(module, nn.Linear):
            module.bias = None
    if variant["name"] in ("mla", "dsa_mla"):
        nn.init.zeros_(layer.to_rotary_key.weight)
    tokens = Tokens(IDS, torch.full_like(IDS, 5))
    keys, _ = layer.expand(layer.memory(X[None], tokens), tokens)
    keys = keys.repeat_interleave(HEADS // keys.shape[2], dim=2)
    logits = torch.einsum("bthd,bshd->hts", layer.query(X[None], tokens), keys)
    assert_close(X @ forms[0] @ forms[1].mT @ X.T, logits)


def test_rope_in_bf16_tells_positions_256_and_257_apart():
    ones = torch.ones(258, HEAD_DIM, dtype=torch.float64)
    positions = torch.arange(258)[None]
    rotated = Tokens(positions, positions).rotate(ones[None].bfloat16())[0]
    assert not torch.equal(rotated[256], rotated[257])
    assert_close(rotated.double(), rope(ones), atol=1e-2, rtol=0)
