"""The static decoding step against one full pass, for every attention: as it is, and as one graph."""

import copy
import pickle
import random
from itertools import pairwise

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

from attention import Attention, ConfigError
from attention.cache.ring import Ring, Step
from attention.kernels import BACKENDS, Backend, Mask
from attention.kernels.kernel import PerTask
from attention.kernels.sdpa import SDPA
from attention.kernels.self_test import self_test
from attention.variants.gqa import GroupedQueryAttention
from decoder import LayerGroups, compile_decoding, record
from decoder.generation import stepping
from decoder.generation.decoding import generate_ids
from decoder.generation.stepping import bucket, decode_step
from tests.models import (
    HYBRID,
    VARIANTS,
    is_recurrent,
    packed,
    random_ids,
    registered,
    shares_a_cache,
    tiny_decoder,
)

LENGTH = 14


@pytest.fixture(autouse=True)
def _without_gradients():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def assert_steps_equal_one_pass(decoder, step, prompt=2, capacity=LENGTH + 3):
    """The second row is padded."""
    ids, cache = random_ids(2, LENGTH), decoder.new_cache(capacity)
    positions = packed([LENGTH], [1] * (prompt - 1) + [LENGTH + 1 - prompt])
    decoder.hidden(ids[:, :prompt], positions[:, :prompt], cache)
    found = [step(decoder, column, cache).clone() for column in ids[:, prompt:-2].T]
    found += decoder.hidden(ids[:, -2:], cache=cache).unbind(1)
    expected = decoder.hidden(ids, positions)[:, prompt:]
    assert_close(torch.stack(found, dim=1), expected, atol=1e-10, rtol=0)


def uncompiled(decoder, ids, cache):
    return decode_step(decoder, ids, cache, span=(cache.length // 4 + 1) * 4)


def layouts(variant):
    yield {}
    if not is_recurrent(variant):
        yield {"window": [4, None, 1]}
    if shares_a_cache(variant):
        yield {"window": [3, 6, 5], "layer_groups": LayerGroups(2, "cache")}


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_static_steps_equal_one_pass(variant):
    for layout in layouts(variant):
        decoder = tiny_decoder(variant, layers=3, **layout).double()
        for step, prompt in ((uncompiled, 2), (uncompiled, 7), (decode_step, 3)):
            assert_steps_equal_one_pass(decoder, step, prompt)


@pytest.mark.slow
@pytest.mark.parametrize("variant", [*VARIANTS.values(), HYBRID[-2:]], ids=[*VARIANTS, "hybrid"])
def test_all_steps_are_one_graph(variant):
    recurrent = isinstance(variant, dict) and is_recurrent(variant)
    decoder = tiny_decoder(variant, window=None if recurrent else [None, 4]).double()
    compile_decoding(decoder, backend=(counter := CompileCounter()), fullgraph=True)
    assert_steps_equal_one_pass(decoder, decode_step)
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["mla", "forgetting", HYBRID[-2:]], ids=str)
def test_the_writes_survive_functionalisation(variant):
    decoder = tiny_decoder(variant, window=[None, 4]).double()
    compile_decoding(decoder, backend="aot_eager", fullgraph=True)
    assert_steps_equal_one_pass(decoder, decode_step)


@pytest.mark.slow
def test_further_buckets_and_capacities_share_a_second_graph(monkeypatch):
    monkeypatch.setattr(stepping, "SMALLEST_BUCKET", 3)
    decoder = tiny_decoder("gqa", layers=1).double()
    compile_decoding(decoder, backend=(counter := CompileCounter()), fullgraph=True)
    for capacity in (20, 30, 40):
        assert_steps_equal_one_pass(decoder, decode_step, capacity=capacity)
    assert counter.frame_count <= 3


def test_buckets_are_few_and_at_most_a_third_is_unused():
    sizes = sorted({bucket(length) for length in range(1, 2**15 + 1)})
    assert sizes[:5] == [256, 384, 512, 768, 1024]
    assert len(sizes) == 15
    assert all(bucket(low) == low and bucket(low + 1) == high for low, high in pairwise(sizes))


class ShiftsInExpand(GroupedQueryAttention):
    def expand(self, memory, tokens):
        return memory["k"] + tokens.shift(memory["k"]), memory["v"]


@pytest.mark.parametrize("window", [None, 4])
def test_a_plugin_that_reads_neighbours_gets_its_tokens_in_order(window):
    with registered("shifts", ShiftsInExpand):
        decoder = tiny_decoder("shifts", window=window).double()
    assert not decoder.keys_in_any_order
    for step in (uncompiled, decode_step):
        assert_steps_equal_one_pass(decoder, step)


class BreaksTheGraph(GroupedQueryAttention):
    def query(self, x, tokens):
        torch._dynamo.graph_break()
        return super().query(x, tokens)


@pytest.mark.slow
def test_a_plugin_that_breaks_the_graph_still_decodes_correctly():
    with registered("breaks", BreaksTheGraph):
        decoder = tiny_decoder("breaks", window=[None, 4]).double()
    compile_decoding(decoder, backend="eager")
    assert_steps_equal_one_pass(decoder, decode_step)


def test_a_plugin_that_only_projects_takes_any_order():
    class Projects(Attention): ...

    assert Projects(tiny_decoder().architecture.spec(0)).keys_in_any_order


@pytest.mark.parametrize("variant", ["mha", {"name": "mla", "kv_rank": 32}], ids=["mha", "mla"])
def test_a_step_does_not_copy_a_full_window(variant):
    decoder = tiny_decoder(variant, layers=1, head_dim=64, window=256)
    cache, ids = decoder.new_cache(400), random_ids(2, 301)
    decoder(ids[:, :-1], cache=cache)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as step:
        decode_step(decoder, ids[:, -1], cache)
    largest = max(event.nbytes() for event in step.profiler.kineto_results.events())
    assert largest < 0.25 * min(stored.nbytes for stored in cache.stores[0].entries.tensors.values())


@pytest.mark.parametrize("variant", ["gqa", "eg_mla", "forgetting", HYBRID[-2:]], ids=str)
def test_a_step_reads_nothing_from_the_device(variant):
    """Meta tensors have no values, so any read would raise."""
    decoder = tiny_decoder(variant, window=[None, 4]).to("meta")
    ids, cache = random_ids(2, 6).to("meta"), decoder.new_cache(9)
    decoder.hidden(ids, cache=cache)
    assert uncompiled(decoder, ids[:, 0], cache).shape == (2, 32)


def test_recorded_weights_stay_in_the_tokens_order():
    decoder, ids = tiny_decoder(window=4).double(), random_ids(1, 7)
    decoder(ids[:, :-1], cache=(cache := decoder.new_cache(9)))
    with record(decoder, "weights") as weights:
        decode_step(decoder, ids[:, -1], cache)
        found = weights[1][..., -4:]
        decoder(ids)
    assert_close(found, weights[1][..., -1:, -4:])


def test_a_static_step_refuses_what_an_ordinary_one_does():
    decoder, ids = tiny_decoder(learned_positions=4), random_ids(2, 4)
    compile_decoding(decoder, backend="eager")
    decoder(ids, cache=(cache := decoder.new_cache(9)))
    with pytest.raises(ConfigError, match="learned 4 positions"):
        decode_step(decoder, ids[:, 0], cache)
    decoder(ids[:, :3], cache=(cache := decoder.new_cache(3)))
    with pytest.raises(ConfigError, match="holds 2 sequences"):
        decode_step(decoder, ids[:1, 0], cache)
    with pytest.raises(ValueError, match="made for 3 tokens"):
        decode_step(decoder, ids[:, 0], cache)


@pytest.mark.parametrize("window", [None, 3])
def test_generation_gives_the_same_tokens_as_rows_finish(window):
    decoder, prompts = tiny_decoder("mla", window=window).double(), [[1, 2, 3, 4], [5], [1, 2, 7]]

    def generate():
        return list(generate_ids(decoder, prompts, 8, finished=lambda index, ids: len(ids) == 2 + 3 * index))

    expected = generate()
    compile_decoding(decoder, backend=(counter := CompileCounter()), fullgraph=True)
    assert generate() == expected
    assert counter.frame_count == 1


@pytest.mark.parametrize("seed", range(20))
def test_a_ring_gives_the_newest_tokens_in_order_whatever_is_appended_or_undone(seed):
    generator = random.Random(seed)
    ring, given = Ring(window := generator.randint(1, 6)), []
    for number in range(12):
        new, start = [10 * number + n for n in range(generator.randint(1, 8))], len(given)
        undo, end = ring.mark(start, start + len(new)), start + len(new)
        places = ring.places(Step(torch.arange(start, end), end, static=False, in_order=True, capacity=96))
        assert ring.append({"n": torch.tensor([new])}, places)["n"][0].tolist() == given[-window:] + new
        if generator.random() < 0.3:
            undo()
        else:
            given += new


def generated(decoder, prompts, count=6, **options):
    return list(generate_ids(decoder, prompts, count, **options))


@pytest.mark.slow
def test_a_hook_counts_whenever_it_is_added_and_in_a_copy():
    decoder = tiny_decoder(layers=1, tie_embeddings=False).double()
    plain = generated(decoder, [[1, 2]])

    def steered(one):
        with one.blocks[0].ffn.register_forward_hook(lambda module, given, output: output + 50):
            return generated(one, [[1, 2]])

    expected = steered(decoder)
    assert expected[1:] != plain[1:]
    compile_decoding(decoder, backend="eager")
    for one in (decoder, copy.deepcopy(decoder), pickle.loads(pickle.dumps(decoder))):
        assert [generated(one, [[1, 2]]), steered(one), generated(one, [[1, 2]])] == [plain, expected, plain]


class IgnoresBlocked(Backend):
    def __call__(self, query, keys, values, mask, scale):
        return BACKENDS["eager"](query, keys, values, Mask(mask.positions, mask.window), scale)


class AlignsTheFirstQuery(Backend):
    def __call__(self, query, keys, values, mask, scale):
        keys, values = (tuple(part[:, : query.shape[1]] for part in parts) for parts in (keys, values))
        return BACKENDS["eager"](query, keys, values, mask, scale)


class ReadsThePositions(Backend):
    """As the manual allows a user's kernel to."""

    def __call__(self, query, keys, values, mask, scale):
        own = mask if mask.blocked else Mask(mask.positions, mask.window)
        return BACKENDS["eager"](query, keys, values, own, scale)


def test_a_users_kernel_decodes_from_a_ring():
    decoder = tiny_decoder("gqa", window=[4, None]).double()
    decoder.backend = ReadsThePositions()
    for step in (uncompiled, decode_step):
        assert_steps_equal_one_pass(decoder, step, prompt=7)


@pytest.mark.parametrize("kernel", [IgnoresBlocked(), AlignsTheFirstQuery()], ids=["blocked", "cache"])
def test_the_self_test_tries_what_generation_asks_of_a_kernel(kernel):
    assert "differed" in self_test(kernel, torch.device("cpu"), torch.float32, 8)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["alibi", "low_rank"])
def test_batches_of_like_lengths_share_a_graph(variant):
    decoder = tiny_decoder(variant, layers=1)
    compile_decoding(decoder, backend=(counter := CompileCounter()), fullgraph=True)
    for length in (600, 610, 700):
        generated(decoder, [[1] * length], 2)
    assert counter.frame_count == 1


@pytest.mark.slow
def test_a_finished_row_does_not_run_past_the_learned_positions():
    decoder, prompts = tiny_decoder(layers=1, learned_positions=16).double(), [[1] * 14, [2]]
    expected = generated(decoder, prompts, 10, finished=lambda index, ids: index == 0)
    compile_decoding(decoder, backend="eager")
    assert generated(decoder, prompts, 10, finished=lambda index, ids: index == 0) == expected


@pytest.mark.slow
def test_a_compiled_step_reuses_the_tensors_of_a_cache_only_once_that_has_ended():
    decoder = tiny_decoder(["gqa", "gated_deltanet"]).double()
    compile_decoding(decoder, backend="eager")

    def stepped(seed):
        ids = random_ids(2, 6, seed)
        decoder.hidden(ids[:, :-1], cache=(cache := decoder.new_cache(9)))
        assert_close(decode_step(decoder, ids[:, -1], cache), decoder.hidden(ids)[:, -1])
        return cache, [t.data_ptr() for held in cache.holdings for t in held.values()]

    cache, first = stepped(0)
    assert set(first).isdisjoint(stepped(1)[1])
    del cache
    assert stepped(2)[1] == first


def test_a_kernel_may_ask_for_static_steps_over_a_long_cache():
    class Counting(SDPA):
        static_from, shapes = 300, set()

        def __call__(self, query, keys, values, mask, scale):
            self.shapes.add(keys[0].shape[:2])
            return super().__call__(query, keys, values, mask, scale)

    decoder, prompts = tiny_decoder().double(), [[1, 2, 3] * 100, [4, 5]]
    expected = generated(decoder, prompts, finished=lambda index, ids: index == 1)
    decoder.backend = PerTask({"step": Counting()})
    assert generated(decoder, prompts, finished=lambda index, ids: index == 1) == expected
    assert Counting.shapes == {(2, 384)}
