"""The xformers adapter on a CPU, against the real library's masks and dispatcher."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from attention import Kernel, Mask
from attention.kernels import BACKENDS
from attention.kernels.xformers.library import library
from tests.attention.kernels.scenarios import SCENARIOS, every_scenario
from tests.models import every_plain_softmax


@every_plain_softmax
@every_scenario
def test_agrees_with_eager(variant, scenario, xformers_calls):
    decoder = scenario.decoder(variant)
    assert_close(scenario.run(decoder, "xformers"), scenario.run(decoder, "eager"), atol=2e-5, rtol=1e-4)
    assert xformers_calls


@pytest.mark.parametrize("length", [1, 7, 498])
@pytest.mark.usefixtures("xformers_calls")
def test_awkward_lengths_and_head_sizes_agree_with_eager(length):
    scenario = SCENARIOS["documents"]
    decoder = scenario.decoder("gqa", layers=1, head_dim=10)
    found, expected = (scenario.run(decoder, backend, length) for backend in ("xformers", "eager"))
    assert_close(found, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["causal", "documents", "window", "documents-window"])
def test_training_builds_no_dense_mask(name, xformers_calls, monkeypatch):
    monkeypatch.delattr(Mask, "bias")
    SCENARIOS[name].run(SCENARIOS[name].decoder("gqa"), "xformers")
    assert len(xformers_calls) == 2
    assert all(isinstance(mask, library().AttentionBias) for *_, mask in xformers_calls)


def test_layers_share_one_translation_of_the_documents(xformers_calls):
    SCENARIOS["documents"].run(SCENARIOS["documents"].decoder("mha"), "xformers")
    first, second = (mask for *_, mask in xformers_calls)
    assert first is second


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize(
    "keys",
    [
        pytest.param(torch.ones(2, 5, 4, 11)[..., 3:], id="unaligned"),
        pytest.param(torch.ones(2, 5, 4, 16)[..., ::2], id="strided"),
        pytest.param(torch.ones(2, 5, 1, 8), id="shared"),
    ],
)
def test_kernels_get_aligned_rows_and_no_repeats_by_stride(keys, length, xformers_calls):
    Kernel(BACKENDS["xformers"], Mask())(torch.ones(2, length, 4, 8), keys, keys)
    ((*tensors, _),) = xformers_calls
    for t in tensors:
        assert t.stride(-1) == 1
        assert t.storage_offset() % 8 == 0
        assert all(stride > 0 and stride % 8 == 0 for stride in t.stride()[:-1])


def test_a_step_reads_shared_heads_in_place(xformers_calls):
    keys = torch.ones(2, 5, 2, 8)
    Kernel(BACKENDS["xformers"], Mask())(torch.ones(2, 1, 4, 8), keys, keys)
    ((_, passed_keys, passed_values, _),) = xformers_calls
    assert passed_keys.data_ptr() == passed_values.data_ptr() == keys.data_ptr()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["documents", "cache"])
def test_heads_too_wide_for_a_newer_gpu_go_to_sdpa(name, compiled, xformers_calls, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=10))
    if compiled:
        monkeypatch.setitem(BACKENDS, "xformers", BACKENDS["xformers"].when_compiled())
    scenario = SCENARIOS[name]
    decoder = scenario.decoder({"name": "mla", "rope_dim": 256}, layers=1)
    assert_close(scenario.run(decoder, "xformers"), scenario.run(decoder, "eager"), atol=2e-5, rtol=1e-4)
    assert not xformers_calls


@pytest.mark.slow
def test_the_dispatcher_has_an_operator_for_every_input(pytestconfig):
    pytest.importorskip("xformers")
    command = [sys.executable, "-m", "tests.attention.kernels.dispatcher"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {
        "torch.float32": ["cutlassB-pt", "cutlassF-pt"],
        "torch.bfloat16": ["fa2B", "fa2F"],
    }
