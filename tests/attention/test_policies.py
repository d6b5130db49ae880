"""Cache policies, against the full cache, masked full passes, lone rows and their formulas."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from attention import ConfigError, Eviction, register_policy
from attention.cache.quantization import Quantization
from attention.plugins.policies import POLICIES, Policy, policies_of, with_controls
from attention.variants.gqa import MultiHeadAttention
from decoder import LayerGroups, record
from decoder.check.policies import masked_as_streaming
from decoder.generation.decoding import generate_ids
from decoder.generation.prefill import prefill
from decoder.generation.scoring import score
from tests.models import every_softmax, pools_blocks, random_ids, registered, tiny_decoder

EVICTIONS = [name for name, kind in POLICIES.items() if issubclass(kind, Eviction)]
LAYOUTS = {
    "gqa": {"variant": "gqa"},
    "latent": {"variant": "mla"},
    "windows": {"variant": "gqa", "window": [45, 5]},
    "shared": {"variant": "gqa", "layer_groups": LayerGroups(2, "cache")},
    "indexer": {"variant": {"name": "dsa", "top_k": 10}},
    "hybrid": {"variant": ["gated_deltanet", "forgetting"]},
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=list(LAYOUTS))


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def small(name, budget=12):
    if name == "kivi":
        return {"name": name, "exact": 3, "chunk": 32}
    own = {"keep_recent": 3} if name.startswith("snapkv") else {}
    return {"name": name, "budget": budget, "chunk": 7} | own | ({"exact": 3} if "+" in name else {})


def fed(decoder, ids, policy, prompt):
    cache = decoder.new_cache(ids.shape[1], policy=policy)
    return torch.cat(
        [decoder(part, cache=cache) for part in (ids[:, :prompt], *ids[:, prompt:].split(1, 1))], 1
    )


@pytest.mark.parametrize("name", EVICTIONS)
@every_layout
def test_a_budget_above_the_length_gives_the_full_caches_logits(name, layout):
    decoder, ids = tiny_decoder(**layout).double(), random_ids(2, 18)
    assert_close(fed(decoder, ids, small(name, 18), 15), decoder(ids), atol=1e-10, rtol=0)


@every_softmax
@pytest.mark.parametrize("window", [None, 11])
def test_streaming_equals_a_full_pass_under_the_same_mask(variant, window):
    decoder, ids = tiny_decoder(variant, window=window).double(), random_ids(2, 26)
    if pools_blocks(variant):
        with pytest.raises(ConfigError, match="selects whole blocks"):
            decoder.new_cache(26, policy=small("streaming"))
        return
    starts = [0, 1, 8, 15, 22, 23, 24, 25]  # The prompt's chunks count from its end.
    expected = decoder.logits(decoder.hidden(ids, mask=masked_as_streaming(starts, 26, 8, window)))
    assert_close(fed(decoder, ids, small("streaming", 8), 22), expected, atol=1e-10, rtol=0)
    assert (expected - decoder(ids)).abs().max() > 1e-4


@pytest.mark.parametrize("name", [*sorted(set(POLICIES) - {"random"}), "h2o+kivi"])
@every_layout
def test_a_row_in_a_padded_batch_equals_that_row_alone(name, layout):
    decoder = tiny_decoder(**layout).double()
    prompts = [random_ids(1, length, length)[0].tolist() for length in (75, 9, 41)]
    answers = [random_ids(1, length, length)[0].tolist() for length in (2, 16, 5)]
    full = prefill(decoder, prompts, 0, answers).nats
    decoder.cache_policy = Policy.parse(small(name))
    together = prefill(decoder, prompts, 4, answers)
    assert together.nats != pytest.approx(full, abs=1e-8, rel=0)
    assert [one.nats for one in score(decoder, prompts, answers)] == pytest.approx(together.nats, abs=1e-9)
    steps = list(generate_ids(decoder, prompts, 5, finished=lambda row, ids: row == 0, start=together))
    for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        alone = prefill(decoder, [prompt], 4, [answer])
        assert_close(together.hidden[row], alone.hidden[0], atol=1e-9, rtol=0)
        assert together.nats[row] == pytest.approx(alone.nats[0], abs=1e-9)
        written = [step[row] for step in steps if row in step]
        assert written == [step[0] for step in generate_ids(decoder, [prompt], len(written), start=alone)]


def formula(name, keys, weights):
    """`[B, S, G]`, from keys `[B, S, G, D]` and weights `[B, 2 G, S, S]`."""
    if name == "snapkv":
        pooled = functional.avg_pool1d(weights[:, :, -3:, :-3].mean(2), 5, 1, 2)
        by_head = functional.pad(pooled, (0, 3), value=torch.inf)
    else:
        by_head = (
            weights.sum(2) if name == "h2o" else weights[:, :, -1].mean(1, keepdim=True).expand(-1, 4, -1)
        )
    scores = by_head.unflatten(1, (2, 2)).mean(2).mT.clone()
    if name == "key_norm":
        scores = -keys.norm(dim=-1)
    if name == "key_diff":
        scores = -functional.cosine_similarity(keys, functional.normalize(keys, dim=-1).mean(1, True), dim=-1)
    scores[:, 30 - {"h2o": 6, "tova": 1}.get(name, 0) :] = torch.inf
    return scores


@pytest.mark.parametrize("name", ["h2o", "snapkv", "tova", "key_norm", "key_diff"])
def test_each_head_keeps_the_keys_that_the_formula_picks(name):
    decoder, ids = tiny_decoder("gqa", layers=1).double(), random_ids(2, 30)
    with record(decoder, "weights") as weights:
        decoder(ids, cache=(full := decoder.new_cache(30)))
    decoder(ids, cache=(cache := decoder.new_cache(30, policy=small(name) | {"chunk": 30})))
    keys = full.stores[0].entries.tensors["k"]
    scores = formula(name, keys, weights[0]) + 1e-12 * torch.arange(30)[:, None]  # The first layer has ties.
    places = scores.topk(12, dim=1).indices.sort(dim=1).values
    assert_close(cache.stores[0].held["memory/k"], keys.take_along_dim(places[..., None], dim=1))


def test_the_weight_received_and_the_queries_add_up_over_passes():
    found = []

    class Watching(Eviction):
        kept_queries = 3

        def score(self, seen):
            found.append((seen.received, seen.weights))
            return seen.positions

    decoder, ids = tiny_decoder("gqa", layers=1).double(), random_ids(2, 9)
    with record(decoder, "weights") as weights:
        decoder(ids)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(POLICIES, "watching", Watching)
        fed(decoder, ids, {"name": "watching", "budget": 9, "keep_recent": 3, "chunk": 4}, 6)
    assert_close(found[-1], (weights[0].sum(2).unflatten(1, (2, 2)).mean(2).mT, weights[0][:, :, -3:]))


@pytest.mark.parametrize("name", [*EVICTIONS, "h2o+kivi"])
def test_the_bytes_stay_at_the_budget(name):
    decoder, sizes = tiny_decoder("gqa", layers=1, head_dim=64), []
    for length in (150, 1500):
        decoder(
            random_ids(1, length),
            cache=(cache := decoder.new_cache(length, policy={"name": name, "budget": 128})),
        )
        sizes.append(cache.nbytes)
    queries = 32 * 4 * 64 * 4 * (name == "snapkv")
    assert sizes[0] == sizes[1] <= 1.1 * 128 * 2 * 2 * 64 * 4 + queries


@pytest.mark.parametrize(("window", "most"), [(None, 2048 / 4), (256, 256 / 2)])
def test_kivi_holds_a_quarter_and_stays_close(window, most):
    decoder, ids = tiny_decoder("gqa", head_dim=32, window=window), random_ids(1, 2048)
    expected, errors = decoder(ids), []
    for bits in (8, 2, 4):
        cache = decoder.new_cache(2048, policy={"name": "kivi", "bits": bits})
        errors.append((decoder(ids, cache=cache) - expected).abs().mean())
    assert cache.nbytes <= most * 2 * 2 * 2 * 32 * 4
    assert 0 < 4 * errors[0] < errors[2] < errors[1] / 3


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("size", [6, 32, 96])
def test_a_rounded_value_is_within_half_a_step(bits, size):
    t, rounding = torch.randn(3, 5, size, generator=torch.Generator().manual_seed(bits)), Quantization(bits)
    t[0] = 2
    parts = rounding.encode(t)
    error = (rounding.decode(parts, size, t.dtype) - t).unflatten(-1, (parts["step"].shape[-1], -1)).abs()
    assert (error <= parts["step"][..., None].abs() / 2 + 2**-7 * t.abs().max()).all()
    assert parts["codes"].shape[-1] == -(-size * bits // 8)


def test_kivi_rounds_keys_by_channel_and_values_by_token():
    decoder, ids = tiny_decoder("mha", layers=1), random_ids(1, 64)
    decoder(ids, cache=(full := decoder.new_cache(64)))
    decoder(ids, cache=(cache := decoder.new_cache(64, policy="kivi")))
    keys, values = (full.stores[0].entries.tensors[name][0, :32].flatten(1) for name in "kv")
    assert_close(cache.stores[0].held["low/k"].flatten(), keys.amin(dim=0).bfloat16())
    assert_close(cache.stores[0].held["low/v"].flatten(), values.amin(dim=1).bfloat16())


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ("h2o", "needs `kv_cache.budget`"),
        ("h20", "Unknown cache policy"),
        ({"budget": 4}, "needs a policy's name"),
        ({"name": "h2o", "budget": 0}, "from 1"),
        ({"name": "h2o", "budget": 0.5}, "cannot be 0.5"),
        ({"name": "h2o", "budget": 8, "pool": 3}, "no argument pool"),
        ({"name": "streaming", "budget": 3}, "cannot hold the first 4"),
        ({"name": "h2o+tova", "budget": 8}, "Only an eviction and kivi"),
        ({"name": "kivi", "bits": 3}, "2, 4 or 8"),
        ({"name": "kivi", "chunk": 50}, "multiple of 32"),
    ],
)
def test_a_senseless_policy_is_refused(policy, cause):
    with pytest.raises(ConfigError, match=cause):
        tiny_decoder().new_cache(9, policy=policy)


def test_an_attention_that_cannot_take_an_eviction_is_named():
    class ByIndex(MultiHeadAttention):
        def score_mod(self, memory, tokens):
            return lambda score, batch, head, query, key: score - (query - key)

    with registered("by_index", ByIndex), pytest.raises(ConfigError, match="by_index cannot take h2o"):
        tiny_decoder("by_index").new_cache(9, policy=small("h2o"))
    with pytest.raises(ConfigError, match="every layer here is recurrent"):
        tiny_decoder("gla").new_cache(9, policy="kivi")
    with pytest.raises(ConfigError, match="is taken"):
        register_policy("h2o")(type("HeavyHitters", (Eviction,), {}))


def test_lists_give_each_combination_and_each_budget_a_control():
    found = with_controls(policies_of({"name": ["h2o", "kivi"], "budget": [8, 16], "bits": 2}))
    assert [one and one.label for one in found] == [
        *(None, "h2o budget=8", "h2o budget=16", "kivi bits=2"),
        *("random budget=8", "random budget=16"),
    ]
