"""One seeded rule sets the first weights of every variant."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from attention import Recipe
from attention.variants.gqa import MultiHeadAttention
from decoder import Architecture, Decoder, LayerGroups, Shape
from lightning_modules.optim.optimizer import MuonAdamW, OptimizerSettings
from tests.models import (
    every_mechanism,
    every_variant,
    random_ids,
    registered,
    shares_a_cache,
    tiny_architecture,
)


def weights(variant="mha", seed=0, **settings):
    return dict(Decoder(tiny_architecture(variant, **settings), seed).named_parameters())


@every_mechanism
@pytest.mark.parametrize("groups", [LayerGroups(), LayerGroups(2), LayerGroups(2, "cache")], ids=str)
def test_weights_agree_wherever_name_and_shape_do(variant, groups):
    if groups.share == "cache" and not shares_a_cache(variant):
        groups = LayerGroups(2, "parts" if variant["name"] == "parallel" else "to_query")
    ours, baseline = weights(variant, layer_groups=groups), weights()
    common = [name for name in ours if name in baseline and ours[name].shape == baseline[name].shape]
    assert {"embedding.weight", "blocks.1.ffn.up.weight"} <= set(common)
    assert ("blocks.0.attention.out.weight" in common) == (variant["name"] != "parallel")
    if variant["name"] == "rwkv7":  # Its keys are a tenth of the same draw.
        baseline |= {name: 0.1 * t for name, t in baseline.items() if name.endswith("to_key.weight")}
    assert all(torch.equal(ours[name], baseline[name]) for name in common)


def test_no_two_matrices_start_alike_within_a_seed_or_across_seeds():
    matrices = [t for seed in (0, 1) for t in weights(seed=seed, tie_embeddings=False).values() if t.ndim > 1]
    assert len({tuple(t.flatten()[:32].sign().tolist()) for t in matrices}) == len(matrices)


def test_the_global_generator_is_neither_read_nor_moved():
    class Noisy(MultiHeadAttention):
        def __init__(self, spec):
            super().__init__(spec)
            self.vector = nn.Parameter(torch.randn(3))

    with registered("noisy", Noisy):
        torch.manual_seed(1)
        first = weights("noisy")
        state = torch.manual_seed(2).get_state()
        assert_close(weights("noisy"), first, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(first["blocks.0.attention.vector"], first["blocks.1.attention.vector"])


def test_scales():
    for name, t in weights({"name": "gqa", "qkv_bias": True, "qk_norm": True}, width=128, layers=2).items():
        if t.ndim == 1:
            assert (t == (0 if name.endswith("bias") else 1)).all(), name
        else:
            depth = 0.5 if name.endswith(("attention.out.weight", "ffn.down.weight")) else 1
            assert t.std().item() == pytest.approx(depth * t.shape[1] ** -0.5, rel=0.05), name


@pytest.mark.parametrize("rank", [4, 24])
@pytest.mark.parametrize("kind", ["key", "value"])
def test_lrkvs_residual_starts_at_a_tenth_of_the_shared_part(rank, kind):
    architecture = tiny_architecture({"name": "lrkv", "rank": rank}, layers=1, width=256)
    layer = Decoder(architecture).blocks[0].attention.state_dict()
    residuals = layer[f"{kind}_basis"] @ layer[f"to_{kind}_residual.weight"].view(4, rank, 256)
    ratio = residuals.norm(dim=(1, 2)).mean() / layer[f"to_{kind}.weight"].norm()
    assert ratio.item() == pytest.approx(0.1, rel=0.1)


@every_variant
def test_by_default_an_output_starts_at_zero_and_taps_small(variant):
    default = Architecture(Recipe.parse(variant), 61, Shape(2, width=64))
    ours, before = (
        dict(Decoder(one).named_parameters()) for one in (default, replace(default, init="fan_in"))
    )
    for name, t in ours.items():
        if name.endswith(".out.weight") and default.attention.name != "eg_mla":
            assert t.abs().max() < 1e-9
        else:
            assert_close(t, before[name] * (0.02 / 0.5 if name.endswith("conv.weight") else 1))


@pytest.mark.parametrize("block", ["pre_norm", "sandwich"])
def test_a_gate_that_starts_at_zero_does_not_block_the_output(block):
    class Gated(MultiHeadAttention):
        def __init__(self, spec):
            super().__init__(spec)
            self.gain = nn.Parameter(torch.zeros(spec.width))

        def output(self, heads, x):
            return self.gain * super().output(heads, x)

    with registered("zero_gate", Gated):
        decoder = Decoder(tiny_architecture("zero_gate", init="zero_output", block=block))
    optimizer, ids = MuonAdamW(decoder, OptimizerSettings()), random_ids(4, 16)
    for _ in range(6):
        optimizer.zero_grad()
        decoder.loss(ids[:, :-1], ids[:, 1:]).backward()
        optimizer.step()
    attention = decoder.blocks[0].attention
    assert min(attention.gain.abs().mean(), attention.out.weight.abs().mean()) > 1e-3
