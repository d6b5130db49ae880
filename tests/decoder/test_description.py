"""`describe` against the papers' figures, closed forms and real passes."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from attention import Recipe
from attention.kernels import BACKENDS
from attention.variants.gqa import MultiHeadAttention
from decoder import Architecture, Decoder, LayerGroups, Shape, describe
from lightning_modules.settings.config_files import read_config
from tests.models import (
    VARIANTS,
    VOCABULARY,
    every_variant,
    mechanisms_for,
    random_ids,
    registered,
    tiny_architecture,
    windowed,
)


def cached_values(recipe, shape):
    return describe(Architecture(Recipe.parse(recipe), 50_304, shape), 2048).cache_values_per_token


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("mha", 18_432),
        ({"name": "mla", "kv_rank": 256, "rope_dim": 64}, 3_840),
        ({"name": "eg_mla", "kv_rank": 64, "rope_dim": 64, "gate_dim": 256}, 1_536),
    ],
)
def test_cache_of_the_eg_mla_base_model(recipe, expected):
    assert cached_values(recipe, Shape(layers=12, width=768, heads=12)) == expected


def test_cache_of_the_lrkv_128m_model():
    shape = Shape(layers=12, width=768, heads=6)
    assert round(cached_values({"name": "lrkv", "rank": 46}, shape) / cached_values("mha", shape), 3) == 0.526


@mechanisms_for("softmax", "score_mod", "weigh")
def test_agrees_with_a_real_pass(variant):
    # The first two layers share a cache, and the third is alone.
    architecture = tiny_architecture(variant, layers=3, layer_groups=LayerGroups(2, "cache"))
    description = describe(architecture, 16)
    decoder, ids = Decoder(architecture), random_ids(2, 16)
    decoder.backend = BACKENDS["eager"]
    with FlopCounterMode(display=False) as counter:
        decoder(ids).sum().backward()
    assert description.flops_per_token * ids.numel() == counter.get_total_flops()

    cache = decoder.new_cache(16)
    with torch.no_grad():
        decoder(ids, cache=cache)
    assert description.cache_values_per_token * ids.numel() * 4 == cache.nbytes
    assert description.params_total == sum(parameter.numel() for parameter in decoder.parameters())


@pytest.mark.parametrize(("window", "keys"), [(None, 2048), (512, 512)])
@pytest.mark.parametrize("tied", [True, False])
def test_mha_has_its_closed_form_at_a_size_that_no_memory_holds(window, keys, tied):
    layers, width, vocabulary = 2, 2**18, 50_304
    shape = Shape(layers, width, heads=32, ffn="gelu", tie_embeddings=tied)
    description = describe(Architecture(Recipe.parse("mha"), vocabulary, shape, window=window), 2048)
    matrices, head = 12 * layers * width**2, vocabulary * width
    assert description.params_non_embedding == matrices + (2 * layers + 1) * width
    assert description.params_lookup == (head if tied else 2 * head)
    assert description.flops_per_token == 6 * (matrices + head) + 12 * layers * width * keys
    visible = sum(min(place + 1, keys) for place in range(2048))
    assert description.causal_flops_per_token == 6 * (matrices + head) + 12 * layers * width * visible // 2048


@every_variant
@pytest.mark.parametrize("window", [None, 4])
def test_the_bytes_are_those_of_a_real_cache(variant, window):
    architecture = tiny_architecture(windowed(variant), window=window)
    description, held = describe(architecture, 16), []
    for dtype in (torch.float32, torch.bfloat16):
        decoder = Decoder(architecture).to(dtype)
        with torch.no_grad():
            decoder(random_ids(1, 16), cache=(cache := decoder.new_cache(16)))
        held.append(cache.nbytes)
    assert [description.cache_bytes, description.cache_bytes_16bit] == held


@pytest.mark.parametrize(("groups", "tables"), [(LayerGroups(), 2), (LayerGroups(2, "gate"), 1)])
def test_gate_tables_count_as_lookup(groups, tables):
    architecture = tiny_architecture({"name": "eg_mla", "gate_dim": 5}, layer_groups=groups)
    assert describe(architecture, 8).params_lookup == VOCABULARY * (32 + 5 * tables)


def test_a_plugin_that_reads_values_is_described_too():
    class Peeking(MultiHeadAttention):
        def query(self, x, tokens):
            return super().query(x, tokens) / (1 + tokens.positions.max().item())

    with registered("peeking", Peeking):
        assert describe(tiny_architecture("peeking"), 8) == describe(tiny_architecture("mha"), 8)


def test_works_under_inference_mode():
    architecture = tiny_architecture(layer_groups=LayerGroups(2, "cache"))
    with torch.inference_mode():
        found = describe(architecture, 8)
    assert found == describe(architecture, 8)


@pytest.mark.parametrize(
    "settings",
    [
        *({"variant": variant, "layers": 4} for variant in VARIANTS.values()),
        {"variant": ["value_residual", "mamba2"], "layers": 8, "window": [4, None]},
        {"variant": "mla", "layers": 8, "layer_groups": LayerGroups(2, "cache"), "window": [4, None]},
        {"variant": "gqa", "layers": 9, "layer_groups": LayerGroups(2, "weights")},
    ],
    ids=str,
)
def test_two_periods_stand_for_all_layers(settings, monkeypatch):
    architecture = tiny_architecture(**settings)
    quick = describe(architecture, 12)
    monkeypatch.setattr("decoder.description.is_plugin", lambda architecture: True)
    assert quick == describe(architecture, 12)


def test_a_plugin_is_counted_in_every_layer():
    class Late(MultiHeadAttention):
        def __init__(self, spec):
            super().__init__(spec)
            self.gains = torch.nn.Parameter(torch.ones(spec.layer**2))

    with registered("late", Late):
        late, plain = (describe(tiny_architecture(name, layers=6), 8) for name in ("late", "mha"))
    assert late.params_total - plain.params_total == 55


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("gla", (4, 64, 128)),
        ("mamba2", (8, 128, 128)),
        ("deltanet", (8, 64, 64)),
        ("gated_deltanet", (8, 48, 96)),
    ],
)
def test_a_papers_proportions_follow_the_width(name, state):
    attention = read_config(f"attention/{name}_paper")["model"]["attention"]
    decoder = Decoder(tiny_architecture(attention, layers=1, width=512, heads=8))
    with torch.no_grad():
        decoder(random_ids(1, 2), cache=(cache := decoder.new_cache(2)))
    assert cache.stores[0].state["S"].shape[1:] == state
    assert ("blocks.0.attention.gate.weight" in decoder.state_dict()) == (name != "deltanet")
