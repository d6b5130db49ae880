"""KeyDiff (Park et al., arXiv 2504.15364)."""

from torch import Tensor
from torch.nn import functional

from attention.cache.eviction import Eviction, Seen
from attention.plugins.policies import register_policy


@register_policy("key_diff")
class KeyDiff(Eviction):
    """The keys that are least like the others."""

    def score(self, seen: Seen) -> Tensor:
        usual = functional.normalize(seen.keys, dim=-1).mean(dim=1, keepdim=True)
        return -functional.cosine_similarity(seen.keys, usual, dim=-1)
