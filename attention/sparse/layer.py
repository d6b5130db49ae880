"""The part of a pass in which a layer selects its keys."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attention.cache import Memory, length_of
from attention.context import Context
from attention.kernels import Kernel
from attention.operations.selection import Chosen
from attention.sparse.choosing import Choosing
from attention.sparse.pooling import blocks_of, means, own_keys
from attention.sparse.selection import Index, Selection

# Under this name a layer returns its selection beside its memory.
SELECTED = "/selected"
LOSS = "indexer"


def with_selection(
    layer: Any, x: Tensor, query: Tensor, memory: Memory, kernel: Kernel, context: Context, pools: bool
) -> Kernel:
    """The kernel of an `Attention`, narrowed to the keys that it selects. It also adds the indexer's loss."""
    selection: Selection = layer.selection
    index: Index = layer._index
    size, length = selection.block_size, length_of(memory)
    own, pool = own_keys(context, length), getattr(layer, "pool", means) if pools else None
    if selection.reuse:
        handed = context.selected
        return kernel if handed is None else replace(kernel, chosen=Chosen(handed, size, own, length))

    blocks = blocks_of(memory, context, own, size, pool)
    kernel = replace(kernel, blocks=blocks)
    dense = context.dense or min(length, kernel.mask.window or length) <= selection.top_k
    learns = context.recording and bool(index.parameters)
    if dense and not learns:
        return kernel
    keys = None
    if learns:
        memory = {name: t if name in index.entries else t.detach() for name, t in memory.items()}
        blocks = blocks_of(memory, context, own, size, pool)
        with torch.no_grad():
            keys, _ = layer.expand(memory, context.history)
    given = x.detach(), query.detach(), context.tokens, kernel, blocks, own, length
    with torch.set_grad_enabled(learns):
        starts, loss = Choosing(selection, layer.select, *given, not pools, dense, keys).run()
    if learns:
        layer.add_loss(LOSS, loss)
    return kernel if dense else replace(kernel, chosen=Chosen(starts, size, own, length))
