"""The initialisation rule that all attentions share, and how to tell defaults from a constructor's values."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from attention.convolution import ShortConv
from attention.spec import LayerSpec

# As good as zero. At exactly zero, it and a gate that starts at zero would block each other for good.
OUTPUT_SCALE = 1e-9
TAP_DEVIATION = 0.02

_NORMS = (nn.RMSNorm, nn.LayerNorm, nn.GroupNorm)
_RECURRENT = (nn.RNNBase, nn.RNNCellBase)
# torch's layers whose defaults are not already those of the shared rule.
_LAYERS = (nn.Linear, nn.Bilinear, nn.Embedding, nn.EmbeddingBag, nn.modules.conv._ConvNd, *_RECURRENT)

Watcher = Callable[[nn.Parameter, nn.Module | None], None]
"""Is given a parameter that holds only a default, and its layer. A `placeholder` has no layer."""
_watchers: list[Watcher] = []


def shared_rule(module: nn.Module, name: str, tensor: Tensor, generator: torch.Generator) -> None:
    """Initialise the parameter `name` of `module`.

    Matrices are normal with variance 1 / fan-in (the last axis), so a projection keeps its input's scale
    through a bottleneck of any rank. Norm gains are one and biases zero. Any other vector or scalar
    keeps the value that its constructor gave it.
    """
    path, _, leaf = name.rpartition(".")
    owner = module.get_submodule(path)
    if isinstance(owner, _NORMS):
        tensor.fill_(1.0 if leaf == "weight" else 0.0)
    elif tensor.ndim >= 2:
        tensor.normal_(std=max(tensor.shape[-1], 1) ** -0.5, generator=generator)
    elif isinstance(owner, nn.Linear | ShortConv):
        tensor.zero_()


def attention_rule(
    attention: nn.Module, spec: LayerSpec, name: str, tensor: Tensor, generator: torch.Generator
) -> None:
    """The shared rule, with `zero_output` then shrinking the output projection and the convolutions' taps.

    At their full size they fill the residual stream with noise, and most in layers that normalise their
    heads. That costs a recurrent layer more than most designs differ by.
    """
    shared_rule(attention, name, tensor, generator)
    shrinks, (path, _, leaf) = spec.init == "zero_output", name.rpartition(".")
    if name == "out.weight":
        tensor.mul_(residual_scale(spec.layers) * (OUTPUT_SCALE if shrinks else 1))
    elif shrinks and leaf == "weight" and isinstance(attention.get_submodule(path), ShortConv):
        tensor.mul_(TAP_DEVIATION * tensor.shape[-1] ** 0.5)


def residual_scale(layers: int) -> float:
    """The factor on projections into the residual stream that keeps its norm independent of depth."""
    return float((2 * layers) ** -0.5)


def placeholder(*shape: int) -> nn.Parameter:
    """A parameter that `initialize` sets. It holds zeros in a layer that is built without a decoder."""
    parameter = nn.Parameter(torch.zeros(shape))
    for watcher in _watchers:
        watcher(parameter, None)
    return parameter


@contextmanager
def watching_defaults(watcher: Watcher) -> Iterator[None]:
    """Show the watcher each parameter as soon as it has its default, before a constructor can change it.

    torch has no hook for that moment, and keeps no record of a change made through `.data`.
    """

    def watched(reset: Callable[[nn.Module], None]) -> Callable[[nn.Module], None]:
        def reset_parameters(layer: nn.Module) -> None:
            reset(layer)
            for name, parameter in layer.named_parameters(recurse=False):
                if name in ("weight", "bias") or isinstance(layer, _RECURRENT):
                    watcher(parameter, layer)

        return reset_parameters

    kind: Any
    with ExitStack() as scope:
        for kind in _LAYERS:
            scope.enter_context(patch.object(kind, "reset_parameters", watched(kind.reset_parameters)))
        _watchers.append(watcher)
        scope.callback(_watchers.pop)
        yield


@contextmanager
def empty_tensors_as_nan() -> Iterator[None]:
    """In deterministic mode torch fills `torch.empty` with NaN, rather than leave what was in memory."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
