"""Scans, parallel layers and the general recurrence, against loops and their own parts."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from attention import ConfigError, Recipe, Scan, Tokens
from attention.kernels import BACKENDS, looped
from decoder import describe, record
from studies.bench import peak_bytes
from tests.models import gradients, packed, random_ids, registered, tiny_architecture, tiny_decoder


class Gru(Scan):
    """A non-linear update with weights, a learned first state, and a count that is no float."""

    def __init__(self, spec):
        super().__init__(spec)
        self.to_query = nn.Linear(spec.width, spec.heads * spec.head_dim)
        self.cell, self.first = (
            nn.GRUCell(spec.width, spec.head_dim),
            nn.Parameter(torch.zeros(spec.head_dim)),
        )

    def query(self, x, tokens):
        return self.split_heads(self.to_query(x))

    def memory(self, x, tokens):
        return {"x": x}

    def start(self, rows):
        return {"h": self.first.expand(rows, -1), "count": torch.zeros(rows, 1, dtype=torch.long)}

    def step(self, state, query, memory):
        new = {"h": self.cell(memory["x"], state["h"]), "count": state["count"] + 1}
        return query * (new["h"] / new["count"])[:, None], new


@pytest.fixture(autouse=True)
def _gru():
    with registered("gru", Gru):
        yield


def beside(*parts):
    return {"name": "parallel", "of": list(parts)}


KINDS = ["gru", "mesanet", beside("gru", "mla"), beside({"name": "dsa", "top_k": 5}, "rwkv7", "alibi")]


@pytest.mark.parametrize("variant", KINDS, ids=str)
def test_chunks_documents_padding_and_steps_change_nothing(variant):
    decoder, lengths = tiny_decoder(variant).double(), [[1, 1, 1, 40, 34], [33, 44]]
    ids, positions = random_ids(2, 77), packed(*lengths)

    def results(backend):
        decoder.backend = BACKENDS[backend]
        return decoder(ids, positions), gradients(decoder, decoder.loss(ids, ids.flip(1), positions))

    expected = results("eager")
    assert_close(results("sdpa"), expected)
    with torch.no_grad():
        alone = [
            torch.cat([decoder(one[None])[0] for one in row.split(own)])
            for row, own in zip(ids, lengths, strict=True)
        ]
        assert_close(torch.stack(alone), expected[0])
        cache = decoder.new_cache(77, chunk=35)
        steps = [decoder(ids[:, :74], positions[:, :74], cache)]
        steps += [decoder(column, cache=cache) for column in ids[:, 74:].split(1, dim=1)]
        assert_close(torch.cat(steps, dim=1), expected[0])


@pytest.mark.parametrize("variant", ["gru", "mesanet"])
def test_a_scan_keeps_its_state_in_fp32_under_16_bit_weights(variant):
    decoder, ids = tiny_decoder(variant), random_ids(2, 40)
    exact, cache = decoder(ids), decoder.bfloat16().new_cache(40)
    assert (decoder(ids, cache=cache) - exact).norm() < 0.1 * exact.norm()
    assert {t.dtype for t in cache.stores[0].state.values()} - {torch.long} == {torch.float32}


@pytest.mark.parametrize("length", [9, looped.CHUNK + 1])
@pytest.mark.slow
def test_a_compiled_scan_gives_the_same_gradients(length):
    decoder, ids, positions = tiny_decoder("gru", layers=1), random_ids(1, length), packed([4, length - 4])
    expected = gradients(decoder, decoder.loss(ids, ids, positions))
    torch.compiler.reset()
    decoder.compile_parts(backend="aot_eager")
    assert_close(gradients(decoder, decoder.loss(ids, ids, positions)), expected)


def test_the_backward_pass_keeps_a_state_for_each_chunk_and_not_each_token():
    decoder, ids, peaks = tiny_decoder("mesanet", layers=1, heads=1), random_ids(1, 512), {}
    for backend in ("eager", "looped"):
        decoder.backend = BACKENDS[backend]
        peaks[backend] = peak_bytes(lambda: decoder.loss(ids, ids).backward(), ids.device)
    assert peaks["looped"] < peaks["eager"] / 2


def test_describe_counts_a_scans_state_and_each_of_its_steps():
    found = describe(tiny_architecture("gru", layers=1), 100)
    products = 32 * 32 * 2 + 3 * 8 * (32 + 8) + 3 * 32 * 48 + 32 * 61
    assert (found.state_values, found.cache_values_per_token, found.flops_per_token) == (9, 0, 6 * products)


def by_formula(name, query, memory, layer):
    """One head of one sequence, from the papers' own forms of the updates."""
    state, gram, heads = query.new_zeros(8, 8), query.new_zeros(8, 8), []
    for t, q in enumerate(query):
        own = {key: entry[t] for key, entry in memory.items()}
        if name == "deltaproduct":
            state = own["log_decay"][0].exp() * state
            for k, v, beta in zip(own["k"][:, 0], own["v"][:, 0], own["beta"][:, 0], strict=True):
                state = (torch.eye(8) - beta * k.outer(k)) @ state + beta * k.outer(v)
        elif name == "gated_deltanet2":
            k, erase = own["k"][0], own["erase"]
            state = (torch.eye(8) - k.outer(erase * k)) @ own["log_decay"][0].exp().diag() @ state + k.outer(
                own["v"][0]
            )
        else:
            gamma, k, v = own["log_gamma"].exp(), own["k"][0], own["kv"][0, 8:]
            gram, state = gamma * gram + own["beta"] * k.outer(k), gamma * state + own["beta"] * k.outer(v)
            q = 8**0.5 * (gram + (nn.functional.softplus(layer.ridge) + 0.25).diag()).inverse() @ q
        heads.append(q @ state / 8**0.5)
    return torch.stack(heads)


@pytest.mark.parametrize("name", ["deltaproduct", "gated_deltanet2", "mesanet"])
@torch.no_grad()
def test_each_equals_the_update_of_its_paper(name):
    decoder, ids = tiny_decoder(name, layers=1, heads=1, head_dim=8).double(), random_ids(1, 40)
    block, tokens = decoder.blocks[0], Tokens(ids, packed([40]))
    layer, x = block.attention, block.attention_norm(decoder.embedding(ids))
    memory = {key: t[0] for key, t in layer.memory(x, tokens).items()}
    memory |= {"erase": layer.to_beta(x[0]).sigmoid()} if name == "gated_deltanet2" else {}
    with record(decoder, "attention") as found:
        decoder(ids)
    heads = by_formula(name, layer.query(x, tokens)[0, :, 0], memory, layer)
    assert_close(found[0], layer.output(heads[None, :, None], x))


@torch.no_grad()
def test_a_parallel_layer_is_the_sum_of_its_parts_each_with_its_own_cache():
    both, ids, outputs = tiny_decoder(beside("gqa", "mamba2"), layers=1), random_ids(2, 12), []
    others = {name: t for name, t in both.state_dict().items() if ".attention." not in name}
    for name, part in zip(("gqa", "mamba2"), both.attentions, strict=True):
        alone = tiny_decoder(name, layers=1)
        alone.load_state_dict(others | part.state_dict(prefix="blocks.0.attention."))
        with record(alone, "attention") as found:
            alone(ids)
        outputs.append((found[0], describe(alone.architecture, 12).cache_bytes))
    with record(both, "attention") as found:
        both(ids, cache=(cache := both.new_cache(12)))
    assert_close(found[0], outputs[0][0] + outputs[1][0])
    assert (
        cache.nbytes == 2 * describe(both.architecture, 12).cache_bytes == 2 * (outputs[0][1] + outputs[1][1])
    )


@torch.no_grad()
def test_each_part_of_a_parallel_layer_evicts_for_itself():
    decoder, ids = tiny_decoder(beside("gqa", "mamba2", "mla"), layers=1), random_ids(1, 20)
    assert_close(decoder(ids, cache=decoder.new_cache(20, policy="h2o budget=20 chunk=6")), decoder(ids))
    decoder(ids, cache=(cache := decoder.new_cache(20, policy="h2o budget=6 chunk=6")))
    assert [cache.stores[n].held["times"].shape[1:] for n in (0, 2)] == [(6, 2), (6, 1)]


def test_a_parallel_layer_is_named_for_its_parts():
    recipe = Recipe.parse([beside("gqa", {"name": "Gru"}), "mha"])
    assert (recipe.name, Recipe.parse(recipe.name), Recipe.parse(recipe.to_dict())) == (
        "gqa&gru+mha",
        recipe,
        recipe,
    )


@pytest.mark.parametrize(
    ("variant", "cause"),
    [
        (beside("gqa"), "2 to 8"),
        (beside("gqa", "parallel"), "is one attention"),
        (beside("gqa", ["mha", "mla"]), "is one attention"),
        (beside("gqa", "value_residual"), "earlier layer"),
        ({"name": "deltanet", "max_beta": 3}, "at most 2"),
        ({"name": "deltanet", "key_heads": 3}, "must divide"),
    ],
)
def test_a_senseless_setting_is_refused(variant, cause):
    with pytest.raises(ConfigError, match=cause):
        tiny_decoder(variant)
