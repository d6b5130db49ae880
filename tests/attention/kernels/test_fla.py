"""What attnlab passes to fla-core, with a stand-in that has its conventions and runs transformers' loop."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from attention.kernels import BACKENDS, choose_kernel, fla
from attention.kernels.self_test import self_test
from decoder import Decoder
from decoder.kernels import _trial, choose_kernels
from tests.models import mechanisms_for, random_ids, tiny_architecture

CPU = torch.device("cpu")


def operator(decay_axes, delta, calls):
    def one_sequence(q, k, v, g, beta, scale):
        state, outputs = torch.zeros(*k.shape[1:], v.shape[-1]), []
        for t in range(len(q)):
            state = state * g[t].exp().view(len(state), -1, 1)
            u = beta[t, :, None] * (v[t] - torch.einsum("hkv,hk->hv", state, k[t])) if delta else v[t]
            state = state + torch.einsum("hk,hv->hkv", k[t], u)
            outputs.append(scale * torch.einsum("hkv,hk->hv", state, q[t]))
        return torch.stack(outputs), state

    def chunk(*, q, k, v, scale, output_final_state, g=None, cu_seqlens=None, **gates):
        calls.append(cu_seqlens)
        assert g is not None or (decay_axes, delta) == (3, False)
        assert k.shape[-1] % 2 == v.shape[-1] % 2 == 0
        g = torch.zeros(q.shape[:3]) if g is None else g
        assert q.dtype == k.dtype == v.dtype == torch.bfloat16
        assert (q.shape, g.shape, g.dtype) == (k.shape, q.shape[:decay_axes], torch.float32)
        assert [t.shape for t in gates.values()] == [q.shape[:3]] * delta
        assert cu_seqlens is None or len(q) == 1
        borders = range(0, len(q) * q.shape[1] + 1, q.shape[1]) if cu_seqlens is None else cu_seqlens.tolist()
        flat = [t.flatten(0, 1).float() for t in (q, k, v, g, gates.get("beta", g))]
        with torch.autocast("cpu", enabled=False):
            results = [one_sequence(*(t[start:end] for t in flat), scale) for start, end in pairwise(borders)]
        outputs, states = zip(*results, strict=True)
        return torch.cat(outputs).view(v.shape).to(v.dtype), torch.stack(states)

    return chunk


def general(calls):
    def chunk(*, q, k, v, a, b, gk, scale, output_final_state, cu_seqlens):
        calls.append(cu_seqlens)
        assert q.shape == k.shape == a.shape == b.shape == gk.shape
        state, outputs = torch.zeros(len(k), *k.shape[2:], v.shape[-1]), []
        for own in zip(*(t.float().unbind(1) for t in (q, k, v, a, b, gk)), strict=True):
            query, key, value, reading, writing, decay = (t[..., None] for t in own)
            state = decay.exp() * state + writing * (reading * state).sum(-2, True) + key * value.mT
            outputs.append(scale * (query * state).sum(-2))
        return torch.stack(outputs, 1).to(v.dtype), state

    return chunk


@pytest.fixture
def calls(monkeypatch):
    calls = []
    library = SimpleNamespace(
        chunk_simple_gla=operator(3, False, calls),
        chunk_gla=operator(4, False, calls),
        chunk_gated_delta_rule=operator(3, True, calls),
        chunk_kda=operator(4, True, calls),
        chunk_dplr_delta_rule=general(calls),
    )
    monkeypatch.setattr(fla, "library", lambda: library)
    return calls


@pytest.mark.slow
def test_it_passes_the_self_test_with_and_without_documents(calls):
    assert self_test(BACKENDS["fla"], CPU, torch.bfloat16, 4, "recurrence") is None
    assert [None if call is None else call.tolist() for call in calls] == [None, [0, 263, 301, 564, 602]]


@pytest.mark.slow
@mechanisms_for("recurrence")
def test_it_takes_each_built_in(variant, calls):
    architecture = tiny_architecture(variant, head_dim=32)
    assert _trial(architecture, "recurrence", CPU, torch.bfloat16, BACKENDS["fla"]) is None
    assert len(calls) == 2


@pytest.mark.slow
def test_a_run_tests_only_its_own_operators_and_keeps_those_that_work(calls, monkeypatch):
    monkeypatch.setattr(fla.FlashLinearAttention, "unavailable_reason", lambda *_: None)
    del fla.library().chunk_simple_gla, fla.library().chunk_gla, fla.library().chunk_kda
    assert (
        choose_kernels(tiny_architecture("gated_deltanet", head_dim=32), "fla", CPU, torch.bfloat16).name
        == "fla"
    )
    hybrid = tiny_architecture(["gated_deltanet", "mamba2"], head_dim=32)
    chosen = choose_kernels(hybrid, "sdpa", CPU, torch.bfloat16)  # That leaves recurrences to `auto`.
    assert (chosen.name, "chunk_simple_gla" in chosen.reason) == ("fla+chunked", True)
    decoder = Decoder(hybrid).bfloat16()
    decoder.backend = chosen.backend
    calls.clear()
    decoder(random_ids(1, 9))
    assert len(calls) == 1


def test_auto_says_why_it_takes_the_chunked_form_on_a_cpu():
    choice = choose_kernel("auto", CPU, task="recurrence")
    assert (choice.name, "CUDA" in choice.reason) == ("chunked", True)
