"""The heavy-hitter oracle (Zhang et al., arXiv 2306.14048)."""

from torch import Tensor

from attention.cache.eviction import Eviction, Seen
from attention.plugins.policies import register_policy


@register_policy("h2o")
class HeavyHitters(Eviction):
    """The keys that have received the most attention, with half of the budget for the newest by default."""

    keep_recent: int | None = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.keep_recent is None:
            self.keep_recent = self.budget // 2
        super().__post_init__()

    def score(self, seen: Seen) -> Tensor:
        return seen.received
