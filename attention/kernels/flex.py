"""`score_mod` and sinks through torch's FlexAttention, which compiles them into one fused GPU kernel."""

from collections.abc import Callable
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from attention.kernels.blocked import Blocked
from attention.kernels.fused import join
from attention.kernels.interface import Backend
from attention.memo import remember
from attention.operations.mask import Mask
from attention.operations.softmax import LogitChange, Parts

TILE = 128


class Flex(Backend):
    """Takes whole passes of a multiple of 128 tokens.

    Each new shape is compiled anew, so the passes whose shapes vary, as in generation, go to `Blocked`.
    """

    tasks = ("score_mod",)

    def unavailable_reason(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return (
                f"FlexAttention has a backward pass on CUDA devices only, and this is a {device.type} device"
            )
        return None

    def modified(
        self, query: Tensor, keys: Parts, values: Parts, mask: Mask, scale: float, change: LogitChange
    ) -> Tensor:
        rows, length, heads, _ = query.shape
        if length != keys[0].shape[1] or length % TILE or mask.blocked:
            return Blocked().modified(query, keys, values, mask, scale, change)
        whole = [join(parts, heads).transpose(1, 2) for parts in ((query,), keys, values)]
        outputs, extra = _compiled(flex.flex_attention)(
            *whole,
            score_mod=change.score_mod,
            block_mask=remember(mask.memo, "flex", lambda: _block_mask(mask, rows, length, query.device)),
            scale=scale,
            return_aux=flex.AuxRequest(lse=True),
        )
        if change.sinks is not None:
            outputs = outputs * (extra.lse - change.sinks[:, None]).sigmoid()[..., None].to(outputs.dtype)
        return cast(Tensor, outputs.transpose(1, 2))


def _block_mask(mask: Mask, rows: int, length: int, device: torch.device) -> Any:
    # As a tensor of how far back each query sees, so that one compiled mask serves documents and windows.
    reach = torch.full((rows, length), (mask.window or length) - 1, device=device)
    if mask.positions is not None:
        reach = reach.minimum(mask.positions)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key <= reach[batch, query])

    return _compiled(flex.create_block_mask)(visible, rows, None, length, length, device)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Uncompiled, FlexAttention materialises its logits. Inside a compiled block it needs nothing more."""
    return function if torch.compiler.is_compiling() else _compile(function)


@cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)
