"""The cache of every attention: its logits, its size, and what a step copies."""

import copy
import random

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

from attention import Cache, ConfigError, Mask
from attention.kernels import BACKENDS
from decoder import LayerGroups
from tests.models import VARIANTS, packed, random_ids, shares_a_cache, tiny_decoder

HEADS, HEAD_DIM, CAPACITY = 4, 8, 14

# Per token and layer, with each default worked out for this shape.
VALUES = {
    "mha": lambda: 2 * HEADS * HEAD_DIM,
    "gqa": lambda kv_heads=2, **_: 2 * kv_heads * HEAD_DIM,
    "mqa": lambda: 2 * HEAD_DIM,
    "low_rank": lambda: 2 * HEAD_DIM,
    "mla": lambda kv_rank=8, rope_dim=4, **_: kv_rank + rope_dim,
    "eg_mla": lambda kv_rank=8, rope_dim=4: kv_rank + rope_dim,
    "lrkv": lambda rank=2, **_: 2 * (HEAD_DIM + HEADS * rank),
    "gated": lambda kv_heads=4: 2 * kv_heads * HEAD_DIM,
    "differential": lambda: 2 * HEADS * HEAD_DIM,
    "tpa": lambda rank=2: 2 * rank * (HEADS + HEAD_DIM),
    "alibi": lambda: 2 * HEADS * HEAD_DIM,
    "forgetting": lambda: 2 * HEADS * HEAD_DIM + HEADS,
    "value_residual": lambda: 2 * HEADS * HEAD_DIM,
    **dict.fromkeys(("sigmoid", "softpick", "stick_breaking"), lambda: 2 * HEADS * HEAD_DIM),
    "dsa": lambda **_: 4 * HEAD_DIM + 8,
    "dsa_mla": lambda **_: 8 + 4 + 8,
    **dict.fromkeys(("moba", "quest", "nsa"), lambda **_: 4 * HEAD_DIM),
    "gta": lambda kv_heads=2, rope_dim=4: kv_heads * HEAD_DIM + rope_dim,
}

# What the first two of three layers share, the window, and the tokens that each layer then has room for.
LAYOUTS = [
    *[(share, None, [14, 14, 14]) for share in (None, "weights", "out")],
    *[(share, [2, 6, None], [2, 6, 14]) for share in (None, "weights", "out")],
    (None, 4, [4, 4, 4]),
    ("cache", None, [14, 0, 14]),
    ("cache", 4, [4, 0, 4]),
    ("cache", [2, 6, None], [6, 0, 14]),
    ("cache", [3, None, 1], [14, 0, 1]),
    ("cache", [6, 2, 99], [6, 0, 14]),
]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def feed(decoder, cache, ids, sizes):
    return torch.cat([decoder(chunk, cache=cache) for chunk in ids.split(sizes, dim=1)], dim=1)


def allocated(store):
    return sum(stored.untyped_storage().nbytes() for stored in store.entries.tensors.values())


# Which tokens a layer keeps does not depend on the attention, so one attention takes every layout.
SOFTMAX = [name for name, variant in VARIANTS.items() if shares_a_cache(variant)]
CASES = [(name, *layout) for name in SOFTMAX for layout in (LAYOUTS[0], LAYOUTS[4], LAYOUTS[9])]
CASES += [("eg_mla", *layout) for layout in LAYOUTS if ("eg_mla", *layout) not in CASES]


@pytest.mark.parametrize(("name", "share", "window", "room"), CASES, ids=[str(case[:3]) for case in CASES])
def test_logits_equal_one_pass_and_bytes_equal_the_formula(name, share, window, room):
    variant = VARIANTS[name]
    groups = LayerGroups(2, share) if share else None
    decoder = tiny_decoder(variant, layers=3, layer_groups=groups, window=window).double()
    values = VALUES[variant["name"]](**{key: value for key, value in variant.items() if key != "name"})
    room = [tokens and max(tokens, variant.get("block_size", 1)) for tokens in room]
    cache = decoder.new_cache(CAPACITY)

    def assert_bytes(rows):
        assert [allocated(store) for store in cache.stores] == [rows * tokens * values * 8 for tokens in room]
        # Each layer pools for itself, over the whole capacity.
        pooled = {"moba": 2, "quest": 4, "nsa": 4}.get(variant["name"], 0) * HEAD_DIM
        blocks = 3 * pooled * -(-CAPACITY // variant.get("block_size", 1))
        assert cache.nbytes == rows * (sum(room) * values + blocks) * 8

    ids = random_ids(5, 12)
    expected = decoder(ids)
    assert_close(feed(decoder, cache, ids[:2], [5, 3, 1, 3]), expected[:2], atol=1e-11, rtol=0)
    assert_bytes(rows=2)

    cache.reset()
    assert_close(feed(decoder, cache, ids[2:, :8], [5, 3]), expected[2:, :8], atol=1e-11, rtol=0)
    assert_bytes(rows=3)

    cache.select(torch.tensor([2, 0]))
    assert_close(feed(decoder, cache, ids[[4, 2], 8:], [1, 3]), expected[[4, 2], 8:], atol=1e-11, rtol=0)
    assert_bytes(rows=2)


def test_a_window_bounds_the_cache_however_long_the_sequence():
    decoder, ids = tiny_decoder("mqa", window=4).double(), random_ids(1, 60)
    cache = decoder.new_cache(10**12)
    assert_close(feed(decoder, cache, ids, [30] + [1] * 30), decoder(ids))
    assert cache.nbytes == 2 * 4 * VALUES["mqa"]() * 8


def test_more_tokens_than_the_capacity_are_refused():
    decoder = tiny_decoder()
    with pytest.raises(ValueError, match="made for 4 tokens and cannot hold 5"):
        feed(decoder, decoder.new_cache(4), random_ids(1, 5), [4, 1])


def failing_in(part):
    def call(decoder, ids, cache):
        def interrupt(*_):
            raise KeyboardInterrupt

        with decoder.get_submodule(part).register_forward_hook(interrupt):
            decoder(ids, torch.zeros_like(ids), cache)

    return call


BAD_CALLS = {
    "stops-early": lambda decoder, ids, cache: decoder.hidden(ids, cache=cache, depth=1),
    "too-deep": lambda decoder, ids, cache: decoder.hidden(ids, cache=cache, depth=3),
    "negative-depth": lambda decoder, ids, cache: decoder.hidden(ids, depth=-1),
    "fewer-rows": lambda decoder, ids, cache: decoder(ids[:1], cache=cache),
    "one-position": lambda decoder, ids, cache: decoder(ids, ids[:, :1], cache),
    "overflow": lambda decoder, ids, cache: decoder(ids.repeat(1, 9), ids.repeat(1, 9), cache),
    "a-copy": lambda decoder, ids, cache: copy.deepcopy(decoder)(ids, cache=cache),
    "another-decoder": lambda decoder, ids, cache: tiny_decoder(window=[4, None]).double()(ids, cache=cache),
    "a-mask": lambda decoder, ids, cache: decoder.hidden(ids, cache=cache, mask=Mask()),
    "a-scalar-row": lambda decoder, ids, cache: cache.select(torch.tensor(0)),
    "first-block-fails": failing_in("blocks.0.ffn"),
    "norm-fails": failing_in("norm"),
}


@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=list(BAD_CALLS))
@pytest.mark.parametrize("length", [2, 6])
def test_a_call_that_fails_leaves_the_cache_as_it_was(call, length):
    decoder, ids = tiny_decoder(window=[4, None]).double(), random_ids(2, 12)
    cache = decoder.new_cache(12)
    decoder(ids[:, :5], cache=cache)
    with pytest.raises((ValueError, KeyboardInterrupt)):
        call(decoder, random_ids(2, length, seed=1), cache)
    assert not cache.has_boundaries
    assert_close(feed(decoder, cache, ids[:, 5:], [1, 6]), decoder(ids)[:, 5:])


@pytest.mark.parametrize("cached", [0, 2])
def test_a_failure_before_the_window_is_full_is_undone(cached):
    decoder, ids = tiny_decoder(window=4).double(), random_ids(2, 9)
    cache = decoder.new_cache(9)
    if cached:
        decoder(ids[:, :cached], cache=cache)
    with pytest.raises(KeyboardInterrupt):
        failing_in("norm")(decoder, random_ids(2 if cached else 3, 3, seed=1), cache)
    assert_close(decoder(ids[:, cached:], cache=cache), decoder(ids)[:, cached:])


@pytest.mark.parametrize("windows", [[None], [None, 2]])
def test_a_cache_with_too_little_room_for_a_layer_is_refused(windows):
    with pytest.raises(ConfigError, match="another decoder"):
        tiny_decoder()(random_ids(1, 5), cache=Cache(8, windows))


def test_one_row_of_positions_serves_every_row_of_a_cache():
    decoder, ids = tiny_decoder().double(), random_ids(2, 6)
    cache = decoder.new_cache(6)
    decoder(ids[:, :3], torch.arange(3)[None], cache)
    cache.select(torch.tensor([1]))
    assert_close(decoder(ids[1:, 3:], cache=cache), decoder(ids)[1:, 3:])


def test_a_backward_pass_appends_nothing():
    decoder, ids = tiny_decoder().double(), random_ids(2, 6)
    decoder.activation_checkpointing = True
    cache = decoder.new_cache(12)
    with torch.enable_grad():
        decoder(ids[:, :3], cache=cache).sum().backward()
    assert_close(decoder(ids[:, 3:], cache=cache), decoder(ids)[:, 3:])


def largest_allocation_of_a_step(variant, backend):
    """As a share of the smallest cached tensor. The profiler also sees copies inside torch's operators."""
    decoder = tiny_decoder(variant, layers=1, head_dim=64)
    decoder.backend = BACKENDS[backend]
    cache, ids = decoder.new_cache(260), random_ids(2, 257)
    decoder(ids[:, :-1], cache=cache)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as step:
        decoder(ids[:, -1:], cache=cache)
    largest = max(event.nbytes() for event in step.profiler.kineto_results.events())
    return largest / min(stored.nbytes for stored in cache.stores[0].entries.tensors.values())


@pytest.mark.parametrize("backend", ["eager", "sdpa"])
@pytest.mark.parametrize(
    "variant",
    [
        *[VARIANTS[name] for name in ("mha", "gqa", "mqa", "gated", "differential", "gta")],
        {"name": "mla", "kv_rank": 32},
        {"name": "lrkv", "rope": "factored"},
    ],
    ids=lambda variant: variant["name"],
)
def test_a_step_copies_nothing_of_the_caches_size(variant, backend):
    assert largest_allocation_of_a_step(variant, backend) < 0.25


@pytest.mark.parametrize("name", ["eg_mla", "lrkv", "tpa"])
def test_that_measure_sees_the_attentions_that_rebuild_their_keys(name):
    assert largest_allocation_of_a_step(name, "sdpa") > 1


@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_steps_follow_any_change_to_the_rows_or_positions(seed):
    generator, decoder = random.Random(seed), tiny_decoder().double()
    ids, positions, cache = (
        random_ids(6, 3),
        packed([3], [1, 2], [2, 1], [3], [1, 2], [2, 1]),
        decoder.new_cache(80),
    )
    decoder(ids, positions, cache)
    for step in range(30):
        change, rows = generator.choice(["select", "compact", "undo", "restart", None]), range(len(ids))
        new, given = random_ids(len(ids), 1, step), None
        if change == "select":
            cache.select(kept := torch.tensor(generator.choices(rows, k=5)))
        elif change == "compact":
            kept = cache.compact(generator.sample(rows, max(len(ids) - 1, 1)))
        else:
            kept = list(rows)
        ids, positions, new = ids[kept], positions[kept], new[kept]
        following = positions[:, -1:] + 1
        if change == "undo":
            undo = cache.mark()
            decoder(new, 0 * following, cache)
            decoder(new, cache=cache)
            undo()
        elif change == "restart":
            following = given = following * (new % 2)
        ids, positions = torch.cat([ids, new], dim=1), torch.cat([positions, following], dim=1)
        assert_close(decoder(new, given, cache), decoder(ids, positions)[:, -1:])
