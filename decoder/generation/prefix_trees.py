"""Batches rows of tokens: left-padded, or as prefix trees (tries) that hold each shared prefix once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attention import Mask
from attention.base import pools
from decoder.network import Decoder

Rows = Sequence[Sequence[int]]
# Maps (parent node, token) to a node's index.
Tree = dict[tuple[int, int], int]
# A tree is read in one pass, and under a mask that saves no work.
MAX_TREE_TOKENS = 4096


@dataclass(frozen=True)
class Trees:
    """Prefix trees, as the arguments of `Decoder.hidden`.

    Attributes:
        token_indices: For each of the given rows, the indices of its tokens in `ids.flatten()`.
    """

    ids: Tensor
    positions: Tensor
    mask: Mask
    token_indices: list[list[int]]


def prefix_trees(rows: Rows, decoder: Decoder) -> Trees | None:
    """None if the decoder cannot take trees, or if left padding takes fewer FLOPs."""
    longest, width = max(map(len, rows)), decoder.architecture.shape.width

    def work(count: int, length: int) -> float:
        """A token takes about 24 width^2 operations in a block's matrices, and 4 width for each key."""
        return count * length * (1 + length / (6 * width))

    # With trees of this size, attention adds about a twelfth to a token's work.
    size = longest + width // 2
    if size > MAX_TREE_TOKENS or not _takes_trees(decoder):
        return None
    trees, paths = _grow(rows, size)
    cheaper = work(len(trees), max(map(len, trees))) < work(len(rows), longest)
    return _as_trees(trees, paths, decoder.head_weight.device) if cheaper else None


def _takes_trees(decoder: Decoder) -> bool:
    """In a tree, the token before a token need not be its parent, so each must be taken by itself."""
    reads_back = any(block.attention.lookback or pools(block.attention) for block in decoder.blocks)
    simple = not decoder.recurrent_layers and len(decoder.attentions) == len(decoder.blocks)
    return simple and decoder.keys_in_any_order and not (reads_back or decoder.cache_policy)


def _grow(rows: Rows, size: int) -> tuple[list[Tree], list[tuple[int, list[int]]]]:
    """Build trees of about equal size. Also returns each row's tree and its path of nodes there."""

    def grow(size: int) -> tuple[list[Tree], list[tuple[int, list[int]]]]:
        trees: list[Tree] = [{}]
        paths = {}
        for index in sorted(range(len(rows)), key=lambda index: list(rows[index])):
            if len(trees[-1]) >= size:
                trees.append({})
            tree, path = trees[-1], [-1]
            for token in rows[index]:
                path.append(tree.setdefault((path[-1], token), len(tree)))
            paths[index] = len(trees) - 1, path[1:]
        return trees, [paths[index] for index in range(len(rows))]

    # The second pass evens out the sizes. Otherwise the last tree would be mostly padding.
    trees = grow(size)[0]
    return grow(sum(map(len, trees)) // len(trees) + 1)


def _as_trees(trees: list[Tree], paths: list[tuple[int, list[int]]], device: torch.device) -> Trees:
    size = max(map(len, trees))
    ids = torch.tensor([[token for _, token in tree] + [0] * (size - len(tree)) for tree in trees])
    # The rows were sorted, so the nodes from one to its last descendant are its subtree.
    depths, last = torch.zeros_like(ids), torch.arange(size).repeat(len(trees), 1)
    for tree, path in paths:
        depths[tree, path], last[tree, path] = torch.arange(len(path)), last[tree, path].clamp(min=path[-1])
    times, last, nodes = depths.to(device), last.to(device), torch.arange(size, device=device)

    def unrelated(query: Tensor, keys: int, rows: slice, columns: slice) -> Tensor:
        return (nodes[rows, None] < nodes[columns]) | (nodes[rows, None] > last[:, None, None, columns])

    token_indices = [[tree * size + node for node in path] for tree, path in paths]
    return Trees(ids.to(device), depths, Mask(times=(times, times), rules=(unrelated,)), token_indices)


def pad_left(rows: Rows) -> tuple[Tensor, Tensor | None]:
    """Returns ids `[B, T]`, and positions that mask the padding, or None if there is no padding."""
    longest = max(map(len, rows))
    ids = torch.tensor([[0] * (longest - len(row)) + list(row) for row in rows])
    padding = torch.tensor([longest - len(row) for row in rows])
    return ids, (torch.arange(longest) - padding[:, None]).clamp(min=0) if padding.any() else None
