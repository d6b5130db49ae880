"""Reads a batch of prompts into a cache, computing a shared prefix once where that is possible."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attention import Cache, require
from attention.cache import Memory, Slot
from decoder.generation.prefix_trees import Rows, Trees, pad_left, prefix_trees
from decoder.generation.stepping import capacity_for
from decoder.network import Decoder


@dataclass(frozen=True)
class Prefill:
    """A batch that is ready for its first new token.

    Attributes:
        hidden: The final hidden state at each prompt's last token, `[B, width]`.
        nats: The loss of each prompt's continuation, summed over its tokens.
    """

    hidden: Tensor
    cache: Cache
    nats: list[float]


@torch.no_grad()
def prefill(
    decoder: Decoder, prompts: Rows, room: int, continuations: Rows | None = None, unseen: int = 0
) -> Prefill:
    """Fill a cache that has `room` for more tokens. Continuations are scored, and not left in the cache.

    Args:
        unseen: A policy acts on the prompts before it sees so many of their last tokens, such as a question.
    """
    require(all(map(len, prompts)), "A prompt needs at least one token.")
    continuations = continuations or [[] for _ in prompts]
    rows = [[*prompt, *more[:-1]] for prompt, more in zip(prompts, continuations, strict=True)]
    if (trees := prefix_trees(rows, decoder)) is None:
        states, cache = _in_rows(decoder, prompts, continuations, room, unseen)
    else:
        states, cache = _in_trees(decoder, prompts, trees, room)

    nats = [0.0] * len(prompts)
    if targets := [token for more in continuations for token in more]:
        predicting = torch.cat([row[: len(more)] for row, more in zip(states, continuations, strict=True)])
        ids = torch.tensor(targets, device=predicting.device)
        losses = decoder.token_losses(predicting, ids).cpu()
        nats = [float(part.sum()) for part in losses.split([len(more) for more in continuations])]
    return Prefill(torch.stack([row[0] for row in states]), cache, nats)


def _in_rows(
    decoder: Decoder, prompts: Rows, continuations: Rows, room: int, unseen: int
) -> tuple[list[Tensor], Cache]:
    """Returns each row's hidden states from its prompt's last token on, and the cache of the prompts."""
    device, (ids, positions) = decoder.head_weight.device, pad_left(prompts)
    further = max(max(map(len, continuations)) - 1, 0)
    cache = decoder.new_cache(capacity_for(decoder, ids.shape[1] + max(room, further)))
    first = ids.shape[1] - (unseen if cache.policy and unseen < min(map(len, prompts)) else 0)
    states = decoder.hidden(
        ids[:, :first].to(device), None if positions is None else positions[:, :first], cache
    )
    states = torch.cat([states[:, -1:], *continued(decoder, ids[:, first:].to(device), cache)], dim=1)[:, -1:]
    if further:
        # Padded on the right, where no real token sees it.
        ids = torch.tensor([[*more, *[0] * further][:further] for more in continuations], device=device)
        undo = cache.mark(further)
        states = torch.cat([states, *continued(decoder, ids, cache)], dim=1)
        undo()
    return list(states), cache


def continued(decoder: Decoder, ids: Tensor, cache: Cache) -> list[Tensor]:
    """The states of more tokens. Chunks count from their start, so that padding on the right moves none."""
    size = cache.chunk or max(ids.shape[1], 1)
    return [
        decoder.hidden(ids[:, start : start + size], cache=cache) for start in range(0, ids.shape[1], size)
    ]


def _in_trees(decoder: Decoder, prompts: Rows, trees: Trees, room: int) -> tuple[list[Tensor], Cache]:
    """The same through prefix trees, out of which each prompt is copied into a left-padded row."""
    device, (ids, positions) = decoder.head_weight.device, pad_left(prompts)
    ids, paths = ids.to(device), list(zip(trees.token_indices, map(len, prompts), strict=True))
    nodes = pad_left([path[:length] for path, length in paths])[0].to(device)
    cache = decoder.new_cache(capacity_for(decoder, ids.shape[1] + room))
    of_rows = decoder.contexts(ids, positions, decoder.extend(cache, ids, positions))
    of_trees = decoder.contexts(trees.ids, trees.positions, mask=trees.mask)
    contexts = [
        replace(tree, slot=_IntoRows(**vars(row.slot), nodes=nodes))
        for tree, row in zip(of_trees, of_rows, strict=True)
    ]
    hidden = decoder.through(contexts)[0].flatten(0, 1)
    tails = [path[length - 1 :] for path, length in paths]
    return list(hidden[[index for tail in tails for index in tail]].split(list(map(len, tails)))), cache


@dataclass(eq=False, kw_only=True)
class _IntoRows(Slot):
    """A layer attends over its trees, and its store gets these nodes of theirs, `[B, T]`."""

    nodes: Tensor

    def append(self, memory: Memory) -> Memory:
        super().append({name: t.flatten(0, 1)[self.nodes] for name, t in memory.items()})
        self.newest = memory
        return memory
