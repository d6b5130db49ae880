"""`choose_kernel`, with backends that stand in for a working and a broken xformers."""

from dataclasses import replace

import pytest
import torch

from attention import ConfigError
from attention.kernels import BACKENDS, KernelChoice, choose_kernel
from attention.kernels.eager import Eager
from attention.kernels.selection import self_test
from attention.kernels.xformers import backend as xformers

CPU = torch.device("cpu")


class Faulty(Eager):
    """Passes its arguments through `fault` first."""

    def __init__(self, fault):
        self.fault = fault

    def __call__(self, query, keys, values, mask, scale):
        query, mask = self.fault(query, mask)
        return super().__call__(query, keys, values, mask, scale)


def missing_operator(query, mask):
    raise NotImplementedError("No operator found\nand a long list of reasons")


FAULTS = {
    "ignores documents": lambda query, mask: (query, replace(mask, positions=None)),
    "window off by one": lambda query, mask: (query, replace(mask, window=mask.window and mask.window + 1)),
    "wrong past one tile": lambda query, mask: (query, replace(mask, window=mask.window or 128)),
    "wrong gradient only": lambda query, mask: (2 * query - query.detach(), mask),
    "not a number": lambda query, mask: (query * torch.nan, mask),
}


def test_auto_takes_sdpa_on_a_cpu_and_says_why():
    choice = choose_kernel("auto", CPU)
    assert choice.name == "sdpa"
    assert "CUDA devices only" in choice.reason


@pytest.mark.parametrize("name", ["sdpa", "eager"])
def test_a_named_kernel_is_taken(name):
    assert choose_kernel(name, CPU) == KernelChoice(name, "asked for")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("xformers", "cannot run.*CUDA.*`model.kernel=auto"),
        ("flash", "auto, xformers, sdpa, flex, blocked, gather, fla, chunked, looped, eager"),
    ],
)
def test_a_kernel_that_cannot_run_is_refused(name, message):
    with pytest.raises(ConfigError, match=message):
        choose_kernel(name, CPU)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_auto_takes_a_backend_that_passes_the_self_test(dtype, monkeypatch):
    monkeypatch.setitem(BACKENDS, "xformers", Eager())
    with torch.inference_mode():
        assert choose_kernel("auto", CPU, dtype, head_dim=8).name == "xformers"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fault", FAULTS.values(), ids=list(FAULTS))
def test_the_self_test_catches_a_wrong_backend(fault, dtype, monkeypatch):
    monkeypatch.setitem(BACKENDS, "xformers", Faulty(fault))
    choice = choose_kernel("auto", CPU, dtype, head_dim=8)
    assert choice.name == "sdpa"
    assert "differed from SDPA" in choice.reason


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0.005), (torch.bfloat16, 0.05)], ids=str)
def test_the_self_test_has_its_documented_tolerance(dtype, tolerance):
    def passes(error):
        return self_test(lambda *inputs: (1 + error) * Eager()(*inputs), CPU, dtype, 8) is None

    assert passes(0.7 * tolerance)
    assert not passes(1.3 * tolerance)


def test_a_backend_answers_to_the_released_name_too():
    assert "CUDA devices only" in BACKENDS["xformers"].unavailable_reason(CPU)


def test_the_self_test_reaches_what_a_compiled_block_runs(monkeypatch):
    backend = Eager()
    backend.when_compiled = lambda: Faulty(FAULTS["wrong gradient only"])
    monkeypatch.setitem(BACKENDS, "xformers", backend)
    assert "differed from SDPA" in choose_kernel("auto", CPU, head_dim=8).reason


def test_a_backend_that_raises_is_passed_over_or_refused(monkeypatch):
    monkeypatch.setitem(BACKENDS, "xformers", Faulty(missing_operator))
    reason = "its self-test raised NotImplementedError: No operator found"
    assert choose_kernel("auto", CPU) == KernelChoice("sdpa", reason)
    with pytest.raises(ConfigError, match=reason):
        choose_kernel("xformers", CPU)


@pytest.mark.parametrize("error", [ImportError, AttributeError, OSError])
def test_auto_survives_a_broken_install(error, monkeypatch):
    def broken():
        raise error("built for another torch")

    monkeypatch.setattr(xformers, "library", broken)
    choice = choose_kernel("auto", torch.device("cuda"))
    assert choice.name == "sdpa"
    assert "built for another torch" in choice.reason


def test_the_adapter_passes_the_self_test_and_leaves_the_random_state_alone(xformers_calls):
    state = torch.get_rng_state()
    assert self_test(BACKENDS["xformers"], CPU, torch.float32, 10) is None
    assert len(xformers_calls) == 4  # One for each mask but the knockout, and one against a cache.
    assert torch.equal(torch.get_rng_state(), state)
