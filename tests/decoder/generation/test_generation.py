import random
from itertools import product

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from attention import ConfigError
from decoder import LayerGroups, Sampling
from decoder.generation.decoding import generate_ids
from decoder.generation.prefill import prefill
from tests.models import (
    MECHANISMS,
    every_mechanism,
    pools_blocks,
    random_ids,
    shares_a_cache,
    tiny_decoder,
    windowed,
)

# Id 0 pads, and is also a real token here, as where the pad token is the end token.
PROMPTS = [[5, 0, 9], [0], random_ids(1, 9)[0].tolist(), [7, 7, 0, 0]]


def collect(decoder, prompts, count, **options):
    generated = [[] for _ in prompts]
    for step in generate_ids(decoder, prompts, count, **options):
        for index, token in step.items():
            generated[index].append(token)
    return generated


def uncached(decoder, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(decoder(torch.tensor([ids]))[0, -1].argmax()))
    return ids[len(prompt) :]


@every_mechanism
@pytest.mark.parametrize(
    "settings",
    [{}, {"window": [3, None], "layer_groups": LayerGroups(2, "cache")}],
    ids=["plain", "windowed"],
)
def test_a_padded_batch_that_loses_rows_equals_lone_uncached_prompts(variant, settings):
    if settings and not shares_a_cache(variant):
        variant, settings = windowed(variant), {"window": 3}
    decoder, lengths = tiny_decoder(variant, tie_embeddings=False, **settings).double(), [6, 2, 1, 4]
    found = collect(decoder, PROMPTS, 6, finished=lambda index, ids: len(ids) == lengths[index])
    assert found == [uncached(decoder, prompt, count) for prompt, count in zip(PROMPTS, lengths, strict=True)]


def reads_in_order(variant):
    return not shares_a_cache(variant) or variant["name"] in ("alibi", "forgetting", "stick_breaking")


@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        *(
            pytest.param(
                variant,
                "never a tree" if reads_in_order(variant) or pools_blocks(variant) else "tree",
                id=name,
            )
            for name, variant in MECHANISMS.items()
        ),
        # These rebuild their keys from the cached tokens' ids, and from their positions.
        *product(["eg_mla", "lrkv"], ["side by side", "windowed"]),
    ],
)
@torch.no_grad()
def test_shared_prefixes_and_scored_continuations_equal_lone_passes(variant, layout, monkeypatch):
    monkeypatch.setattr(
        "decoder.generation.prefix_trees.MAX_TREE_TOKENS", 0 if layout == "side by side" else 100
    )
    window = [3, None, 3] if layout == "windowed" else None
    groups = LayerGroups(2, "weights" if not shares_a_cache(variant) else "cache")
    decoder = tiny_decoder(variant, layers=3, layer_groups=groups, window=window).double()
    generator, passes = random.Random(0), []
    decoder.blocks[0].register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    # From two ids, so that prompts and continuations often begin alike or are equal.
    prompts, scored = (
        [generator.choices([0, 1], k=generator.randint(n, 6)) for _ in range(18)] for n in (1, 0)
    )
    start = prefill(decoder, prompts, 2, scored)
    assert 1 < passes[0] < 5 if layout in ("tree", "windowed") else passes == [18, 18]
    for prompt, more, nats in zip(prompts, scored, start.nats, strict=True):
        scores = decoder(torch.tensor([prompt + more]))[0, len(prompt) - 1 :].log_softmax(-1)
        assert nats == pytest.approx(-scores[range(len(more)), more].sum().item())
    following = decoder.hidden(torch.full((18, 2), 7), cache=start.cache)
    for row, prompt in enumerate(prompts):
        (alone,) = decoder.hidden(torch.tensor([[*prompt, 7, 7]]))
        torch.testing.assert_close((start.hidden[row], following[row]), (alone[-3], alone[-2:]))


def test_finished_rows_leave_the_work():
    decoder, rows = tiny_decoder(), []
    decoder.blocks[0].register_forward_pre_hook(lambda _, inputs: rows.append(tuple(inputs[0].shape[:2])))
    collect(decoder, PROMPTS, 9, finished=lambda index, ids: len(ids) > index)
    # The prompts' 17 tokens are read without padding.
    assert rows == [(1, 17), (3, 1), (2, 1), (1, 1)]


def test_a_sample_depends_on_its_seed_and_not_on_its_batch():
    decoder, sampling = tiny_decoder().double(), Sampling(temperature=1.0, seed=3)
    together = collect(decoder, PROMPTS, 8, sampling=sampling)
    for index, expected in enumerate(together):
        assert collect(decoder, PROMPTS, 8, sampling=sampling, indices=[index])[index] == expected
    assert collect(decoder, PROMPTS, 8, sampling=Sampling(temperature=1.0, seed=4)) != together
    first, second = collect(decoder, [[1], [1]], 8, sampling=sampling)
    assert first != second


@pytest.mark.parametrize("seed", range(10))
def test_draws_follow_the_distribution_of_transformers_filters(seed):
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(1, 20, generator=generator)
    temperature, top_p = (0.3 + 0.7 * torch.rand(2, generator=generator)).tolist()
    scores = logits
    for warper in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(3 * seed + 1),
        TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    grid = (torch.arange(2000) / 2000).tolist()
    picked = Sampling(temperature, 3 * seed + 1, top_p).pick(logits.expand(2000, -1), grid)
    torch.testing.assert_close(picked.bincount(minlength=20) / 2000, scores[0].softmax(0), atol=1e-3, rtol=0)


def test_ids_that_only_pad_the_embedding_are_never_picked():
    (ids,) = collect(tiny_decoder(), [[1]], 40, sampling=Sampling(temperature=5.0), vocabulary=3)
    assert set(ids) == {0, 1, 2}


@pytest.mark.parametrize("settings", [{"temperature": -1}, {"top_k": 5}, {"temperature": 1, "top_p": 0}])
def test_impossible_sampling_is_refused(settings):
    with pytest.raises(ConfigError):
        Sampling(**settings)
