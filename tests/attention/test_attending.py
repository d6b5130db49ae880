"""Plugins that define `attend` or `weigh`, and those that go around the kernel."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from attention import ConfigError
from attention.variants.alibi import Alibi
from attention.variants.gqa import MultiHeadAttention
from attention.variants.sigmoid import SigmoidAttention
from decoder import Edges, ablate_heads, describe, knock_out, record, scale_edges, watch_logits
from decoder.check import Conditions, check_attention
from decoder.check.gate import TRAINING, find_fault
from decoder.generation.prefix_trees import prefix_trees
from decoder.generation.scoring import score
from decoder.generation.stepping import decode_step
from studies.diversity import activation_grams
from tests.models import gradients, packed, random_ids, registered, tiny_architecture, tiny_decoder

IDS = random_ids(2, 9)


class NearAndFar(MultiHeadAttention):
    keys_in_any_order = True

    def attend(self, query, memory, tokens, kernel):
        keys, values = self.expand(memory, tokens)
        return kernel(query, keys, values, window=3) + kernel(query, keys, values)


class Near(MultiHeadAttention):
    def attend(self, query, memory, tokens, kernel):
        return kernel(query, *self.expand(memory, tokens), window=3)


class Tempered(MultiHeadAttention):
    def __init__(self, spec):
        super().__init__(spec)
        self.temperature = nn.Parameter(torch.ones(spec.heads))

    def weigh(self, logits, visible):
        return (logits * self.temperature[:, None, None]).tanh()


class OwnForward(MultiHeadAttention):
    def forward(self, x, context, memory=None):
        query, memory = self.query(x, context.tokens), self.memory(x, context.tokens)
        weights = torch.einsum("bthd,bshd->bhts", query, memory["k"]).sigmoid().tril()
        return self.output(torch.einsum("bhts,bshd->bthd", weights, memory["v"]), x), memory


def decoder_of(variant, **settings):
    with registered("mine", variant):
        return tiny_decoder("mine", **settings).double()


@pytest.mark.parametrize("variant", [NearAndFar, Near, Tempered])
def test_it_passes_every_check(variant):
    check_attention(variant, conditions=Conditions(context=48)).raise_for_failures()


@pytest.mark.parametrize("window", [None, 2, 5])
def test_a_calls_own_window_is_the_models_window(window):
    positions, expected = packed([9], [4, 5]), tiny_decoder(window=min(window or 3, 3)).double()
    assert_close(decoder_of(Near, window=window)(IDS, positions), expected(IDS, positions))
    with registered("mine", Near):
        ours = describe(tiny_architecture("mine", window=window), 9)
    assert ours.flops_per_token == describe(expected.architecture, 9).flops_per_token


def test_a_plugin_shares_prefixes_if_it_takes_its_keys_in_any_order():
    prompts, more = [[1, 2, 3, 4, 5, 6]] * 3, [[7, 8, 9], [7, 9, 8], [9, 8, 7]]
    rows = [[*prompt, *one] for prompt, one in zip(prompts, more, strict=True)]
    assert prefix_trees(rows, decoder_of(Near)) is None
    decoder = decoder_of(NearAndFar)
    assert prefix_trees(rows, decoder) is not None
    ids = torch.tensor(rows)
    expected = -decoder(ids).log_softmax(-1)[:, 5:-1].gather(2, ids[:, 6:, None]).sum(dim=(1, 2))
    assert [one.nats for one in score(decoder, prompts, more)] == pytest.approx(expected.tolist())


def test_a_recording_has_the_heads_of_each_call():
    decoder = decoder_of(NearAndFar)
    with record(decoder, "weights") as weights:
        decoder(IDS)
    near, far = weights[0].chunk(2, dim=1)
    assert_close(near, far.triu(-2) / far.triu(-2).sum(dim=-1, keepdim=True))


def test_analysis_sees_the_weights_of_weigh_and_hidden_pairs_give_no_gradient():
    decoder, logits = decoder_of(Tempered), {}
    with record(decoder, "weights") as weights, watch_logits(decoder, logits.__setitem__):
        found = gradients(decoder, decoder.loss(IDS, IDS))
    temperature = decoder.blocks[0].attention.temperature[:, None, None]
    assert_close(weights[0], (logits[0] * temperature).tanh().tril())
    assert_close(found, gradients(decoder, decoder.loss(IDS, IDS)))


@pytest.mark.parametrize(
    "scope",
    [
        lambda decoder: ablate_heads(decoder, {1: [0]}),
        lambda decoder: scale_edges(decoder, Edges(IDS > 0), 0, [1]),
        lambda decoder: knock_out(decoder, Edges(IDS > 0), [1]),
        lambda decoder: record(decoder, "weights", [1]),
        lambda decoder: watch_logits(decoder, print, [1]),
    ],
)
def test_an_analysis_that_a_layer_goes_around_is_refused_by_name(scope):
    decoder = decoder_of(OwnForward)
    with pytest.raises(ConfigError, match=r"cannot reach layer 1 \(mine\)"), scope(decoder):
        decoder(IDS)


def test_a_mechanism_that_is_only_in_decode_is_pointed_to_attend():
    class Decoding(MultiHeadAttention):
        decode = Near.attend

    with registered("mine", Decoding):
        assert "belongs in `attend`" in find_fault(tiny_architecture("mine"), TRAINING, 16, "32-true")


class Submodule(MultiHeadAttention):
    def __init__(self, spec):
        super().__init__(spec)
        self.attend = nn.Softmax(dim=-1)


class OtherArguments(MultiHeadAttention):
    def attend(self, query, keys, values): ...


class Helper(MultiHeadAttention):
    def weigh(self, heads, x):
        return heads

    def output(self, heads, x):
        return super().output(self.weigh(heads, x), x)


@pytest.mark.parametrize("variant", [Submodule, OtherArguments, Helper])
def test_a_member_that_only_shares_the_name_is_refused(variant):
    with pytest.raises(ConfigError, match=rf"{variant.__name__}\.\w+ is not the interface's"):
        decoder_of(variant)


def test_a_helper_that_a_closure_calls_is_refused():
    class Closure(MultiHeadAttention):
        def weigh(self, score, distance):
            return score - distance

        def score_mod(self, memory, tokens):
            return lambda score, batch, head, query, key: self.weigh(score, query - key)

    with pytest.raises(ConfigError, match="not the interface's"):
        decoder_of(Closure)


def test_a_loss_that_would_count_once_for_each_block_is_refused():
    class Penalized(Tempered):
        def weigh(self, logits, visible):
            return self.penalized(super().weigh(logits, visible))

        def penalized(self, weights):
            self.add_loss("size", weights.mean())
            return weights

    with pytest.raises(ConfigError, match="cannot add a loss"):
        decoder_of(Penalized)


def test_two_parents_take_any_order_only_if_one_vouches_for_both():
    class Both(SigmoidAttention, Alibi): ...

    assert (SigmoidAttention.keys_in_any_order, Both.keys_in_any_order) == (True, False)


def test_the_heads_of_several_calls_are_all_compared_and_none_is_chosen():
    decoder = decoder_of(NearAndFar)
    batch = {"inputs": IDS, "targets": IDS, "positions": packed([9], [9])}
    assert activation_grams(decoder, [batch])[0].shape == (8, 8)
    with pytest.raises(ConfigError, match="chosen by head"), knock_out(decoder, Edges(IDS > 0, heads=[0])):
        decoder(IDS)


@torch.no_grad()
def test_a_static_step_may_attend_to_the_newest_keys_alone():
    class Newest(Near):
        def decode(self, query, memory, tokens, kernel):
            return kernel(query, memory["k"][:, -3:], memory["v"][:, -3:])

    decoder = decoder_of(Newest)
    decoder(IDS[:, :-1], cache=(cache := decoder.new_cache(20)))
    assert_close(decode_step(decoder, IDS[:, -1], cache, span=16), decoder.hidden(IDS)[:, -1])
