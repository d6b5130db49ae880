"""One product for the projections that share an input, against a decoder whose weights are not stacked."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load, save
from torch.testing import assert_close

from attention.variants.gqa import GroupedQueryAttention
from decoder import LayerGroups, linear
from tests.models import every_mechanism, gradients, random_ids, registered, tiny_decoder

IDS = random_ids(2, 5)


def twins(variant="mha", **settings):
    plain, stacked = (tiny_decoder(variant, width=64, ffn_width=96, **settings).double() for _ in range(2))
    stacked.stack_projections()
    return plain, stacked


@torch.no_grad()
def assert_same(plain, stacked):
    cache = stacked.new_cache(IDS.shape[1])
    steps = [stacked(column[:, None], cache=cache) for column in IDS.T]
    assert_close(torch.cat(steps, dim=1), plain(IDS))


@every_mechanism
def test_every_attention_keeps_its_function(variant):
    assert_same(*twins(variant))


@pytest.mark.parametrize(
    "settings",
    [
        {"block": "parallel", "ffn_bias": True},
        {"block": "post_norm", "ffn": "gelu"},
        {"layer_groups": LayerGroups(2, "weights")},
        {"layer_groups": LayerGroups(2, "cache")},
    ],
)
def test_every_block_keeps_its_function(settings):
    assert_same(*twins(**settings))


@torch.no_grad()
def test_a_block_takes_one_product_for_its_attention_and_one_for_its_feed_forward(monkeypatch):
    _, stacked = twins()
    rows, project = [], linear.project
    monkeypatch.setattr(linear, "project", lambda x, weight: rows.append(len(weight)) or project(x, weight))
    stacked(IDS[:, :1])
    assert rows == [3 * 64, 2 * 96] * 2
    assert not linear._products


def replace_weight(decoder):
    layer = decoder.blocks[0].attention.to_key
    layer.weight = torch.nn.Parameter(layer.weight.flip(0))


def swap_layers(decoder):
    first, second = (block.attention for block in decoder.blocks)
    first.to_key, second.to_value = second.to_value, first.to_key


def transpose_weight(decoder):
    weight = decoder.blocks[0].attention.to_key.weight
    weight.data = weight.data.T


def hook_input(decoder):
    decoder.blocks[0].attention.to_key.register_forward_pre_hook(lambda _, given: given[0].mul_(2))


CHANGES = {
    "in place": lambda decoder: decoder.blocks[0].attention.to_key.weight.data.mul_(2),
    "a new weight": replace_weight,
    "swapped layers": swap_layers,
    "a transposed weight": transpose_weight,
    "a cast": lambda decoder: decoder.float(),
    "a hook on an input": hook_input,
    "a hook on an output": lambda decoder: decoder.blocks[0].ffn.gate.register_forward_hook(
        lambda _, given, output: output.neg_()
    ),
    "stacked twice": lambda decoder: decoder.stack_projections(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_a_later_change_to_the_model_takes_effect(change):
    plain, stacked = twins()
    assert_same(plain, stacked)
    change(plain)
    change(stacked)
    assert_same(plain, stacked)


def test_a_plugin_may_call_a_layer_twice_or_on_another_input():
    class Twice(GroupedQueryAttention):
        def query(self, x, tokens):
            other = self.to_key(x).relu_() + self.to_value(2 * x)
            return self.split_heads(self.to_query(x) + other.view(-1).view_as(x))

    with registered("twice", Twice):
        assert_same(*twins({"name": "twice", "kv_heads": 4}))


def test_a_stacked_model_is_copied_saved_and_trained_as_any_other():
    plain, stacked = twins()
    assert_same(plain, copy.deepcopy(stacked))
    assert_same(plain, pickle.loads(pickle.dumps(stacked)))
    assert_close(load(save(stacked.state_dict())), plain.state_dict(), atol=0, rtol=0)
    assert_close(*(gradients(one, one.loss(IDS, IDS)) for one in (plain, stacked)))
