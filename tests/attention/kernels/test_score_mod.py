"""`score_mod` and sinks in each kernel, against their definition."""

from functools import cache, partial
from itertools import product

import pytest
import torch
from torch.nn.attention import flex_attention
from torch.testing import assert_close

from attention.kernels import BACKENDS, Kernel, LogitChange, Mask, blocked, flex
from attention.kernels.self_test import self_test
from decoder.kernels import _trial
from studies.bench import peak_bytes
from tests.models import mechanisms_for, packed, tiny_architecture

CPU = torch.device("cpu")


def one_pair_at_a_time(query, keys, values, positions, window, score_mod, sinks):
    rows, length, heads, _ = query.shape
    outputs = []
    for row, t, head in product(range(rows), range(length), range(heads)):
        own, group = keys.shape[1] - length + t, head * keys.shape[2] // heads
        seen = range(max(own - positions[row, t], own + 1 - (window or 99), 0), own + 1)
        scores = [0.5 * query[row, t, head] @ keys[row, key, group] for key in seen]
        weights = [
            score_mod(score, row, head, own, key).exp() for score, key in zip(scores, seen, strict=True)
        ]
        mixed = sum(weight * values[row, key, group] for weight, key in zip(weights, seen, strict=True))
        outputs.append(mixed / (sum(weights) + sinks[head].exp()))
    return torch.stack(outputs).view(rows, length, heads, -1)


@pytest.mark.parametrize("backend", ["eager", "blocked"])
@pytest.mark.parametrize("length", [8, 5, 1])
@pytest.mark.parametrize("window", [None, 3])
def test_equals_the_definition_with_gradients_for_what_it_captures(backend, length, window, monkeypatch):
    monkeypatch.setattr(blocked, "CPU_BLOCK_VALUES", 0)
    monkeypatch.setattr(blocked, "FEWEST_QUERIES", 3)
    torch.manual_seed(0)
    shapes = [(2, length, 2, 5), (2, 8, 1, 5), (2, 8, 1, 3), (2, 2, 8, 8), (2,)]
    *tensors, table, sinks = leaves = [
        torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes
    ]
    positions = packed([8], [2, 1, 5])[:, -length:]

    def score_mod(score, batch, head, query, key):
        return score.tanh() * table[batch, head, query, key] + 0.1 * (query - key) * score

    found = Kernel(BACKENDS[backend], Mask(positions, window), 0.5, LogitChange(score_mod, sinks))(*tensors)
    expected = one_pair_at_a_time(*tensors, positions, window, score_mod, sinks)
    both = [(t, *torch.autograd.grad(t.sin().sum(), leaves)) for t in (found, expected)]
    assert_close(*both)


@pytest.mark.parametrize("backend", ["eager", "blocked"])
def test_an_infinite_score_at_a_hidden_pair_does_no_harm(backend):
    change = LogitChange(lambda score, batch, head, query, key: score - (query - key + 1).log())
    assert Kernel(BACKENDS[backend], Mask(), 1.0, change)(*torch.randn(3, 1, 6, 2, 4)).isfinite().all()


def test_sinks_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match=r"should give \[H=2\]"):
        Kernel(BACKENDS["blocked"], Mask(), 1.0, LogitChange(sinks=torch.zeros(1)))(
            *torch.randn(3, 1, 6, 2, 4)
        )


def test_memory_grows_with_the_context_and_not_with_its_square():
    def peak(length):
        inputs = torch.randn(3, 1, length, 4, 8, requires_grad=True)
        kernel = Kernel(BACKENDS["blocked"], Mask(), 1.0, LogitChange(lambda score, *_: score.tanh()))
        return peak_bytes(lambda: kernel(*inputs).sum().backward(), CPU)

    assert peak(2048) < 2 * peak(512)


@pytest.fixture
def flex_on_a_cpu(monkeypatch):
    """torch's own uncompiled FlexAttention, whose backward pass it otherwise keeps from a CPU."""
    calls = []
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: calls.append(None))
    monkeypatch.setattr(flex, "_compiled", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(flex, "_is_fused", lambda: True)
    torch.compiler.reset()
    return calls


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_passes_the_self_test(flex_on_a_cpu):
    assert self_test(BACKENDS["flex"], CPU, torch.float32, 16, "score_mod") is None
    assert len(flex_on_a_cpu) == 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@mechanisms_for("score_mod")
def test_flex_takes_each_built_in_score_mod(variant, flex_on_a_cpu):
    assert _trial(tiny_architecture(variant), "score_mod", CPU, torch.float32, BACKENDS["flex"]) is None
    assert len(flex_on_a_cpu) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("most", "graphs"), [(flex.MOST_GRAPHS, 20), (5, 5)])
def test_twenty_shapes_never_reach_unfused_flex(most, graphs, monkeypatch):
    def fused_only(query, keys, values, *_, **__):
        assert torch.compiler.is_compiling()
        return torch.full_like(query, 7), None

    torch.compiler.reset()
    monkeypatch.setattr(flex, "MOST_GRAPHS", most)
    monkeypatch.setattr(flex, "_compile", cache(partial(torch.compile, backend="eager", dynamic=False)))
    monkeypatch.setattr(flex_attention, "flex_attention", fused_only)
    monkeypatch.setattr(flex_attention, "create_block_mask", lambda *_: torch.ones(1))

    def is_fused(rows):
        kernel = Kernel(BACKENDS["flex"], Mask(), 1.0, LogitChange(lambda score, *_: score))
        return bool((kernel(*torch.ones(3, rows, flex.TILE, 1, 4)) == 7).all())

    assert sum(map(is_fused, range(1, 21))) == graphs
    with torch.compiler.set_stance("force_eager"):
        assert not is_fused(1)
