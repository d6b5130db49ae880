"""Reads a batch of prompts into a cache, computing each prefix that they share only once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from attention import Cache, Mask, Tokens, require
from decoder.architecture import Architecture
from decoder.loss import token_cross_entropy
from decoder.network import Decoder

Rows = Sequence[Sequence[int]]
# A tree's mask is dense.
MAX_TREE_TOKENS = 4096


@dataclass(frozen=True)
class Prefill:
    """A batch that is ready for its first new token.

    Attributes:
        hidden: `[B, width]`, at each prompt's last token.
        nats: The loss of each prompt's continuation, summed over its tokens.
    """

    hidden: Tensor
    cache: Cache
    nats: list[float]


@dataclass(frozen=True)
class Layout:
    """Rows of tokens as one pass takes them.

    Attributes:
        places: Where each row's tokens lie in `ids`, once that is flattened.
    """

    ids: Tensor
    positions: Tensor | None
    mask: Mask | None
    places: list[list[int]]

    @classmethod
    def of(cls, rows: Rows, architecture: Architecture, device: torch.device) -> "Layout":
        """As a tree of prefixes where that takes less work, else side by side."""
        nodes: dict[tuple[int, int], int] = {}
        paths = [
            list(
                accumulate(
                    row, lambda parent, token: nodes.setdefault((parent, token), len(nodes)), initial=-1
                )
            )[1:]
            for row in rows
        ]
        longest = max(map(len, rows))

        def work(length: int) -> float:
            """A token takes about 24 width^2 operations in a block's matrices, and 4 width for each key."""
            return length * (1 + length / (6 * architecture.shape.width))

        if (
            any(architecture.windows)
            or len(nodes) > MAX_TREE_TOKENS
            or work(len(nodes)) >= len(rows) * work(longest)
        ):
            ids, positions = pad_left(rows)
            places = [list(range(n * longest - len(row), n * longest)) for n, row in enumerate(rows, 1)]
            return cls(ids.to(device), positions, None, places)
        depths, unrelated = (
            torch.empty(1, len(nodes), dtype=torch.long),
            torch.ones(len(nodes), len(nodes), dtype=torch.bool),
        )
        for path in map(torch.tensor, paths):
            # Parents come before their children, so the causal mask hides the rest of a path.
            depths[0, path], unrelated[path[:, None], path] = torch.arange(len(path)), False
        blocked = unrelated.to(device)
        ids = torch.tensor([[token for _, token in nodes]], device=device)
        return cls(ids, depths, Mask(blocked=(lambda query, heads: blocked,)), paths)


@torch.no_grad()
def prefill(decoder: Decoder, prompts: Rows, room: int, continuations: Rows | None = None) -> Prefill:
    """The cache has `room` for more tokens. Continuations are scored in the same pass, and are not kept."""
    require(all(map(len, prompts)), "A prompt needs at least one token.")
    device, architecture = decoder.head_weight.device, decoder.architecture
    continuations = continuations or [[] for _ in prompts]
    rows = [[*prompt, *more[:-1]] for prompt, more in zip(prompts, continuations, strict=True)]
    layout, (ids, positions) = Layout.of(rows, architecture, device), pad_left(prompts)
    cache = decoder.new_cache(ids.shape[1] + room)
    direct = layout.mask is None and all(len(more) < 2 for more in continuations)
    everything = cache if direct else Cache(layout.ids.shape[1], [None] * len(cache.slots))
    hidden = decoder.hidden(layout.ids, layout.positions, everything, mask=layout.mask).flatten(0, 1)

    read = [places[: len(prompt)] for places, prompt in zip(layout.places, prompts, strict=True)]
    if not direct:
        places = pad_left(read)[0].to(device)
        row, column = places // layout.ids.shape[1], places % layout.ids.shape[1]
        cache.has_boundaries = positions is not None
        positions = torch.arange(ids.shape[1]).expand_as(ids) if positions is None else positions
        cache.advance(Tokens(ids.to(device), positions.to(device), architecture.rotary))
        for slot, source in zip(cache.slots, everything.slots, strict=True):
            if source.storage:
                slot.append({name: source.storage.pop(name)[row, column] for name in list(source.storage)})

    nats = [0.0] * len(prompts)
    if targets := [token for more in continuations for token in more]:
        before = [
            p
            for places, one, more in zip(layout.places, prompts, continuations, strict=True)
            for p in places[len(one) - 1 :][: len(more)]
        ]
        losses = token_cross_entropy(
            hidden[before], decoder.head_weight, torch.tensor(targets, device=device)
        )
        nats = [float(part.sum()) for part in losses.cpu().split([len(more) for more in continuations])]
    return Prefill(hidden[[places[-1] for places in read]], cache, nats)


def pad_left(rows: Rows) -> tuple[Tensor, Tensor | None]:
    """Ids `[B, T]`, and positions that hide the padding whatever its id. None if there is no padding."""
    longest = max(map(len, rows))
    ids = torch.tensor([[0] * (longest - len(row)) + list(row) for row in rows])
    padding = torch.tensor([longest - len(row) for row in rows])
    return ids, (torch.arange(longest) - padding[:, None]).clamp(min=0) if padding.any() else None
