"""Tiny networks, and the list of variants that one test body runs over."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch import Tensor, nn

from attention import LayerSpec, Recipe, available, register
from attention.base import pools
from attention.parallel import Parallel
from attention.plugins import registry
from decoder import Architecture, Decoder, LayerGroups, Shape

VOCABULARY = 61

_OPTIONS = [
    {"name": "gqa", "qk_norm": True, "qkv_bias": True},
    {"name": "gqa", "softcap": 2.0, "sinks": True, "rope_fraction": 0.5},
    {"name": "mla", "q_rank": 10, "kv_rank": 7, "rope_dim": 6},
    {"name": "kda", "heads": 2, "key_dim": 6, "value_dim": 16},
    {"name": "dsa", "top_k": 4, "keep_first": 1, "keep_recent": 1},
    {"name": "dsa_mla", "top_k": 4, "q_rank": 10},
    {"name": "moba", "top_k": 5, "block_size": 2, "softcap": 2.0, "sinks": True},
    {"name": "quest", "top_k": 6, "block_size": 3},
    {"name": "nsa", "top_k": 8, "block_size": 2, "local": 3},
    {"name": "gated_deltanet", "conv_size": 0, "max_beta": 2.0, "key_heads": 2},
    {"name": "lrkv", "qk_norm": True, "rank": 3},
    {"name": "lrkv", "rope": "factored", "rank": 4},
    {"name": "lrkv", "rope": "factored", "rank": 0},
]

# Their defaults would select every key of a test's short rows.
SPARSE = ("dsa", "dsa_mla", "moba", "quest", "nsa")
VARIANTS = {name: {"name": name} for name in available() if name not in SPARSE} | {
    "-".join(str(value) if key == "name" else f"{key}={value}" for key, value in options.items()): options
    for options in _OPTIONS
}
"""Every registered attention with its defaults, and the options that take other paths."""

every_variant = pytest.mark.parametrize("variant", VARIANTS.values(), ids=list(VARIANTS))


# These run no code of their own that another entry does not run too.
_SPECIAL_CASES = ("mha", "mqa", "gqa", "mla", "lrkv", "lrkv-rope=factored-rank=0", "kda")
MECHANISMS = {name: variant for name, variant in VARIANTS.items() if name not in _SPECIAL_CASES}
"""One variant for each way of computing or caching, for tests of the framework around an attention."""

every_mechanism = pytest.mark.parametrize("variant", MECHANISMS.values(), ids=list(MECHANISMS))

HYBRID = ["gated_deltanet", "gated_deltanet", "gated_deltanet", "gqa"]


def task_of(variant) -> str:
    layer = Recipe.parse(variant).build(LayerSpec(32, 4, 8))
    return "parallel" if isinstance(layer, Parallel) else layer.kernel_task()


def is_recurrent(variant) -> bool:
    return task_of(variant) in ("recurrence", "scan")


def shares_a_cache(variant) -> bool:
    return task_of(variant) not in ("recurrence", "scan", "parallel")


def pools_blocks(variant) -> bool:
    return pools(Recipe.parse(variant).build(LayerSpec(32, 4, 8)))


def mechanisms_for(*tasks):
    chosen = {name: variant for name, variant in MECHANISMS.items() if task_of(variant) in tasks}
    return pytest.mark.parametrize("variant", chosen.values(), ids=list(chosen))


every_plain_softmax = mechanisms_for("softmax")
every_softmax = mechanisms_for("softmax", "score_mod", "weigh", "selection")
every_recurrence = mechanisms_for("recurrence", "scan")


def windowed(variant):
    """The variant, in a hybrid if it has no window of its own."""
    return [variant, "gqa"] if is_recurrent(variant) else variant


def tiny_architecture(
    variant="mha", *, layer_groups=None, window=None, init="fan_in", **shape
) -> Architecture:
    """Its outputs do not start at zero, which would hide any fault of the attention."""
    sizes = {"layers": 2, "width": 32, "heads": 4, "ffn_width": 48} | shape
    return Architecture(
        Recipe.parse(variant), VOCABULARY, Shape(**sizes), layer_groups or LayerGroups(), window, init
    )


def tiny_decoder(variant="mha", **settings) -> Decoder:
    """A decoder with `randomize`d weights. The settings are those of `tiny_architecture`."""
    return randomize(Decoder(tiny_architecture(variant, **settings)))


@torch.no_grad()
def randomize(model: nn.Module, seed: int = 0):
    """Draw every weight, so that no gain of one, bias of zero or small factor can hide a fault."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.copy_(noise * max(parameter.shape[-1], 1) ** -0.5)
        else:
            parameter.copy_(0.3 * noise + name.endswith("weight"))
    return model


def random_ids(rows: int, length: int, seed: int = 0) -> Tensor:
    return torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))


def packed(*rows: list[int]) -> Tensor:
    """The positions of rows that hold documents of these lengths."""
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])


def gradients(model: nn.Module, loss: Tensor) -> dict[str, Tensor]:
    """By parameter name. Raises if a parameter is unused."""
    parameters = dict(model.named_parameters())
    return dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True))


@contextmanager
def registered(name: str, variant: type):
    """Register a plugin for the length of a `with` block."""
    with patch.dict(registry._registered):
        yield register(name)(variant)
