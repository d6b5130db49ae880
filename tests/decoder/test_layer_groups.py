"""The three kinds of sharing. Three layers in groups of two leave a short last group."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from attention import Attention, ConfigError
from decoder import Decoder, LayerGroups, describe
from tests.models import (
    every_mechanism,
    every_softmax,
    gradients,
    random_ids,
    registered,
    tiny_architecture,
    tiny_decoder,
)

IDS = random_ids(2, 9)


def grouped(variant, share, size=2):
    return tiny_decoder(variant, layers=3, layer_groups=LayerGroups(size, share))


def shared_names(first, second):
    return {name for name, parameter in second.named_parameters() if parameter in set(first.parameters())}


@every_mechanism
def test_weights_shares_the_attention_and_sums_its_gradients(variant):
    shared, copies = grouped(variant, "weights").double(), grouped(variant, "weights", size=0).double()
    first, second, last = shared.blocks
    assert shared_names(first, second) == {f"attention.{n}" for n, _ in first.attention.named_parameters()}
    assert not shared_names(second, last)

    # The second layer has the first one's module, so for value_residual it mixes nothing in.
    unmixed = (
        {"blocks.1.attention.mix": torch.tensor([1.0, 0.0])} if variant["name"] == "value_residual" else {}
    )
    copies.load_state_dict(shared.state_dict() | unmixed)
    found, apart = (gradients(decoder, decoder.loss(IDS, IDS)) for decoder in (shared, copies))
    for name in shared_names(first, second):
        assert_close(found[f"blocks.0.{name}"], apart[f"blocks.0.{name}"] + apart[f"blocks.1.{name}"])


def test_a_submodules_name_shares_only_that():
    first, second, last = grouped("eg_mla", "gate").blocks
    assert shared_names(first, second) == {"attention.gate.weight"}
    assert not shared_names(second, last)


@every_softmax
def test_cache_gives_a_follower_its_leaders_memory_and_no_unused_parameter(variant):
    decoder, memories = grouped(variant, "cache"), []
    for block in decoder.blocks:
        block.attention.register_forward_hook(lambda module, inputs, result: memories.append(result[1]))
    found = gradients(decoder, decoder.loss(IDS, IDS))
    assert all(memories[1][name] is t for name, t in memories[0].items())
    assert memories[2] is not memories[0]
    assert not shared_names(*decoder.blocks[:2])
    assert all(gradient.any() for gradient in found.values() if gradient.numel())


def test_only_leaders_take_room_in_the_cache():
    decoder = grouped("mha", "cache")
    cache = decoder.new_cache(9)
    with torch.no_grad():
        decoder(IDS, cache=cache)
    assert [store.nbytes > 0 for store in cache.stores] == [True, False, True]


@pytest.mark.parametrize("share", ["weights", "cache", "gate"])
@pytest.mark.parametrize("size", [0, 1])
def test_sizes_zero_and_one_share_nothing(share, size):
    assert torch.equal(grouped("eg_mla", share, size)(IDS), tiny_decoder("eg_mla", layers=3)(IDS))


def test_an_unknown_submodule_is_refused_with_the_choices():
    with pytest.raises(ConfigError, match=r"no submodule 'gate'.*weights, cache, out, to_query"):
        Decoder(tiny_architecture("mla", layer_groups=LayerGroups(2, "gate")))


def test_a_plugin_that_ignores_owns_memory_is_refused_for_cache_sharing_only():
    class Careless(Attention):
        def __init__(self, spec):
            super().__init__(spec)
            self.to_state = nn.Linear(spec.width, spec.head_dim, bias=False)

        def query(self, x, tokens):
            return self.split_heads(x)

        def memory(self, x, tokens):
            return dict.fromkeys("kv", self.split_heads(self.to_state(x)))

    def cached_values(share):
        architecture = tiny_architecture("careless", layer_groups=LayerGroups(2, share))
        return describe(architecture, 8).cache_values_per_token

    with registered("careless", Careless):
        assert cached_values("weights") == cached_values("to_state") == 2 * 2 * 8
        with pytest.raises(ConfigError, match=r"cannot share a cache.*to_state\.weight"):
            cached_values("cache")
