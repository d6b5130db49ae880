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
# Each shape and each `score_mod` is a graph. torch allows 8.
MOST_GRAPHS = 64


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
        found = None
        if length == keys[0].shape[1] and length % TILE == 0 and len(mask.blocked) == 0:
            blocks = remember(mask.memo, "flex", lambda: _block_mask(mask, rows, length, query.device))
            whole = [join(parts, heads).transpose(1, 2) for parts in ((query,), keys, values)]
            found = None if blocks is None else _compiled(_attend, *whole, change.score_mod, blocks, scale)
        if found is None:
            return Blocked().modified(query, keys, values, mask, scale, change)
        outputs, extra = found
        if change.sinks is not None:
            outputs = outputs * (extra.lse - change.sinks[:, None]).sigmoid()[..., None].to(outputs.dtype)
        return cast(Tensor, outputs.transpose(1, 2))


def _block_mask(mask: Mask, rows: int, length: int, device: torch.device) -> Any:
    # As a tensor of how far back each query sees, so that one compiled mask serves documents and windows.
    reach = torch.full((rows, length), (mask.window or length) - 1, device=device)
    if mask.positions is not None:
        reach = reach.minimum(mask.positions)

    return _compiled(_blocks, reach)


def _is_fused() -> bool:
    """Past its limit of graphs, or under `force_eager`, torch runs a compiled function as it is.

    FlexAttention would then materialise all of its logits, so the two functions below give None.
    """
    return torch.compiler.is_compiling()


def _blocks(reach: Tensor) -> Any:
    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key <= reach[batch, query])

    if not _is_fused():
        return None
    rows, length = reach.shape
    return flex.create_block_mask(visible, rows, None, length, length, reach.device)


def _attend(query: Tensor, keys: Tensor, values: Tensor, score_mod: Any, blocks: Any, scale: float) -> Any:
    if not _is_fused():
        return None
    return flex.flex_attention(
        query, keys, values, score_mod, blocks, scale, return_aux=flex.AuxRequest(lse=True)
    )


def _compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    if torch.compiler.is_compiling():
        return function(*arguments)
    compiled = _compile(function)
    with torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS):
        return compiled(*arguments)


@cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)
