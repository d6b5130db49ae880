"""What the author of an eviction reads: its base class, and what its score is given."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from attention.errors import require


@dataclass
class Eviction:
    """Keeps the tokens with the highest `score`. A subclass's annotated attributes are further arguments.

    Attributes:
        budget: The tokens that each KV head keeps between passes.
        keep_first: Of those, so many from the start of the document stay whatever their score.
        keep_recent: And so many of the newest.
        kept_queries: `seen` has at least so many queries, also in a decoding step. At most `keep_recent`.
    """

    budget: int
    keep_first: int = 0
    keep_recent: int = 0
    kept_queries = 0

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(cls)

    def __post_init__(self) -> None:
        require(self.budget > 0, f"`kv_cache.budget` is a number of tokens from 1, not {self.budget}.")
        require(
            min(self.keep_first, self.keep_recent) >= 0,
            "`kv_cache.keep_first` and `kv_cache.keep_recent` must not be negative.",
        )
        require(
            self.keep_first + self.keep_recent <= self.budget,
            f"A budget of {self.budget} cannot hold the first {self.keep_first} and the newest "
            f"{self.keep_recent} tokens. Raise `kv_cache.budget`, or lower `kv_cache.keep_first` or "
            "`kv_cache.keep_recent`.",
        )

    def score(self, seen: "Seen") -> Tensor:
        """`[B, S, G]`, or `[B, S, 1]` for all heads alike. The lowest go, and of equals the oldest."""
        raise NotImplementedError(f"{type(self).__name__} must define score(seen).")


@dataclass(frozen=True, eq=False)
class Seen:
    """One layer after a pass: the S tokens that it held or has just read, oldest first, for its G KV heads.

    Attributes:
        length: How many tokens the cache has been given.
        queries: The newest, `[B, T, H, D]`.
    """

    layer: int
    length: int
    queries: Tensor
    _expanded: tuple[Tensor, Tensor]
    _positions: Tensor
    _valid: Tensor
    _weights: Callable[[], Tensor]
    _received: Tensor | None
    _new: int

    @property
    def positions(self) -> Tensor:
        """`[B, S, G]`."""
        return self._positions.expand(self._expanded[0].shape[:3])

    @property
    def valid(self) -> Tensor:
        """`[B, S, G]`: false for padding and for what no later token can see, which always goes first."""
        return self._valid.expand(self._expanded[0].shape[:3])

    @cached_property
    def keys(self) -> Tensor:
        """`[B, S, G, D]`, as `expand` gives them. Zero where they are not `valid`."""
        return self._expanded[0].where(self.valid[..., None], 0)

    @cached_property
    def values(self) -> Tensor:
        """Likewise."""
        values, groups = self._expanded[1], self._expanded[0].shape[2]
        heads = torch.arange(groups, device=values.device) * values.shape[2] // groups
        return values[:, :, heads].where(self.valid[..., None], 0)

    @cached_property
    def weights(self) -> Tensor:
        """The attention weights of `queries`, `[B, H, T, S]`."""
        return self._weights()

    @cached_property
    def received(self) -> Tensor:
        """`[B, S, G]`: the sum of each key's weights over all queries so far."""
        total = self.by_group(self.weights[:, :, -self._new :].sum(dim=2))
        if self._received is not None:
            total[:, : -self._new] += self._received
        return total

    def by_group(self, t: Tensor) -> Tensor:
        """`[B, H, S]` to `[B, S, G]`, by the mean over each KV head's query heads."""
        return torch.unflatten(t, 1, (self._expanded[0].shape[2], -1)).mean(dim=2).mT
