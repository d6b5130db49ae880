"""One block: attention, then a feed-forward. By default it is Llama's, with a norm before each."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from attention import Attention, Context, Memory, RMSNorm
from attention.base import call_layer
from attention.operations.edits import Site
from attention.training import Terms
from decoder.linear import Linear
from decoder.shape import Shape

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": functional.silu,
    "gelu": functional.gelu,
    "geglu": partial(functional.gelu, approximate="tanh"),
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def new_norm(shape: Shape, wanted: bool = True) -> nn.Module:
    kind = RMSNorm if shape.norm == "rms" else nn.LayerNorm
    return kind(shape.width, shape.norm_eps) if wanted else nn.Identity()


class FeedForward(nn.Module):
    """A gated linear unit (Shazeer, arXiv 2002.05202), or two matrices around a GELU."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.kind = shape.ffn
        self.gate = Linear(shape.width, shape.ffn_size, shape.ffn_bias) if shape.is_gated else None
        self.up = Linear(shape.width, shape.ffn_size, shape.ffn_bias)
        self.down = Linear(shape.ffn_size, shape.width, shape.ffn_bias)

    def forward(self, x: Tensor) -> Tensor:
        activation, up = ACTIVATIONS[self.kind], self.up(x)
        hidden = activation(up) if self.gate is None else activation(self.gate(x)) * up
        return cast(Tensor, self.down(hidden))


class Block(nn.Module):
    """The bias of the attention's output is the block's, so that it stays with any attention."""

    def __init__(self, shape: Shape, attention: Attention) -> None:
        super().__init__()
        before, after = shape.block != "post_norm", shape.block in ("post_norm", "sandwich")
        self.parallel = shape.block == "parallel"
        self.attention_norm = new_norm(shape, before)
        self.attention = attention
        self.output_bias = nn.Parameter(torch.zeros(shape.width)) if shape.output_bias else None
        self.attention_post_norm = new_norm(shape, after)
        self.ffn_norm = new_norm(shape, before)
        self.ffn = FeedForward(shape)
        self.ffn_post_norm = new_norm(shape, after)

    def forward(self, x: Tensor, context: Context, memory: Memory | None) -> tuple[Tensor, Memory, Terms]:
        """Returns the new residual stream, `[B, T, width]`, and the attention's memory and terms."""
        edit = context.kernel.edits or _unchanged
        attended, used, terms = call_layer(self.attention, self.attention_norm(x), context, memory)
        attended = edit("attention", attended)
        if self.output_bias is not None:
            attended = attended + self.output_bias
        y = x + self.attention_post_norm(attended)
        fed = edit("ffn", self.ffn(self.ffn_norm(x if self.parallel else y)))
        return edit("residual", (y + self.ffn_post_norm(fed)).to(x.dtype)), used, terms


def _unchanged(site: Site, t: Tensor) -> Tensor:
    return t
