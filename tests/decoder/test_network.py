"""Whole networks: documents, precision and activation checkpointing."""

import pytest
import torch
from torch.testing import assert_close

from attention.kernels import BACKENDS
from decoder import Decoder, LayerGroups, fusion, record
from tests.models import (
    VOCABULARY,
    every_mechanism,
    every_softmax,
    gradients,
    packed,
    random_ids,
    shares_a_cache,
    tiny_architecture,
    tiny_decoder,
)

IDS, TARGETS = random_ids(2, 12), random_ids(2, 12, seed=1)
POSITIONS = packed([5, 7], [3, 1, 8])


@every_mechanism
@pytest.mark.parametrize("backend", ["eager", "sdpa"])
def test_packed_documents_do_not_see_each_other(variant, backend):
    decoder = tiny_decoder(variant).double()
    decoder.backend = BACKENDS[backend]
    edited = IDS.clone()
    edited[0, :5] = (edited[0, :5] + 1) % VOCABULARY
    second = decoder(IDS, POSITIONS)[0, 5:]
    # A running sum over the row rounds differently after another first document.
    rounding = 1e-13 * (variant["name"] in ("forgetting", "rwkv7"))
    assert_close(decoder(edited, POSITIONS)[0, 5:], second, atol=rounding, rtol=0)
    assert_close(decoder(IDS[:1, 5:])[0], second)
    assert not torch.allclose(decoder(edited)[0, 5:], decoder(IDS)[0, 5:])


@every_mechanism
def test_a_token_changes_its_own_and_later_logits_only(variant):
    decoder = tiny_decoder(variant)
    edited = IDS.clone()
    edited[:, 7] = (edited[:, 7] + 1) % VOCABULARY
    changed = (decoder(edited) != decoder(IDS)).any(dim=-1)
    reached = 8 if "top_k" in variant else 12  # A later token need not select it.
    assert torch.equal(changed[:, :reached], (torch.arange(reached) >= 7).expand(2, -1))


def test_each_layer_has_its_own_window():
    decoder = tiny_decoder(window=[2, 4])
    edited = IDS.clone()
    edited[:, 0] = (edited[:, 0] + 1) % VOCABULARY
    changed = (decoder(edited) != decoder(IDS)).any(dim=-1)
    assert torch.equal(changed, (torch.arange(12) <= 1 + 3).expand(2, -1))


@every_mechanism
def test_a_cast_to_bf16_and_back_leaves_rope_exact(variant):
    decoder, cast = tiny_decoder(variant, layers=1), tiny_decoder(variant, layers=1).bfloat16().float()
    cast.load_state_dict(decoder.state_dict())
    positions = 250 + torch.arange(12).expand(2, -1)
    assert torch.equal(cast(IDS, positions), decoder(IDS, positions))


@every_softmax
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.filterwarnings("error")
def test_a_step_in_bf16_follows_fp32_and_lowers_the_loss(variant, precision):
    # Rounding can change a selection, and with it the gradient. So here it has room for each document.
    decoder = Decoder(tiny_architecture(variant | ({"top_k": 10} if "top_k" in variant else {})))
    exact = gradients(decoder, decoder.loss(IDS, TARGETS, POSITIONS))
    if precision == "bf16-true":
        decoder.bfloat16()

    def loss():
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16-mixed"):
            return decoder.loss(IDS, TARGETS, POSITIONS)

    before = loss()
    found = gradients(decoder, before)
    # Softpick's gradient has a pole where a row's logits are all near zero, so rounding can move it far.
    # An indexer's has a step at each ReLU.
    for name, parameter in decoder.named_parameters():
        smooth = variant["name"] != "softpick" and "index_" not in name
        assert (found[name] - exact[name]).norm() <= 0.1 * exact[name].norm() or not smooth, name
        parameter.data -= 2e-3 * found[name]
    assert before.dtype == torch.float32
    assert loss() < before


@every_mechanism
@pytest.mark.parametrize("groups", [LayerGroups(), LayerGroups(2, "cache")], ids=["alone", "shared-cache"])
def test_activation_checkpointing_recomputes_the_same_gradients(variant, groups):
    if groups.size and not shares_a_cache(variant):
        groups = LayerGroups(2, "parts" if variant["name"] == "parallel" else "to_query")
    decoder = tiny_decoder(variant, layer_groups=groups)
    expected = gradients(decoder, decoder.loss(IDS, TARGETS, POSITIONS))
    passes = []
    decoder.blocks[0].attention.register_forward_pre_hook(lambda *_: passes.append(None))
    decoder.activation_checkpointing = True
    assert_close(gradients(decoder, decoder.loss(IDS, TARGETS, POSITIONS)), expected)
    assert len(passes) == 2


def test_the_gelu_feed_forward_has_two_matrices():
    ffn, x = tiny_decoder(ffn="gelu").blocks[0].ffn, torch.randn(3, 32)
    up, down = ffn.parameters()
    inner = x @ up.T
    assert_close(ffn(x), inner * (1 + torch.erf(inner / 2**0.5)) / 2 @ down.T)


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "products"), [("gqa", 4), ("mla", 5), ("gated", 4)])
def test_projections_of_one_input_are_compiled_as_one_product(variant, products, monkeypatch):
    def merging(module, inputs):
        fusion.MergeProjections()(module.graph)
        counts.append(len(module.graph.find_nodes(op="call_function", target=torch.nn.functional.linear)))
        module.recompile()
        return module

    torch.compiler.reset()
    monkeypatch.setattr(fusion, "DEVICES", ("cpu",))
    plain, compiled, counts = tiny_decoder(variant).double(), tiny_decoder(variant).double(), []
    compiled.compile_parts(backend=merging, fullgraph=True)
    torch.testing.assert_close(*(gradients(one, one.loss(IDS, TARGETS)) for one in (compiled, plain)))
    assert counts[0] == products


def test_a_narrow_residual_stream_is_in_the_type_of_autocast():
    decoder = tiny_decoder(norm="layer", block="post_norm", output_bias=True)
    expected, decoder.narrow_residual = decoder.loss(IDS, TARGETS), True
    assert decoder.loss(IDS, TARGETS) == expected
    with record(decoder, "residual") as found, torch.autocast("cpu", torch.bfloat16):
        assert decoder.loss(IDS, TARGETS).item() == pytest.approx(expected.item(), rel=0.01)
    assert {t.dtype for t in found.values()} == {torch.bfloat16}
