"""Checks `bilinear_forms` against the logits that a layer really computes."""

import torch
from torch import Tensor, nn

from attention import Attention, Tokens
from attention.initialization import shared_rule
from attention.kernels.fused import repeat_heads
from decoder import Decoder
from decoder.check.harness import LENGTH, Harness, NotApplicable, Violation, difference, random_ids, tokens_in


def forms(harness: Harness) -> float:
    decoder = harness.decoder()
    # The forms leave out gains and biases, so those get the shared rule's values, which are neutral.
    for name, first in Decoder(harness.architecture).named_parameters():
        if first.ndim < 2:
            shared_rule(decoder, name, decoder.get_parameter(name).copy_(first), torch.Generator())
    x = torch.randn(LENGTH, harness.architecture.shape.width, dtype=harness.dtype)
    layers = decoder.attentions
    errors = [
        _error(decoder, layer, declared, x)
        for layer in layers
        if (declared := layer.bilinear_forms()) is not None
    ]
    if not errors:
        raise NotApplicable("it declares none")
    return max(errors)


def _error(decoder: Decoder, layer: Attention, declared: tuple[Tensor, Tensor], x: Tensor) -> float:
    for module in layer.modules():
        if isinstance(module, nn.RMSNorm | nn.LayerNorm | nn.GroupNorm):
            module.register_forward_hook(lambda module, inputs, result: inputs[0])
    ids = random_ids()[:1]
    # The forms may hold the rotary channels, as MHA's do, or leave a separate rotary key out, as MLA's do.
    both = (kind(ids, torch.zeros_like(ids)) for kind in (Tokens, _WithoutRotaryChannels))
    readings = [_logits(layer, x, tokens_in(decoder, layer, x[None], tokens)) for tokens in both]
    shapes = [list(form.shape) for form in declared]
    if len(shapes) != 2 or any(shape[:-1] != [len(readings[0]), x.shape[1]] for shape in shapes):
        raise Violation(
            f"The forms are {shapes}, and should be two of [H={len(readings[0])}, {x.shape[1]}, D]."
        )
    queries, keys = (x @ form.to(x.dtype) for form in declared)
    return min(max(map(_difference_up_to_scale, queries @ keys.mT, logits)) for logits in readings)


def _logits(layer: Attention, x: Tensor, tokens: Tokens) -> Tensor:
    """`[H, T, T]`, unscaled and unmasked."""
    query = layer.query(x[None], tokens)
    keys, _ = layer.expand(layer.memory(x[None], tokens), tokens)
    return torch.einsum("bthd,bshd->hts", query.to(x.dtype), repeat_heads(keys, query.shape[2]).to(x.dtype))


def _difference_up_to_scale(found: Tensor, expected: Tensor) -> float:
    """Zero if they differ only by a factor for each row and column, as a norm on each token causes."""
    row, column = divmod(int(expected.abs().argmax()), expected.shape[1])

    def cross(t: Tensor) -> Tensor:
        return torch.outer(t[:, column], t[row]) / t[row, column]

    return difference(found * cross(expected), expected * cross(found))


class _WithoutRotaryChannels(Tokens):
    def rotate(self, t: Tensor, fraction: float = 1.0) -> Tensor:
        return torch.zeros_like(t) if fraction == 1 else super().rotate(t, fraction)
