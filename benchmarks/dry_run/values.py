"""The stage `values`: the libraries' real kernels in Triton's interpreter, against attnlab's references."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from unittest.mock import patch

import torch
from torch import Tensor

from attention import Recipe
from attention.kernels import BACKENDS, Backend
from attention.kernels.kernel import PerTask
from attention.kernels.self_test import disagreement, forgetting_test, self_test, step_test
from attention.kernels.xformers.split import FEWEST_KEYS, SplitKeys
from attention.operations.recurrence import Form
from benchmarks.dry_run import interpreter
from benchmarks.gpu.stage import Row, expect
from decoder import Architecture, Decoder, Shape, compile_decoding
from decoder.generation.stepping import decode_step

CPU, DTYPE = torch.device("cpu"), torch.bfloat16
# Query heads, KV heads and head size. MLA's is its latent with the rotary key, which is no power of two.
STEPS = {"mha": (2, 2, 32), "gqa": (4, 2, 32), "mqa": (4, 1, 64), "mla": (4, 1, 48)}
FORMS = {
    "linear": Form(1, 16, 17, 0, False),
    "mamba2": Form(1, 16, 16, 1, False),
    "gla": Form(1, 16, 16, 16, False),
    "deltanet": Form(1, 16, 16, 0, True),
    "gated_deltanet": Form(1, 16, 16, 1, True),
    "kda": Form(1, 16, 16, 16, True),
    "rwkv7": Form(1, 16, 16, 16, False, general=True),
}
# The error allowed, in steps of bf16. A recurrence or a whole network rounds at each of its products.
ROUNDINGS = {"split keys": 2, "fla": 4, "a network": 4}


def tests() -> dict[str, Callable[[], str | None]]:
    """The self-tests that a run on a GPU starts with."""
    fla = BACKENDS["fla"]
    return {
        **{
            f"split keys, {name}": partial(step_test, SplitKeys(), CPU, DTYPE, *one)
            for name, one in STEPS.items()
        },
        **{
            f"fla, {name}": partial(self_test, fla, CPU, DTYPE, 16, "recurrence", one)
            for name, one in FORMS.items()
        },
        "fla, forgetting": partial(forgetting_test, fla, CPU, DTYPE, 16),
    }


def rows() -> dict[str, Callable[[], Row]]:
    if find_spec("fla"):  # Without it, only its own rows fail.
        interpreter.prepare_fla()
    found = tests() | {
        "a network, eager steps through split keys": partial(_steps, compiled=False),
        "a network, compiled steps through split keys": partial(_steps, compiled=True),
        **{
            f"a network, a compiled block of {name}": partial(_block, name)
            for name in ("gated_deltanet", "forgetting")
        },
    }
    return {name: partial(_row, test, ROUNDINGS[name.partition(",")[0]]) for name, test in found.items()}


def _row(test: Callable[[], str | None], roundings: int) -> Row:
    tolerance = roundings * torch.finfo(DTYPE).eps
    with patch("attention.kernels.self_test.TOLERANCE_IN_16_BITS", tolerance):
        fault = test()
    expect(fault is None, f"{fault}.")
    return {"found": f"within {tolerance:.1%} of the reference's largest value"}


def _decoder(attention: object, window: object = None) -> Decoder:
    shape = Shape(2, width=32, heads=2, ffn_width=32)
    return Decoder(Architecture(Recipe.parse(attention), 64, shape, window=window, init="fan_in"))  # type: ignore[arg-type]


def _steps(compiled: bool) -> str | None:
    """MLA and GQA in a padded batch, through the cache's own layout and masks."""
    decoder = _decoder([{"name": "mla", "kv_rank": 16}, "gqa"]).to(DTYPE).eval()
    ids = torch.randint(64, (2, 800), generator=torch.Generator().manual_seed(0))
    positions = (torch.arange(799) - torch.tensor([[0], [790]])).clamp(min=0)
    if compiled:
        compile_decoding(decoder, backend="aot_eager", fullgraph=True)

    @torch.no_grad()
    def work(backend: Backend) -> list[Tensor]:
        decoder.backend = PerTask({"step": backend})
        decoder.hidden(ids[:, :-1], positions, cache := decoder.new_cache(FEWEST_KEYS))
        return [decode_step(decoder, ids[:, -1], cache)]

    return disagreement(work, SplitKeys(), BACKENDS["eager"], DTYPE)


def _block(attention: str) -> str | None:
    """One graph, with the library behind a custom operator."""
    decoder, ids = _decoder(attention), torch.arange(40).view(1, -1)
    decoder.blocks[0].compile(backend="aot_eager", fullgraph=True)

    def work(backend: Backend) -> list[Tensor]:
        decoder.backend = PerTask({"recurrence": backend, "forgetting": backend})
        with torch.autocast("cpu", DTYPE):
            states = decoder.hidden(ids, ids % 25, depth=1)
        gradients = torch.autograd.grad(states.sin().sum(), list(decoder.blocks[0].attention.parameters()))
        return [states, torch.cat([gradient.flatten() for gradient in gradients])]

    return disagreement(work, BACKENDS["fla"], BACKENDS["eager"], DTYPE)
