"""Recurrent layers, lookback and hybrids in the decoder: their cache, their size and their analysis."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from attention import ConfigError, Recipe, ShortConv
from attention.kernels import BACKENDS
from attention.variants.gqa import MultiHeadAttention
from decoder import (
    Decoder,
    Edges,
    LayerGroups,
    ablate_heads,
    describe,
    knock_out,
    record,
    scale_edges,
    watch_logits,
)
from tests.models import (
    HYBRID,
    every_recurrence,
    gradients,
    mechanisms_for,
    packed,
    random_ids,
    registered,
    tiny_architecture,
    tiny_decoder,
)

WIDTH, HEADS, HEAD_DIM = 32, 4, 8


class Smeared(MultiHeadAttention):
    """Looks back at its own inputs and at the first layer's memory."""

    lookback, reads_first_memory = 2, True

    def __init__(self, spec):
        super().__init__(spec)
        self.conv = ShortConv(spec.width, 3)

    def query(self, x, tokens):
        return super().query(self.conv(x, tokens), tokens)

    def memory(self, x, tokens):
        memory = super().memory(x, tokens)
        if tokens.first_memory:
            memory["v"] = memory["v"] + tokens.shift(tokens.first_memory["v"], 2)
        return memory


@pytest.fixture(autouse=True)
def _smeared():
    with registered("smeared", Smeared):
        yield


NETWORKS = {
    "hybrid": {"variant": HYBRID, "layers": 4, "window": 3},
    "smeared": {"variant": "smeared", "layers": 3, "window": [2, None, 4]},
    "shared-cache": {"variant": "smeared", "layers": 4, "layer_groups": LayerGroups(2, "weights")},
    "after-a-recurrence": {"variant": ["mamba2", "smeared", "kda", "forgetting"], "layers": 4},
}
every_network = pytest.mark.parametrize("settings", NETWORKS.values(), ids=list(NETWORKS))


@every_network
@torch.no_grad()
def test_dropped_and_repeated_rows_keep_their_state_and_their_inputs(settings):
    decoder, ids = tiny_decoder(**settings).double(), random_ids(5, 80)
    positions = packed([80], [1, 1, 78], [40, 40], [71, 9], [80])
    expected, cache, rows = decoder(ids, positions), decoder.new_cache(80), torch.arange(5)

    def feed(start, end):
        found = decoder(ids[rows, start:end], positions[rows, start:end], cache)
        assert_close(found, expected[rows, start:end], atol=1e-10, rtol=0)

    for span in [(0, 1), (1, 2), (2, 69), (69, 70)]:
        feed(*span)
    rows = rows[cache.compact([1, 3, 4])]
    feed(70, 71)
    feed(71, 73)
    cache.select(order := torch.tensor([2, 0, 0, 1]))
    rows = rows[order]
    feed(73, 80)


@every_network
@pytest.mark.parametrize("cached", [0, 1, 6])
@torch.no_grad()
def test_a_pass_that_fails_leaves_the_state_and_the_inputs(settings, cached):
    decoder, ids = tiny_decoder(**settings).double(), random_ids(2, 12)
    cache = decoder.new_cache(12)
    if cached:
        decoder(ids[:, :cached], cache=cache)
    with decoder.norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        decoder(random_ids(2, 4, seed=1), cache=cache)
    assert_close(decoder(ids[:, cached:], cache=cache), decoder(ids)[:, cached:])


@every_recurrence
@torch.no_grad()
def test_the_allocated_bytes_do_not_grow_with_the_context(variant):
    decoder = tiny_decoder(variant)
    # Linear attention has one more channel, for its denominator.
    keys = variant.get("heads", HEADS) * variant.get("key_dim", HEAD_DIM)
    state = keys * (variant.get("value_dim", HEAD_DIM) + (variant["name"] == "linear"))
    state *= 2 if variant["name"] == "mesanet" else 1
    expected = 2 * (state + decoder.blocks[0].attention.lookback * WIDTH)
    for length in (5, 300):
        cache = decoder.new_cache(10**12)
        for ids in random_ids(3, length).split([length - 1, 1], dim=1):
            decoder.hidden(ids, cache=cache)
            assert cache.nbytes == 3 * expected * 4
        description = describe(decoder.architecture, length)
        assert (description.cache_values_per_token, description.state_values) == (0, expected)


def test_a_hybrid_has_both_sizes():
    description = describe(tiny_architecture(HYBRID, layers=8), 100)
    assert description.cache_values_per_token == 2 * 2 * 2 * HEAD_DIM
    assert description.state_values == 6 * (HEADS * HEAD_DIM**2 + 3 * WIDTH)


@mechanisms_for("recurrence")
def test_flops_are_those_of_the_loop_and_of_torchs_convolutions(variant):
    decoder, ids = Decoder(tiny_architecture(variant)), random_ids(1, 16)
    decoder.backend = BACKENDS["eager"]
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        decoder(ids, cache=(cache := decoder.new_cache(16)))
        for conv in (one for one in decoder.modules() if isinstance(one, ShortConv)):
            nn.Conv1d.forward(conv, torch.zeros(1, conv.in_channels, 16 + conv.kernel_size[0] - 1))
    # The loop writes to the state with an elementwise product, which the counter does not see.
    writes = sum(2 * store.state["S"].numel() for store in cache.stores)
    writes *= 2 if variant["name"] in ("deltaproduct", "gated_deltanet2", "rwkv7") else 1
    assert describe(decoder.architecture, 16).flops_per_token == 3 * (
        counter.get_total_flops() // 16 + writes
    )


@every_recurrence
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.filterwarnings("error")
def test_bf16_is_about_as_exact_as_rounding_the_weights(variant, precision):
    """No fixed bound would do: a norm on each head magnifies any rounding in a document's first tokens."""
    decoder, ids = Decoder(tiny_architecture(variant, head_dim=32)), random_ids(4, 100)

    def gradient(mixed=False):
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            loss = decoder.loss(ids, ids.roll(1))
        return torch.cat([t.flatten().float() for t in gradients(decoder, loss).values()])

    exact = gradient()
    found = gradient(mixed=True) if precision == "bf16-mixed" else decoder.bfloat16() and gradient()
    rounded = decoder.bfloat16().float() and gradient()
    assert (found - exact).norm() <= 3 * (rounded - exact).norm() + 0.02 * exact.norm()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"variant": HYBRID, "layers": 6}, "lists 4 attentions, which do not repeat evenly over 6"),
        ({"variant": HYBRID, "layers": 4, "layer_groups": LayerGroups(2)}, "layers 2 to 3 form a group"),
        ({"variant": "gla", "layer_groups": LayerGroups(2, "cache")}, "no KV cache that layers could share"),
        ({"variant": "gla", "window": 4}, "reaches only recurrent layers"),
        ({"variant": ["gla", "mha"], "window": [4, None]}, "reaches only recurrent layers"),
        ({"variant": ["mla", "value_residual"]}, "needs a first layer that has values"),
        ({"variant": []}, "one or more attentions"),
        ({"variant": [["gla", "mha"], "mha"]}, "Each entry"),
        ({"variant": ["gla", {"kv_heads": 2}]}, "Each entry"),
        ({"variant": ["gla", "flash"]}, "Unknown attention 'flash'"),
        ({"variant": {"name": "gla+gqa", "kv_heads": 2}}, "Give it inside the list"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, words):
    with pytest.raises(ConfigError, match=words):
        describe(tiny_architecture(**settings), 8)


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        (HYBRID, "3xgated_deltanet+gqa"),
        (["GLA", "mha", "gla"], "gla+mha+gla"),
        (["mha"] * 2, "mha+mha"),
        (["mha"], "mha"),
    ],
)
def test_a_hybrid_is_named_for_its_pattern(pattern, name):
    recipe = Recipe.parse(pattern)
    assert recipe.name == name
    assert recipe == Recipe.parse(name) == Recipe.parse(recipe.to_dict())


def test_each_layer_of_a_hybrid_starts_as_it_would_among_its_own_kind():
    hybrid = Decoder(tiny_architecture([{"name": "gqa", "kv_heads": 1}, "kda"], layers=4))
    alone = [Decoder(tiny_architecture(name, layers=4)) for name in ("mqa", "kda")]
    for layer, block in enumerate(hybrid.blocks):
        assert_close(block.state_dict(), alone[layer % 2].blocks[layer].state_dict(), atol=0, rtol=0)


EDGES = Edges(torch.arange(9).expand(2, -1) == 2)


@pytest.mark.parametrize(
    "analysis",
    [
        lambda decoder, layers: knock_out(decoder, EDGES, layers),
        lambda decoder, layers: scale_edges(decoder, EDGES, 0.5, layers),
        lambda decoder, layers: record(decoder, "weights", layers),
        lambda decoder, layers: watch_logits(decoder, lambda *_: None, layers),
    ],
)
def test_an_analysis_of_attention_weights_names_the_recurrent_layers(analysis):
    decoder = tiny_decoder(["gla", "alibi"], layers=4)
    refusal = r"have none: 0 \(gla\), 2 \(gla\). The layers that have them are \[1, 3\]"
    with pytest.raises(ConfigError, match=refusal), analysis(decoder, None):
        pass
    with analysis(decoder, [1, 3]):
        assert decoder(random_ids(2, 9)).isfinite().all()


def test_ablating_a_recurrent_head_equals_zeroing_its_projection():
    decoder, ids = tiny_decoder("gated_deltanet"), random_ids(2, 9)
    with ablate_heads(decoder, {1: [2]}):
        found = decoder(ids)
    decoder.blocks[1].attention.out.weight.detach()[:, 2 * HEAD_DIM : 3 * HEAD_DIM] = 0
    assert_close(found, decoder(ids))


def test_recorded_weights_have_the_bias_and_leave_out_the_sink():
    decoder, ids = tiny_decoder(["alibi", {"name": "gqa", "sinks": True}]), random_ids(2, 9)
    with record(decoder, "weights") as weights:
        found = decoder(ids)
    assert_close(found, decoder(ids))
    assert_close(weights[0].sum(dim=-1), torch.ones(2, HEADS, 9))
    assert weights[1].sum(dim=-1).max() < 1
