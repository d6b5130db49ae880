"""StreamingLLM (Xiao et al., arXiv 2309.17453)."""

from torch import Tensor

from attention.cache.eviction import Eviction, Seen
from attention.plugins.policies import register_policy


@register_policy("streaming")
class Streaming(Eviction):
    """The first tokens, which serve as sinks, and the newest."""

    keep_first: int = 4

    def score(self, seen: Seen) -> Tensor:
        return seen.positions
