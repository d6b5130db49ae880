"""However tokens reach a cache, they get the states of one full pass. Long passes take linear memory."""

import random
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

from attention.kernels import sdpa
from decoder import Edges, LayerGroups, knock_out, network, record
from decoder.generation.stepping import decode_step
from studies.bench import peak_bytes
from tests.models import (
    VARIANTS,
    gradients,
    is_recurrent,
    packed,
    random_ids,
    shares_a_cache,
    tiny_decoder,
)

LENGTH, ROWS = 24, 4


def drawn_decoder(draw, variant):
    other = draw.choice([variant, variant, *VARIANTS.values()]) if draw.random() < 0.5 else variant
    if "value_residual" in (variant["name"], other["name"]):  # It needs a first layer like itself.
        other = variant
    softmax = [not is_recurrent(one) for one in (variant, other)]
    window = draw.choice([None, 1, 3, 7, [2, 9], [5, None]]) if softmax[0] else None
    groups = (
        LayerGroups(2, "cache")
        if shares_a_cache(variant) and other == variant and draw.random() < 0.3
        else None
    )
    pattern = variant if other == variant else [variant, other]
    return tiny_decoder(pattern, window=window, layer_groups=groups).double()


def drawn_positions(draw):
    """Rows with padding on the left, and then documents. The last third continues the last of them."""
    rows = []
    for _ in range(ROWS):
        starts = {*range(draw.choice([0, 0, 5]) + 1), *draw.sample(range(2 * LENGTH // 3), draw.randrange(3))}
        rows.append([end - start for start, end in pairwise([*sorted(starts), LENGTH])])
    return packed(*rows) if draw.random() < 0.7 else packed(*[[LENGTH]] * ROWS)


@pytest.mark.parametrize("seed", range(4 * len(VARIANTS)))
@torch.no_grad()
def test_drawn_chunks_and_steps_equal_the_full_pass(seed):
    draw = random.Random(seed)
    decoder = drawn_decoder(draw, list(VARIANTS.values())[seed % len(VARIANTS)])
    ids, positions = random_ids(ROWS, LENGTH, seed), drawn_positions(draw)
    expected = decoder.hidden(ids, positions)
    cache = decoder.new_cache(LENGTH + draw.randrange(9), chunk=draw.choice([None, 2, 5]))
    while (start := cache.length) < LENGTH:
        part = slice(start, min(start + draw.choice([1, 1, 1, 2, 6, 11]), LENGTH))
        continues = positions[:, max(start, 1) : part.stop].all()
        if start and draw.random() < 0.2:
            undo = cache.mark()
            decoder.hidden(ids[:, part].flip(0), 0 * positions[:, part], cache)
            undo()
        if start and continues and part.stop == start + 1:
            span = draw.choice([None, start + 1 + draw.randrange(12)])
            found = decode_step(decoder, ids[:, start], cache, span)[:, None]
        else:
            found = decoder.hidden(ids[:, part], None if continues else positions[:, part], cache)
        assert_close(found, expected[:, part], atol=1e-9, rtol=0)
        if draw.random() < 0.15:
            kept = cache.compact(draw.sample(range(len(ids)), max(len(ids) - 1, 1)))
        elif draw.random() < 0.15:
            cache.select(kept := torch.tensor(draw.choices(range(len(ids)), k=3)))
        else:
            continue
        ids, positions, expected = ids[kept], positions[kept], expected[kept]


@pytest.mark.parametrize("window", [None, 5])
def test_a_long_pass_in_blocks_has_the_same_logits_and_gradients(window, monkeypatch):
    decoder, ids = tiny_decoder("gqa", window=window).double(), random_ids(2, 90)
    positions = packed([90], [1, 1, 50, 38])

    def results():
        with knock_out(decoder, Edges(ids % 3 == 0), [1]):
            loss = decoder.loss(ids, ids.flip(1), positions)
        return loss, gradients(decoder, loss)

    expected = results()
    monkeypatch.setattr(sdpa, "CPU_PAIRS", 100)
    assert_close(results(), expected)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    ("variant", "window", "padding"), [("mha", 8, 0), ("mha", None, 9), ("alibi", None, 0), ("sigmoid", 8, 0)]
)
@torch.no_grad()
def test_memory_grows_with_the_length_under_any_mask(variant, window, padding, cached, monkeypatch):
    monkeypatch.setattr(sdpa, "CPU_PAIRS", 2**16)
    monkeypatch.setattr(network, "CPU_CHUNK", 512)
    decoder, peaks = tiny_decoder(variant, layers=1, heads=1, window=window), []
    for length in (1024, 4096):
        ids, positions = (
            random_ids(1, length),
            packed([1] * padding + [length - padding]) if padding else None,
        )
        given = ids, positions, decoder.new_cache(length) if cached else None
        peaks.append(peak_bytes(lambda given=given: decoder.hidden(*given), ids.device))
    assert peaks[1] < 4.5 * peaks[0]


@torch.no_grad()
def test_a_recording_sees_the_whole_of_a_prompt_that_would_be_read_in_chunks():
    decoder = tiny_decoder()
    with record(decoder, "ffn") as found:
        decoder(random_ids(1, 9), cache=decoder.new_cache(9, chunk=4))
    assert found[0].shape[1] == 9


def test_dropping_rows_leaves_each_heads_cache_as_one_matrix():
    decoder = tiny_decoder()
    decoder(random_ids(3, 5), cache=(cache := decoder.new_cache(9)))
    cache.select(torch.tensor([2, 0]))
    assert cache.stores[0].entries.tensors["k"].transpose(1, 2).is_contiguous()


@torch.no_grad()
def test_a_lookback_finds_nothing_before_the_first_token_whatever_its_position():
    decoder, ids, positions = tiny_decoder("gated_deltanet").double(), random_ids(1, 6), packed([6]) + 100
    cache = decoder.new_cache(6)
    steps = [decoder(ids[:, n, None], positions[:, n, None], cache) for n in range(6)]
    assert_close(torch.cat(steps, dim=1), decoder(ids, positions))


def test_gradients_flow_back_through_a_windows_ring():
    decoder, ids = tiny_decoder(window=4).double(), random_ids(1, 8)
    cache = decoder.new_cache(8)
    logits = torch.cat([decoder(part, cache=cache) for part in ids.split([6, 1, 1], dim=1)], dim=1)
    assert_close(gradients(decoder, logits.sin().sum()), gradients(decoder, decoder(ids).sin().sum()))
