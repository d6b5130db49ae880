"""Arranges rows of tokens for one pass: side by side, or as trees in which a shared prefix stands once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attention import Mask
from decoder.architecture import Architecture

Rows = Sequence[Sequence[int]]
# Each node by its parent and its token.
Tree = dict[tuple[int, int], int]
# A tree's mask is dense.
MAX_TREE_TOKENS = 4096


@dataclass(frozen=True)
class Layout:
    """The arguments of `Decoder.hidden`.

    Attributes:
        places: Where each row's tokens lie in `ids`, once that is flattened.
    """

    ids: Tensor
    positions: Tensor | None
    mask: Mask | None
    places: list[list[int]]


def lay_out(rows: Rows, architecture: Architecture, device: torch.device) -> Layout:
    """Whichever way takes less work."""
    longest, width = max(map(len, rows)), architecture.shape.width

    def work(count: int, length: int) -> float:
        """A token takes about 24 width^2 operations in a block's matrices, and 4 width for each key."""
        return count * length * (1 + length / (6 * width))

    # With trees of this size, attention adds about a twelfth to a token's work.
    size = longest + width // 2
    if size <= MAX_TREE_TOKENS and not any(architecture.windows):
        trees, paths = _grow(rows, size)
        if work(len(trees), max(map(len, trees))) < work(len(rows), longest):
            return _as_trees(trees, paths, device)
    ids, positions = pad_left(rows)
    places = [list(range(end * longest - len(row), end * longest)) for end, row in enumerate(rows, 1)]
    return Layout(ids.to(device), positions, None, places)


def _grow(rows: Rows, size: int) -> tuple[list[Tree], list[tuple[int, list[int]]]]:
    """Trees of about equal size, and each row's tree and nodes."""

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

    # Twice, or the last tree would be mostly padding.
    trees = grow(size)[0]
    return grow(sum(map(len, trees)) // len(trees) + 1)


def _as_trees(trees: list[Tree], paths: list[tuple[int, list[int]]], device: torch.device) -> Layout:
    size = max(map(len, trees))
    ids = torch.tensor([[token for _, token in tree] + [0] * (size - len(tree)) for tree in trees])
    depths, unrelated = torch.zeros_like(ids), ~torch.eye(size, dtype=torch.bool).repeat(len(trees), 1, 1)
    for tree, path in paths:
        # Parents come before their children, so the causal mask hides the rest of a path.
        nodes = torch.tensor(path)
        depths[tree, nodes], unrelated[tree, nodes[:, None], nodes] = torch.arange(len(path)), False
    blocked = unrelated[:, None].to(device)
    places = [[tree * size + node for node in path] for tree, path in paths]
    return Layout(ids.to(device), depths, Mask(blocked=(lambda query, heads: blocked,)), places)


def pad_left(rows: Rows) -> tuple[Tensor, Tensor | None]:
    """Ids `[B, T]`, and positions that hide the padding whatever its id. None if there is no padding."""
    longest = max(map(len, rows))
    ids = torch.tensor([[0] * (longest - len(row)) + list(row) for row in rows])
    padding = torch.tensor([longest - len(row) for row in rows])
    return ids, (torch.arange(longest) - padding[:, None]).clamp(min=0) if padding.any() else None
