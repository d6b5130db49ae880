"""The chunked loss against torch's cross-entropy."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from decoder.loss import (
    SoftTargets,
    compile_chunk_loss,
    summed_cross_entropy,
    token_cross_entropy,
    token_scores,
)
from tests.models import gradients, random_ids, tiny_decoder

# Three chunks on a CPU, the last one short.
ROWS, VOCABULARY = 600, 2**14


def inputs(dtype=torch.float32):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 4).to(dtype).requires_grad_() for rows in (ROWS, VOCABULARY))
    targets = torch.randint(VOCABULARY, (ROWS,))
    targets[::7], targets[1] = -100, 0
    return hidden, weight, targets


def plain(hidden, weight, targets, reduction="sum"):
    return functional.cross_entropy(hidden @ weight.T, targets, reduction=reduction)


def value_and_gradients(loss, hidden, weight, targets):
    value = loss(hidden, weight, targets)
    return value, *torch.autograd.grad(0.37 * value, (hidden, weight))


def test_value_and_gradients():
    arguments = inputs(torch.float64)
    assert_close(
        value_and_gradients(summed_cross_entropy, *arguments), value_and_gradients(plain, *arguments)
    )


def test_without_gradients():
    arguments = inputs(torch.float64)
    with torch.no_grad():
        assert_close(summed_cross_entropy(*arguments), plain(*arguments))
        assert_close(token_cross_entropy(*arguments), plain(*arguments, reduction="none"))


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("vocabulary", [VOCABULARY, VOCABULARY - 3], ids=["padded", "not padded"])
def test_scores_are_torchs_losses_and_likeliest_tokens(vocabulary, softcap):
    """Every logit is negative, so a column of padding that counted would be the likeliest."""
    hidden, weight, targets = (t.detach() for t in inputs(torch.float64))
    hidden, weight, targets = hidden.abs(), -weight[:vocabulary].abs(), targets % vocabulary
    logits = hidden @ weight.T if softcap is None else softcap * torch.tanh(hidden @ weight.T / softcap)
    targets[::2] = logits[::2].argmax(dim=1)
    losses, likeliest = token_scores(hidden, weight, targets, softcap)
    assert_close(losses, functional.cross_entropy(logits, targets, reduction="none"))
    assert torch.equal(likeliest, logits.argmax(dim=1) == targets)


def test_a_long_texts_loss_rounds_as_torchs_does():
    """Beside one likely token, an fp32 sum loses the many unlikely ones. Other tools report that loss."""
    hidden, weight, targets = torch.ones(600, 1), torch.zeros(50_000, 1), torch.zeros(600, dtype=torch.long)
    weight[0] = 17
    found, expected = (loss(hidden, weight, targets) for loss in (summed_cross_entropy, plain))
    assert abs(found - expected) < 1e-3 < abs(plain(hidden.double(), weight.double(), targets) - expected)
    assert abs(token_scores(hidden, weight, targets)[0].sum() - expected) < 1e-3


def test_a_target_whose_probability_underflows_keeps_its_loss():
    assert (
        token_cross_entropy(torch.tensor([[500.0]]), torch.tensor([[1.0], [0.0]]), torch.tensor([1])) == 500
    )


def test_bf16_autocast():
    arguments = inputs()
    with torch.autocast("cpu", torch.bfloat16):
        value, *found = value_and_gradients(summed_cross_entropy, *arguments)
        expected_value, *expected = value_and_gradients(plain, *arguments)
    assert_close(value, expected_value)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == torch.float32
        assert (ours - theirs).norm() < 0.01 * theirs.norm()


def test_no_target_gives_no_loss_and_no_gradient():
    hidden, weight, targets = inputs()
    results = value_and_gradients(summed_cross_entropy, hidden, weight, torch.full_like(targets, -1))
    assert not any(t.any() for t in results)


@pytest.mark.parametrize("training", [True, False])
def test_the_full_logits_never_exist(training):
    sizes, saved = [], []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                sizes.append(result.numel())
            return result

    arguments = inputs()
    keep = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t)
    with Sizes(), keep, torch.set_grad_enabled(training):
        summed_cross_entropy(*arguments)
    assert max(sizes) == 256 * VOCABULARY  # One chunk.
    assert sum(saved) <= 4 * (ROWS + VOCABULARY)


@pytest.mark.parametrize("tied", [True, False])
def test_a_decoders_loss_is_that_of_its_logits(tied):
    decoder = tiny_decoder(tie_embeddings=tied).double()
    ids, targets = random_ids(2, 9), random_ids(2, 9, seed=1)
    found = decoder.loss(ids, targets)
    expected = functional.cross_entropy(decoder(ids).flatten(0, 1), targets.flatten(), reduction="sum")
    assert_close((found, gradients(decoder, found)), (expected, gradients(decoder, expected)))


@pytest.mark.parametrize("autocast", [False, True], ids=["fp64", "bf16"])
def test_one_compiled_graph_gives_the_same_for_every_number_of_rows(autocast):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = partial(summed_cross_entropy, fused=compile_chunk_loss(backend=counter, fullgraph=True))
    hidden, weight, targets = inputs(torch.float32 if autocast else torch.float64)
    for rows in (300, 258, 40):
        arguments = hidden[:rows], weight, targets[:rows]
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            found, expected = (value_and_gradients(f, *arguments) for f in (compiled, summed_cross_entropy))
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.dtype == theirs.dtype
            assert (ours - theirs).norm() < (1e-3 if autocast else 1e-12) * theirs.norm()
    assert counter.frame_count == 1


def test_a_compiled_decoder_has_one_graph_for_its_blocks_and_one_for_its_loss():
    torch.compiler.reset()
    counter, ids = CompileCounterWithBackend("eager"), random_ids(2, 9)
    plain_decoder, compiled = tiny_decoder().double(), tiny_decoder().double()
    compiled.compile_parts(backend=counter, fullgraph=True)
    found, expected = (gradients(d, d.loss(ids, ids)) for d in (compiled, plain_decoder))
    assert_close(found, expected)
    assert counter.frame_count == 2
    assert compiled.state_dict().keys() == plain_decoder.state_dict().keys()


@pytest.mark.parametrize(("softcap", "taught"), [(3.0, False), (None, True), (3.0, True)])
def test_a_cap_and_a_teacher_go_through_the_compiled_loss(softcap, taught):
    torch.compiler.reset()
    counter, (hidden, weight, targets) = CompileCounterWithBackend("eager"), inputs(torch.float64)
    teacher = SoftTargets(hidden.detach().flip(0), weight.detach()[:-5], 2.0) if taught else None
    loss = partial(summed_cross_entropy, softcap=softcap, teacher=teacher)
    compiled = partial(loss, fused=compile_chunk_loss(backend=counter, fullgraph=True))
    assert_close(*(value_and_gradients(f, hidden, weight, targets) for f in (compiled, loss)))
    assert counter.frame_count == 1
