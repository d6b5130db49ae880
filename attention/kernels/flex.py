"""`score_mod`, sinks and selections through torch's FlexAttention, which compiles them to one GPU kernel."""

from collections.abc import Callable
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from attention.kernels.blocked import Blocked
from attention.kernels.fused import join
from attention.kernels.gather import Gather
from attention.kernels.interface import Backend
from attention.memo import remember
from attention.operations.mask import Mask
from attention.operations.selection import Chosen
from attention.operations.softmax import LogitChange, Parts

TILE, WORD = 128, 32
# Each shape and each `score_mod` is a graph. torch allows 8.
MOST_GRAPHS = 64


class Flex(Backend):
    """Takes whole passes of a multiple of 128 tokens.

    Each new shape is compiled anew, so the portable backends take passes whose shapes vary.
    """

    tasks = ("score_mod", "selection")

    def unavailable_reason(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return (
                f"FlexAttention has a backward pass on CUDA devices only, and this is a {device.type} device"
            )
        return None

    def modified(
        self, query: Tensor, keys: Parts, values: Parts, mask: Mask, scale: float, change: LogitChange
    ) -> Tensor:
        blocks = None
        if _takes(query, keys, mask):
            blocks = remember(mask.memo, "flex", lambda: _compiled(_blocks, _reach(mask, query)))
        found = _fused(query, keys, values, blocks, scale, change)
        return Blocked().modified(query, keys, values, mask, scale, change) if found is None else found

    def selected(
        self,
        query: Tensor,
        keys: Parts,
        values: Parts,
        mask: Mask,
        scale: float,
        change: LogitChange | None,
        chosen: Chosen,
    ) -> Tensor:
        """It skips each tile in which no query has chosen a key."""
        blocks = None
        if _takes(query, keys, mask) and (change is None or change.weigh is None):
            blocks = _compiled(_chosen_blocks, _reach(mask, query), *_as_bits(chosen, mask), query.shape[2])
        found = _fused(query, keys, values, blocks, scale, change or LogitChange())
        return Gather().selected(query, keys, values, mask, scale, change, chosen) if found is None else found


def _takes(query: Tensor, keys: Parts, mask: Mask) -> bool:
    return query.shape[1] == keys[0].shape[1] and query.shape[1] % TILE == 0 and len(mask.blocked) == 0


def _fused(
    query: Tensor, keys: Parts, values: Parts, blocks: Any, scale: float, change: LogitChange
) -> Tensor | None:
    if blocks is None:
        return None
    whole = [join(parts, query.shape[2]).transpose(1, 2) for parts in ((query,), keys, values)]
    if (found := _compiled(_attend, *whole, change.score_mod, blocks, scale)) is None:
        return None
    outputs, extra = found
    if change.sinks is not None:
        outputs = outputs * (extra.lse - change.sinks[:, None]).sigmoid()[..., None].to(outputs.dtype)
    return cast(Tensor, outputs.transpose(1, 2))


def _reach(mask: Mask, query: Tensor) -> Tensor:
    """How far back each query sees. As a tensor, so that one compiled mask serves documents and windows."""
    reach = torch.full(query.shape[:2], (mask.window or query.shape[1]) - 1, device=query.device)
    return reach if mask.positions is None else reach.minimum(mask.positions)


def _as_bits(chosen: Chosen, mask: Mask) -> tuple[Tensor, Tensor]:
    """A bit for each query and block, `[B, G, T, words]`, and the number of each key's bit, `[B, S]`."""
    starts, size = chosen.starts.long(), chosen.size
    bit, real = (starts // size + 1).clamp(min=0), starts > -size
    table = chosen.starts.new_zeros(*starts.shape[:3], (chosen.keys // size + 1) // WORD + 1)
    table = table.scatter_add(-1, bit // WORD, (real.long() << bit % WORD).int())
    index = torch.arange(chosen.keys, device=starts.device).expand(len(starts), -1)
    return table, (index - (index if mask.positions is None else mask.positions) % size) // size + 1


def _is_fused() -> bool:
    """Past its limit of graphs, or under `force_eager`, torch runs a compiled function as it is.

    FlexAttention would then materialise all of its logits, so the functions below give None.
    """
    return torch.compiler.is_compiling()


def _blocks(reach: Tensor) -> Any:
    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key <= reach[batch, query])

    if not _is_fused():
        return None
    rows, length = reach.shape
    return flex.create_block_mask(visible, rows, None, length, length, reach.device)


def _chosen_blocks(reach: Tensor, table: Tensor, bits: Tensor, heads: int) -> Any:
    group = heads // table.shape[1]

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        bit = bits[batch, key]
        word = table[batch, head // group, query, bit // WORD]
        return (key <= query) & (query - key <= reach[batch, query]) & ((word >> bit % WORD) & 1 == 1)

    if not _is_fused():
        return None
    rows, length = reach.shape
    return flex.create_block_mask(
        visible, rows, None if group == heads else heads, length, length, reach.device
    )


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
