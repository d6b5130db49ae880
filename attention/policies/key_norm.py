"""Eviction by the keys' norms (Devoto et al., arXiv 2406.11430)."""

from torch import Tensor

from attention.cache.eviction import Eviction, Seen
from attention.plugins.policies import register_policy


@register_policy("key_norm")
class KeyNorm(Eviction):
    """The shortest keys, which tend to get the most attention."""

    def score(self, seen: Seen) -> Tensor:
        return -seen.keys.square().sum(dim=-1).sqrt()
