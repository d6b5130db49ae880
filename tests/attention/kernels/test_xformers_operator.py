"""xformers inside compiled blocks, with the library's real functions around stand-in GPU operators."""

import pytest
import torch
from torch.testing import assert_close

from attention.kernels import BACKENDS
from attention.kernels.selection import self_test
from attention.kernels.xformers.operator import attend_rows
from tests.attention.kernels.scenarios import SCENARIOS
from tests.attention.kernels.stand_in import Operators
from tests.models import every_mechanism, gradients, is_recurrent, packed, random_ids, task_of, tiny_decoder

pytest.importorskip("xformers")

every_layout = pytest.mark.parametrize("padded", [False, True], ids=["flash", "cutlass"])


@every_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_passes_the_self_test_and_attends_again_only_after_padding(padded, dtype, monkeypatch):
    operators = Operators(padded).install(monkeypatch)
    assert self_test(BACKENDS["xformers"].when_compiled(), torch.device("cpu"), dtype, 10) is None
    assert operators.passes == 3 * (["forward"] * (1 + padded) + ["backward"])


@every_layout
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("documents", [None, ([32], [32]), ([1, 31], [9, 9, 14])], ids=str)
def test_agrees_with_eager_at_a_length_that_needs_no_padding(padded, window, documents, monkeypatch):
    Operators(padded).install(monkeypatch)
    decoder, ids, results = tiny_decoder("mla", window=window), random_ids(2, 32), []
    for decoder.backend in (BACKENDS["xformers"].when_compiled(), BACKENDS["eager"]):
        loss = decoder.loss(ids, ids, documents and packed(*documents))
        results.append((loss, gradients(decoder, loss)))
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@every_layout
def test_is_a_well_formed_operator(padded, monkeypatch):
    Operators(padded).install(monkeypatch)
    tensors = [torch.randn(2, 2, 7, 8).transpose(1, 2).requires_grad_() for _ in range(3)]
    results = torch.library.opcheck(attend_rows, (*tensors, packed([3, 4], [7]), 2, 0.3))
    assert set(results.values()) == {"SUCCESS"}


def compile_blocks(decoder, kernel="xformers", compiler="aot_eager"):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    decoder.backend, counter = BACKENDS[kernel], CompileCounterWithBackend(compiler)
    for block in decoder.blocks:
        block.compile(backend=counter, fullgraph=True)
    return counter


def assert_one_graph(variant, checkpointing=False, graphs=1, **options):
    plain, compiled = tiny_decoder(variant), tiny_decoder(variant)
    if is_recurrent(variant):  # Its norm on each head would magnify fp32's rounding.
        plain.double(), compiled.double()
    compiled.activation_checkpointing, counter = checkpointing, compile_blocks(compiled, **options)
    ids = random_ids(2, 8)
    for positions in (packed([3, 5], [8]), packed([8], [1, 1, 6])):
        found, expected = (gradients(d, d.loss(ids, ids, positions)) for d in (compiled, plain))
        assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert counter.frame_count == graphs


@pytest.mark.slow
@every_mechanism
def test_one_graph_serves_every_block_and_all_document_boundaries(variant, monkeypatch):
    operators = Operators(padded=False).install(monkeypatch)
    # The first layer of value_residual has no first layer to read, so it is a graph of its own.
    assert_one_graph(variant, compiler="eager", graphs=1 + (variant["name"] == "value_residual"))
    # One branch of the parallel layer is a softmax, and so are the two of NSA's that select nothing.
    calls = {"parallel": 1, "nsa": 2}.get(variant["name"], task_of(variant) == "softmax")
    assert operators.passes.count("backward") == 4 * calls


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "kernel", "checkpointing"), [("gqa", "xformers", True), ("mla", "sdpa", False)]
)
def test_the_backward_pass_is_traced_too(variant, kernel, checkpointing, monkeypatch):
    operators = Operators(padded=False).install(monkeypatch)
    assert_one_graph(variant, checkpointing, kernel=kernel)
    assert operators.passes.count("backward") == (4 if kernel == "xformers" else 0)


@pytest.mark.slow
def test_compiled_blocks_continue_a_cache(monkeypatch):
    Operators(padded=False).install(monkeypatch)
    scenario = SCENARIOS["cache"]
    decoder = scenario.decoder("gqa", layers=1)
    expected = scenario.run(decoder, "eager")
    compile_blocks(decoder, compiler="eager")
    assert_close(scenario.run(decoder, "xformers"), expected, atol=2e-5, rtol=1e-4)
