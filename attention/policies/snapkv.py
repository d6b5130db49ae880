"""SnapKV (Li et al., arXiv 2404.14469)."""

from torch import Tensor
from torch.nn import functional

from attention.cache.eviction import Eviction, Seen
from attention.errors import require
from attention.plugins.policies import register_policy


@register_policy("snapkv")
class SnapKV(Eviction):
    """The mean weight from the `keep_recent` newest queries, averaged over `pool` neighbouring keys."""

    keep_recent: int = 32
    pool: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.keep_recent > 0, "snapkv needs the queries of `kv_cache.keep_recent` tokens, at least 1."
        )
        require(
            self.pool > 0 and self.pool % 2, f"`kv_cache.pool` must be positive and odd, not {self.pool}."
        )
        self.kept_queries = self.keep_recent

    def score(self, seen: Seen) -> Tensor:
        weights = seen.weights[:, :, -self.keep_recent :].mean(dim=2)
        weights[..., -self.keep_recent :] = 0  # Those stay anyway, and would spill over to their neighbours.
        return seen.by_group(functional.avg_pool1d(weights, self.pool, stride=1, padding=self.pool // 2))
