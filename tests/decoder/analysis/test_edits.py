import pytest
import torch

from attention import ConfigError
from attention.kernels import BACKENDS
from decoder import Edges, LayerGroups, ablate_heads, knock_out, record, scale_edges
from tests.models import every_softmax, packed, random_ids, tiny_decoder

KEYS = torch.tensor([[0, 0, 1, 1, 0, 0, 1, 0, 0], [1, 0, 0, 0, 1, 0, 0, 0, 0]]).bool()
IDS = random_ids(2, 9)


def without_forget_gates(decoder):
    """A blocked token's forget gate would still act on the others, so make it the same for every token."""
    for name, parameter in decoder.named_parameters():
        if name.endswith("to_forget.weight"):
            parameter.detach().zero_()
    return decoder


def junk_changes_nothing(decoder):
    device = decoder.head_weight.device
    ids, junk, keys = (t.to(device) for t in (IDS, IDS.where(~KEYS, random_ids(2, 9, seed=1)), KEYS))
    assert (decoder(ids) - decoder(junk))[~keys].abs().max() > 0.01
    with knock_out(decoder, Edges(keys)):
        torch.testing.assert_close(decoder(ids)[~keys], decoder(junk)[~keys], atol=1e-6, rtol=0)


@every_softmax
@pytest.mark.parametrize("kernel", ["xformers", "sdpa", "eager"])
def test_under_knockout_junk_in_the_blocked_places_changes_nothing(variant, kernel):
    # xformers hands a dense mask to torch's kernel, so its own code runs here too.
    decoder = without_forget_gates(tiny_decoder(variant))
    with torch.no_grad(), knock_out(decoder, Edges(KEYS)):
        decoder.backend = BACKENDS["eager"]
        expected = decoder(IDS)
        decoder.backend = BACKENDS[kernel]
        torch.testing.assert_close(decoder(IDS), expected, atol=1e-4, rtol=0)
        junk = decoder(IDS.where(~KEYS, random_ids(2, 9, seed=1)))
        torch.testing.assert_close(junk[~KEYS], decoder(IDS)[~KEYS], atol=1e-6, rtol=0)
    decoder.backend = BACKENDS["sdpa"]
    assert (decoder(IDS) - expected)[~KEYS].abs().max() > 0.01


@pytest.mark.gpu
@every_softmax
@pytest.mark.parametrize("kernel", ["xformers", "sdpa", "eager"])
def test_knockout_on_a_gpu(device, variant, kernel):
    decoder = without_forget_gates(tiny_decoder(variant)).to(device)
    decoder.backend = BACKENDS[kernel]
    junk_changes_nothing(decoder)


@pytest.mark.parametrize("share", ["weights", "cache"])
def test_one_pass_equals_a_pass_for_each_layer(share):
    decoder = tiny_decoder("mla", layers=4, layer_groups=LayerGroups(2, share), window=[5, None])
    junk_changes_nothing(decoder)
    with knock_out(decoder, Edges(KEYS)), record(decoder, "attention") as at_once:
        decoder(IDS)
    for layer in range(4):
        with knock_out(decoder, Edges(KEYS), range(layer + 1)), record(decoder, "attention") as alone:
            decoder(IDS)
        assert [torch.equal(alone[n], at_once[n]) for n in range(4)] == [n <= layer for n in range(4)]


def test_zeroing_after_the_softmax_leaks():
    decoder = tiny_decoder()
    with scale_edges(decoder, Edges(KEYS), 0):
        assert (decoder(IDS) - decoder(IDS.where(~KEYS, 0)))[~KEYS].abs().max() > 0.01


def test_edges_are_chosen_by_layer_head_query_and_key():
    decoder, queries, positions = tiny_decoder("gqa"), torch.arange(9).expand(2, 9) >= 5, packed([9], [3, 6])
    edges, chosen = Edges(KEYS, queries, heads=[1, 2]), torch.zeros(2, 4, 9, 9, dtype=torch.bool)
    for row, query, key in torch.cartesian_prod(torch.arange(2), torch.arange(5, 9), torch.arange(9)):
        chosen[row, 1:3, query, key] = KEYS[row, key] and key < query
    with record(decoder, "weights") as clean:
        decoder(IDS, positions)
    with record(decoder, "weights") as blocked, knock_out(decoder, edges, [1]):
        logits = decoder(IDS, positions)
    with record(decoder, "weights") as scaled, scale_edges(decoder, edges, torch.tensor([2.0, 3.0]), [1]):
        decoder(IDS, positions)
    rest = clean[1].masked_fill(chosen, 0)
    torch.testing.assert_close(blocked, {0: clean[0], 1: rest / rest.sum(-1, keepdim=True)})
    torch.testing.assert_close(scaled[1], rest + (clean[1] - rest) * torch.tensor([2, 3]).view(2, 1, 1, 1))
    with knock_out(decoder, edges, [1]):
        torch.testing.assert_close(decoder(IDS, positions), logits)


def test_the_sites_add_up_to_the_residual_and_only_chosen_tokens_are_kept():
    decoder, one, two = tiny_decoder(), torch.tensor([8, 2]), torch.tensor([[0, 4], [7, 1]])
    with (
        record(decoder, "attention") as attention,
        record(decoder, "ffn") as ffn,
        record(decoder, "residual") as residual,
    ):
        decoder(IDS)
    torch.testing.assert_close(
        residual[1], decoder.embedding(IDS) + sum(attention.values()) + sum(ffn.values())
    )
    with (
        record(decoder, "ffn", [1], one) as picked,
        record(decoder, "weights", at=two) as rows,
        record(decoder, "weights") as whole,
    ):
        decoder(IDS)
    torch.testing.assert_close(picked, {1: torch.stack([ffn[1][0, 8], ffn[1][1, 2]])})
    assert picked[1].untyped_storage().nbytes() == 2 * 32 * 4
    torch.testing.assert_close(rows[0][1], whole[0][1][:, [7, 1]])


def test_ablating_heads_equals_zeroing_their_columns_also_with_a_cache():
    decoder = tiny_decoder("lrkv")
    cache = decoder.new_cache(9)
    with torch.no_grad(), ablate_heads(decoder, {1: [0, 3]}):
        found = torch.cat([decoder(part, cache=cache) for part in IDS.split([8, 1], dim=1)], dim=1)
    decoder.blocks[1].attention.out.weight.data.view(32, 4, 8)[:, [0, 3]] = 0
    torch.testing.assert_close(found, decoder(IDS))


@pytest.mark.parametrize(
    ("scope", "cached", "cause"),
    [
        (lambda decoder: knock_out(decoder, Edges(KEYS), [2]), False, "layers are 0 to 1"),
        (lambda decoder: knock_out(decoder, Edges(KEYS, heads=[4])), False, "heads are 0 to 3"),
        (lambda decoder: knock_out(decoder, Edges(KEYS[:1])), False, "the ids' shape"),
        (lambda decoder: knock_out(decoder, Edges(KEYS)), True, "without a cache"),
        (lambda decoder: record(decoder, "mlp"), False, "attention, ffn"),
    ],
)
def test_a_mistake_is_named_and_nothing_stays_on_the_model(scope, cached, cause):
    decoder = tiny_decoder()
    before = decoder(IDS)
    with pytest.raises(ConfigError, match=cause), record(decoder, "ffn"), scope(decoder):
        decoder(IDS, cache=decoder.new_cache(9) if cached else None)
    assert not decoder.analyses
    assert torch.equal(decoder(IDS), before)
