"""Attentions that select their keys, against a loop over queries, their dense bases and their own passes."""

import random
from itertools import product

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from attention import ConfigError, Mask, Selection, Tokens
from attention.kernels import BACKENDS, Kernel, flex, gather, interface
from attention.operations.selection import Chosen
from attention.variants.alibi import Alibi
from attention.variants.gqa import GroupedQueryAttention
from decoder import describe, record
from decoder.generation.stepping import decode_step
from studies.bench import peak_bytes
from tests.models import (
    SPARSE,
    VARIANTS,
    gradients,
    packed,
    random_ids,
    registered,
    tiny_architecture,
    tiny_decoder,
)

SELECTING = {name: variant for name, variant in VARIANTS.items() if variant["name"] in SPARSE}
every_selection = pytest.mark.parametrize("variant", SELECTING.values(), ids=list(SELECTING))
DSA = {"name": "dsa", "top_k": 4}


def best(scores, t, selection):
    """The keys of the query t, from the scores of its finished blocks. Of equals, the newest block wins."""
    size = selection.block_size
    own = list(range(t // size * size, t + 1)) if size > 1 else []
    blocks = range((t + 1 - len(own)) // size)

    def rank(n):
        return n * size < selection.keep_first or (n + 1) * size > t + 1 - selection.keep_recent, scores[n], n

    chosen = sorted(blocks, key=rank, reverse=True)[: (selection.top_k - len(own)) // size]
    return own + [n * size + offset for n in chosen for offset in range(size)]


def by_formula(layer, x):
    length, name, size = x.shape[1], type(layer).__name__, layer.selection.block_size
    tokens = Tokens(torch.zeros(1, length), torch.arange(length)[None])
    (q,), (k,), (v,) = layer.query(x, tokens), *layer.memory(x, tokens).values()
    heads = x.new_zeros(length, 4, 8)
    for t, h in product(range(length), range(4)):

        def over(keys, values, query=q[t, h]):
            return (keys @ query / 8**0.5).softmax(0) @ values

        keys, values = k[:, h // 2], v[:, h // 2]
        blocks, of_values = (one[: (t + 1) // size * size].view(-1, size, 8) for one in (keys, values))
        scores = blocks.mean(1) @ q[t, h]
        if name == "Quest":
            scores = torch.maximum(blocks.amin(1) * q[t, h], blocks.amax(1) * q[t, h]).sum(-1)
        if name == "NativeSparseAttention":
            scores = (blocks.mean(1) @ q[t, h // 2 * 2 : h // 2 * 2 + 2].T / 8**0.5).softmax(0).mean(1)
        chosen = best(scores, t, layer.selection)
        heads[t, h] = over(keys[chosen], values[chosen])
        if name == "NativeSparseAttention":
            near = slice(max(t + 1 - layer.local, 0), t + 1)
            parts = over(blocks.mean(1), of_values.mean(1)), heads[t, h], over(keys[near], values[near])
            heads[t, h] = layer.gate(x[0, t]).sigmoid().view(4, 3)[h] @ torch.stack(parts)
    return layer.out(heads.flatten(1))


@pytest.mark.parametrize(
    "variant",
    [
        {"name": "moba", "top_k": 12, "block_size": 4},
        {"name": "moba", "top_k": 14, "block_size": 4, "keep_first": 1, "keep_recent": 3},
        {"name": "quest", "top_k": 6, "block_size": 3},
        {"name": "quest", "top_k": 3, "block_size": 1, "keep_recent": 1},
        {"name": "nsa", "top_k": 12, "block_size": 3, "local": 5},
    ],
    ids=str,
)
@torch.no_grad()
def test_each_equals_a_loop_over_its_queries(variant):
    decoder, ids = tiny_decoder(variant, layers=1).double(), random_ids(1, 29)
    with record(decoder, "attention") as found:
        decoder(ids)
    block = decoder.blocks[0]
    assert_close(found[0][0], by_formula(block.attention, block.attention_norm(decoder.embedding(ids))))


@pytest.mark.parametrize(
    ("name", "base"), [("dsa", "gqa"), ("dsa_mla", "mla"), ("moba", "gqa"), ("quest", "gqa")]
)
@pytest.mark.parametrize("top_k", [21, 1000])
def test_with_room_for_every_key_it_is_its_dense_base(name, base, top_k):
    sparse, dense = tiny_decoder({"name": name, "top_k": top_k}).double(), tiny_decoder(base).double()
    assert not dense.load_state_dict(sparse.state_dict(), strict=False).missing_keys
    # Documents of that length in a longer row, so that it has to choose.
    ids, positions = random_ids(2, 45), packed([21, 21, 3], [5, 19, 21])
    assert_close(sparse(ids, positions), dense(ids, positions))


@every_selection
@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_packing_padding_and_chunks_change_nothing_around_the_block_size(variant, seed, monkeypatch):
    draw, decoder = random.Random(seed), tiny_decoder(variant).double()
    size = decoder.blocks[0].attention.selection.block_size
    lengths = [max(draw.randrange(1, 9) * size + draw.choice([-1, 0, 1]), 1) for _ in range(4)]
    lengths = [*[1] * draw.randrange(4), *lengths, 40]
    ids, positions = random_ids(1, sum(lengths), seed), packed(lengths)
    alone = torch.cat([decoder(document) for document in ids.split(lengths, dim=1)], dim=1)
    monkeypatch.setattr(interface, "CPU_SCORES", 1)
    monkeypatch.setattr(gather, "CPU_PAIRS", 1)
    assert_close(decoder(ids, positions), alone)
    cache = decoder.new_cache(ids.shape[1], chunk=size + draw.choice([0, 1, 35]))
    found = [decoder.hidden(ids[:, :-9], positions[:, :-9], cache)]
    found += [
        decode_step(decoder, column, cache, draw.choice([None, 256]))[:, None] for column in ids[:, -9:].T
    ]
    assert_close(decoder.logits(torch.cat(found, dim=1)), alone)


@every_selection
def test_queries_in_blocks_give_the_gradients_of_the_reference(variant, monkeypatch):
    decoder, ids, positions = tiny_decoder(variant).double(), random_ids(2, 70), packed([70], [1, 40, 29])

    def results(backend):
        decoder.backend, log = BACKENDS[backend], {}
        return gradients(decoder, decoder.loss(ids, ids.flip(1), positions, log)), log

    expected = results("eager")
    monkeypatch.setattr(interface, "CPU_SCORES", 1)
    monkeypatch.setattr(gather, "CPU_PAIRS", 1)
    assert_close(results("sdpa"), expected)


class Plain(GroupedQueryAttention):
    """It detaches nothing itself, and its scores read the attention's own keys and queries too."""

    def __init__(self, spec, block_size: int = 1):
        super().__init__(spec)
        self.selection = Selection(6, block_size)
        self.index_query, self.index_key = nn.Linear(spec.width, 8), nn.Linear(spec.width, 8, bias=False)

    def memory(self, x, tokens):
        return super().memory(x, tokens) | {"mine": self.index_key(x)}

    def select(self, x, query, pooled, tokens):
        keys = pooled["mine"] + pooled["k"].mean(dim=2)
        return ((self.index_query(x) + query.mean(dim=2)) @ keys.mT)[:, None]


@pytest.mark.parametrize(
    "variant",
    [
        DSA,
        DSA | {"warmup_steps": 1},
        DSA | {"name": "dsa_mla", "q_rank": 6},
        "plain",
        {"name": "plain", "block_size": 2},
    ],
    ids=str,
)
def test_each_loss_reaches_only_its_own_parameters(variant):
    with registered("plain", Plain):
        decoder, ids = tiny_decoder(variant), random_ids(2, 20)
    hidden, terms = decoder.through(decoder.contexts(ids, None, recording=True))
    named = dict(decoder.named_parameters())
    for loss, of_indexer in ((hidden.sin().sum(), False), (sum(terms.values()).sum(), True)):
        found = torch.autograd.grad(loss, list(named.values()), retain_graph=True, allow_unused=True)
        assert [one is not None for one in found] == [("index_" in name) == of_indexer for name in named]


@pytest.mark.parametrize("step", [2, 3])
def test_the_indexers_loss_is_its_divergence_from_the_mean_weights(step):
    decoder, ids = tiny_decoder(DSA | {"warmup_steps": 3}, layers=1).double(), random_ids(2, 15)
    decoder.steps_trained, log, layer = step, {}, decoder.blocks[0].attention
    with record(decoder, "weights") as weights:
        decoder.loss(ids, ids, log=log)
    x, tokens = decoder.blocks[0].attention_norm(decoder.embedding(ids)), Tokens(ids, packed([15], [15]))
    shares, scores = weights[0].mean(dim=1), layer.select(x, None, layer.memory(x, tokens), tokens)[:, 0]
    assert (shares[:, -1] > 0).sum(dim=-1).tolist() == [15 if step < 3 else 4] * 2
    predicted = scores.masked_fill(shares == 0, -torch.inf).log_softmax(dim=-1)
    expected = (shares * (shares.log() - predicted)).nansum(dim=-1).mean()
    assert_close(log["added_loss/indexer/layer_0"], expected.detach())


@torch.no_grad()
def test_of_equal_scores_the_newest_win_under_any_score_mod():
    class Tied(Alibi):
        def __init__(self, spec):
            super().__init__(spec)
            self.selection = Selection(5)

        def select(self, x, query, pooled, tokens):
            return (
                x.new_zeros(len(x), 1, x.shape[1], pooled["k"].shape[1]) * pooled["k"][:, None, None, :, 0, 0]
            )

    with registered("tied", Tied):
        decoder, ids = tiny_decoder("tied").double(), random_ids(2, 20)
    expected, cache = tiny_decoder("alibi", window=5).double()(ids), decoder.new_cache(20)
    assert_close(torch.cat([decoder(part, cache=cache) for part in ids.split([18, 1, 1], 1)], 1), expected)


@pytest.mark.parametrize("variant", [DSA, SELECTING["quest-top_k=6-block_size=3"]], ids=str)
@torch.no_grad()
def test_a_step_reads_no_value_that_it_has_not_selected(variant):
    decoder, ids = tiny_decoder(variant, layers=1), random_ids(1, 61)
    with record(decoder, "weights") as weights:
        expected = decoder(ids)[:, -1]
    decoder(ids[:, :-1], cache=(cache := decoder.new_cache(61)))
    unread = weights[0][0, :, -1].sum(dim=0) == 0
    unread[-1] = False
    for name in "kv":
        cache.stores[0].entries.tensors[name][:, unread] = torch.nan
    assert unread.sum() > 30
    assert_close(decoder(ids[:, -1:], cache=cache)[:, 0], expected)


@pytest.mark.parametrize("name", ["dsa", "moba", "nsa"])
def test_training_memory_grows_with_the_context(name, monkeypatch):
    monkeypatch.setattr(interface, "CPU_SCORES", 2**15)
    monkeypatch.setattr(gather, "CPU_PAIRS", 2**15)
    monkeypatch.setattr("attention.kernels.sdpa.CPU_PAIRS", 2**15)
    decoder, peaks = tiny_decoder(name, layers=1, heads=2), []
    for ids in (random_ids(1, 256), random_ids(1, 1024)):
        peaks.append(peak_bytes(lambda ids=ids: decoder.loss(ids, ids).backward(), ids.device))
    assert peaks[1] < 4.5 * peaks[0]


@pytest.mark.parametrize(
    ("variant", "cached", "read"),
    [
        ("gqa", 32, 1024 * 32),
        ("dsa", 40, 64 * 32 + 1024 * 8),
        ("moba", 33, 2 * 64 * 32 + 64 * 16),
        ("nsa", 36, (64 + 16) * 32 + 128 * 32),
    ],
)
def test_describe_counts_what_is_cached_and_what_a_step_reads(variant, cached, read):
    found = describe(tiny_architecture(variant, layers=1), 1024)
    assert (found.cache_values_per_token, found.read_values_per_token) == (cached, read)
    assert found.cache_bytes == 4 * 1024 * cached


def test_describe_counts_the_selected_pairs_and_the_scores():
    dense, sparse = (describe(tiny_architecture(name, layers=1), 1024) for name in ("gqa", "dsa"))
    indexer = 2 * 32 * (4 * 8 + 4 + 8) + 1024 * 2 * 4 * (8 + 1)
    assert sparse.flops_per_token == dense.flops_per_token + 3 * (indexer - (1024 - 64) * 4 * 32)


@pytest.mark.parametrize(("size", "groups", "window"), [(1, 1, None), (4, 2, None), (3, 4, 50)])
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_flex_attention_sees_the_same_keys(size, groups, window, monkeypatch):
    monkeypatch.setattr(flex, "_is_fused", lambda: True)
    monkeypatch.setattr(flex, "_compile", lambda function: function)
    monkeypatch.setattr(flex, "Gather", None)
    generator, positions = torch.Generator().manual_seed(0), packed([128], [1, 70, 57])
    query, keys, values = torch.randn(3, 2, 128, 4, 8, generator=generator)
    own, inside = torch.arange(128)[None], positions[:, None, :, None]
    back = torch.rand(2, groups, 128, 60, generator=generator).argsort(-1)[..., :9] + 1
    back = torch.cat([back, 0 * back[..., :1]], dim=-1) * size + inside % size
    chosen = Chosen((own[..., None] - back).where(back <= inside, -(2**30)).int(), size, own, 128)
    found, expected = (
        Kernel(BACKENDS[name], Mask(positions, window), chosen=chosen)(query, keys, values)
        for name in ("flex", "eager")
    )
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("variant", "settings", "cause"),
    [
        (DSA | {"top_k": 0}, {}, "whole number from 1"),
        (DSA | {"keep_first": 3, "keep_recent": 2}, {}, "cannot hold the 5"),
        ({"name": "moba", "top_k": 8}, {}, "cannot hold the 16"),
        (DSA | {"reuse": True}, {}, "Layer 0 reuses"),
        ([DSA, DSA | {"reuse": True}], {"window": [9, None]}, "same window"),
    ],
)
def test_a_senseless_selection_is_refused(variant, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        tiny_decoder(variant, **settings)


def test_a_dense_plugin_keeps_its_own_use_of_these_names():
    class Older(GroupedQueryAttention):
        selection = "top"

        def pool(self, t, size):
            return t

    class Submodules(GroupedQueryAttention):
        def __init__(self, spec):
            super().__init__(spec)
            self.pool, self.select, self.selection = nn.Identity(), nn.Identity(), nn.Identity()

        def output(self, heads, x):
            return super().output(self.pool(self.select(self.selection(heads))), x)

    class Forgetful(GroupedQueryAttention):
        select = Plain.select

    for kind in (Older, Submodules):
        with registered("mine", kind):
            assert_close(tiny_decoder("mine")(random_ids(1, 5)), tiny_decoder("gqa")(random_ids(1, 5)))
    with registered("mine", Forgetful), pytest.raises(ConfigError, match="no effect without"):
        tiny_decoder("mine")
