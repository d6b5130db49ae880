"""The chunked form of the recurrence against the token loop, and the loop against its closed forms."""

from itertools import product

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from attention.kernels import BACKENDS, Kernel, Mask, Updates
from tests.models import every_recurrence, gradients, packed, random_ids, tiny_decoder

HEADS, KEY, VALUE = 2, 5, 3
FORMS = list(product((0, 1, KEY), (False, True, "general")))
every_form = pytest.mark.parametrize(("decays", "delta"), FORMS)
# Around one and two chunks, of 32 tokens with a decay for each channel and of 64 without.
LENGTHS = (1, 3, 31, 32, 33, 63, 64, 65, 129)


def draw(length, decays, delta, strength=0.3, dtype=torch.float64):
    generator = torch.Generator().manual_seed(length)

    def normal(*shape):
        return torch.randn(2, *shape, generator=generator, dtype=torch.float64)

    inputs = {
        "query": normal(length, HEADS, KEY),
        "state": normal(HEADS, KEY, VALUE),
        "keys": functional.normalize(normal(length, HEADS, KEY), dim=-1),
        "values": normal(length, HEADS, VALUE),
    }
    if decays:  # Heavy-tailed, so that weak decays follow strong ones.
        inputs["log_decay"] = -strength * normal(length, HEADS, decays).pow(4)
    if delta == "general":
        inputs["a"] = -functional.normalize(normal(length, HEADS, KEY), dim=-1)
        inputs["b"] = -inputs["a"] * normal(length, HEADS, KEY).sigmoid()
    elif delta:
        inputs["beta"] = 2 * normal(length, HEADS, 1).sigmoid()
    return {name: t.to(dtype).requires_grad_() for name, t in inputs.items()}


def run(backend, inputs, positions=None):
    updates = Updates(**{name: t for name, t in inputs.items() if name not in ("query", "state")})
    heads, state = Kernel(BACKENDS[backend], Mask(positions), 0.7).recur(
        inputs["query"], updates, inputs["state"]
    )
    found = torch.autograd.grad(heads.sin().sum() + state.cos().sum(), list(inputs.values()))
    return {"heads": heads, "last state": state} | dict(zip(inputs, found, strict=True))


@every_form
@pytest.mark.parametrize("strength", [0.01, 300], ids=["weak", "strong"])
def test_chunks_equal_the_loop_in_outputs_and_gradients(decays, delta, strength):
    for length in LENGTHS:
        inputs = draw(length, decays, delta, strength)
        # The first row continues the state, and documents start on and beside the borders of chunks.
        index = torch.arange(length)
        for positions in (None, torch.stack([(index + 5) % 37, index % 32])):
            assert_close(
                run("chunked", inputs, positions), run("eager", inputs, positions), atol=1e-9, rtol=0
            )


@every_form
def test_fp32_stays_exact_under_a_strong_decay(decays, delta):
    exact = run("eager", draw(200, decays, delta, 300))
    found = run("chunked", draw(200, decays, delta, 300, torch.float32))
    for name, expected in exact.items():
        assert (found[name] - expected).abs().max() <= 1e-4 * max(expected.abs().max(), 1), name


def test_a_decay_of_minus_infinity_forgets_everything():
    inputs = draw(70, 1, True)
    inputs["log_decay"].detach()[:, 40] = -torch.inf
    assert_close(run("chunked", inputs), run("eager", inputs))


@pytest.mark.parametrize("decays", [0, 1, KEY])
def test_without_beta_the_loop_is_attention_without_a_softmax(decays):
    inputs = draw(9, decays, delta=False) | {
        "state": torch.zeros(2, HEADS, KEY, VALUE).double().requires_grad_()
    }
    total = inputs.get("log_decay", torch.zeros(2, 9, HEADS, 1)).cumsum(dim=1).exp()
    weights = torch.einsum("bihd,bjhd->bhij", inputs["query"] * total, inputs["keys"] / total).tril()
    assert_close(
        run("eager", inputs)["heads"], 0.7 * torch.einsum("bhij,bjhd->bihd", weights, inputs["values"])
    )


def test_the_delta_rule_at_beta_1_recalls_the_value_that_it_has_just_stored():
    inputs = draw(9, 1, True)
    inputs["beta"].detach().fill_(1)
    inputs["query"].detach().copy_(inputs["keys"])
    assert_close(run("eager", inputs)["heads"], 0.7 * inputs["values"])


@every_recurrence
@pytest.mark.parametrize("strong", [False, True], ids=["weak", "strong"])
def test_each_built_in_has_the_same_loss_and_gradients_in_chunks_and_in_the_loop(variant, strong):
    decoder = tiny_decoder(variant, layers=1).double()
    for name, parameter in decoder.named_parameters():
        if strong and name.endswith(("log_rate", "decay_up.bias")):
            parameter.detach().fill_(4 if name.endswith("log_rate") else -600)
    for length in (31, 33, 64, 65):
        ids, results = random_ids(2, length), []
        for decoder.backend in (BACKENDS["chunked"], BACKENDS["eager"]):
            loss = decoder.loss(ids, ids.roll(1), packed([length], [20, length - 20]))
            results.append((loss, gradients(decoder, loss)))
        assert_close(*results, atol=1e-8, rtol=1e-9)


def test_the_state_stays_in_fp32_under_autocast():
    inputs = draw(70, 1, True, dtype=torch.float32)
    expected = run("eager", inputs)["last state"]
    for backend in ("chunked", "eager"):
        with torch.autocast("cpu", torch.bfloat16):
            updates = Updates(*(inputs[name] for name in ("keys", "values", "log_decay", "beta")))
            heads, state = Kernel(BACKENDS[backend], Mask()).recur(inputs["query"], updates, inputs["state"])
        assert heads.dtype == torch.float32
        assert_close(state, expected)
