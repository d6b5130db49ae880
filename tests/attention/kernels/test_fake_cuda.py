"""What torch does with CUDA tensors only, on fake and meta tensors: they have a type, and no values."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from attention import Attention, Context, Kernel, Mask, RMSNorm, Tokens
from attention.kernels import BACKENDS
from decoder import Decoder
from tests.models import every_softmax, packed, random_ids, tiny_architecture, tiny_decoder


@pytest.fixture
def cuda_autocast():
    """Fake tensors under CUDA's own autocast rules. `torch.autocast` would turn itself off without a GPU."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    with FakeTensorMode(), torch.no_grad():
        yield
    torch.set_autocast_enabled("cuda", False)
    torch.set_autocast_dtype("cuda", before)


class Allowed(TorchFunctionMode):
    """Lists, for each call of SDPA, whether torch was free to take a kernel."""

    def __init__(self, enabled=torch.backends.cuda.cudnn_sdp_enabled):
        self.enabled, self.calls = enabled, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is functional.scaled_dot_product_attention:
            self.calls.append(self.enabled())
        return function(*args, **kwargs or {})


def meta_decoder():
    with torch.device("meta"):
        return Decoder(tiny_architecture(layers=1))


def ids(rows, length):
    return torch.zeros(rows, length, dtype=torch.long, device="meta")


def test_the_norm_keeps_bf16(cuda_autocast):
    x = torch.empty(2, 8, dtype=torch.bfloat16, device="cuda")
    assert nn.LayerNorm(8, device="cuda")(x).dtype == torch.float32
    assert RMSNorm(8, device="cuda")(x).dtype == torch.bfloat16


@pytest.mark.parametrize("norm", [RMSNorm, nn.RMSNorm, nn.LayerNorm])
def test_memory_has_the_compute_type_whichever_norm_a_plugin_takes(norm, cuda_autocast):
    class Normed(Attention):
        def query(self, x, tokens):
            return self.split_heads(x)

        def memory(self, x, tokens):
            heads = self.split_heads(x.bfloat16())
            return {"k": norm(self.spec.head_dim)(heads), "v": heads, "ids": tokens.ids}

        def output(self, heads, x):
            return x

    layer = Normed(tiny_architecture().spec(0))
    with torch.device("cuda"):
        tokens = Tokens(*[torch.zeros(2, 5, dtype=torch.long)] * 2)
        context = Context(tokens, tokens, Kernel(lambda query, *_: query, Mask()))
        _, memory = layer(torch.empty(2, 5, 32), context)
    assert [t.dtype for t in memory.values()] == [torch.bfloat16, torch.bfloat16, torch.long]


@every_softmax
def test_a_cache_in_mixed_precision_is_half_the_size(variant):
    decoder, sizes = tiny_decoder(variant, layers=1), []
    # As torch's norms do under CUDA's autocast.
    for module in decoder.modules():
        if isinstance(module, nn.RMSNorm):
            module.register_forward_hook(lambda module, inputs, output: output.float())
    for mixed in (False, True):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            decoder.hidden(random_ids(1, 3), cache=(cache := decoder.new_cache(3)))
        sizes.append(cache.nbytes)
    assert sizes[0] == 2 * sizes[1]


def test_a_block_is_one_graph_in_mixed_precision():
    torch.compiler.reset()
    plain, compiled = (tiny_decoder({"name": "mha", "qk_norm": True}, layers=1) for _ in range(2))
    compiled.compile_parts(backend="eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = (decoder(random_ids(1, 3)) for decoder in (compiled, plain))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("backend", ["sdpa", "xformers"])
def test_padded_generation_leaves_cudnn_out(backend):
    decoder = meta_decoder()
    decoder.fixed_shapes, cache = True, decoder.new_cache(8)
    with torch.no_grad(), Allowed() as cudnn:
        decoder.hidden(ids(2, 4), packed([1, 3], [4]), cache)
        decoder.backend = BACKENDS[backend]
        decoder.hidden(ids(2, 3), cache=cache)
        decoder.hidden(ids(2, 1), cache=cache)
    assert cudnn.calls == [False] * 3
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("positions", [None, packed([1, 3], [4])], ids=["causal", "documents"])
def test_only_training_on_fixed_shapes_may_take_cudnn(positions):
    decoder, cudnn = meta_decoder(), Allowed()
    for decoder.fixed_shapes, gradients in ((False, True), (True, False), (True, True)):
        with torch.set_grad_enabled(gradients), cudnn:
            decoder.hidden(ids(2, 4), positions)
    assert cudnn.calls == [False, False, True]


def test_a_callers_own_choice_of_torchs_kernels_holds():
    heads = torch.empty(1, 4, 2, 8, device="meta")
    with sdpa_kernel(SDPBackend.MATH), Allowed(torch.backends.cuda.flash_sdp_enabled) as flash:
        Kernel(BACKENDS["sdpa"], Mask())(heads, heads, heads)
    assert flash.calls == [False]


def test_a_compiled_block_is_one_graph_that_leaves_cudnn_out():
    torch.compiler.reset()
    decoder, graphs, cudnn = meta_decoder(), [], Allowed()

    def run(*inputs):
        with cudnn:
            return graphs[-1](*inputs)

    decoder.compile_parts(backend=lambda graph, _: graphs.append(graph) or run, fullgraph=True)
    for positions in (packed([1, 3], [4]), packed([4], [2, 2])):
        decoder.hidden(ids(2, 4), positions)
    assert (len(graphs), cudnn.calls) == (1, [False, False])
