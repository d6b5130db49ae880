"""Token omission via attention (Oren et al., arXiv 2401.06104)."""

from torch import Tensor

from attention.cache.eviction import Eviction, Seen
from attention.plugins.policies import register_policy


@register_policy("tova")
class Tova(Eviction):
    """The last query's weights, averaged over all heads."""

    keep_recent: int = 1

    def score(self, seen: Seen) -> Tensor:
        return seen.weights[:, :, -1].mean(dim=1)[..., None]
