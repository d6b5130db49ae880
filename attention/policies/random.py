"""The control that any eviction should beat."""

import torch
from torch import Tensor

from attention.cache.eviction import Eviction, Seen
from attention.plugins.policies import register_policy


@register_policy("random")
class Random(Eviction):
    """Any tokens beside the first. Without those sinks it would be a straw man."""

    keep_first: int = 4
    seed: int = 0

    def score(self, seen: Seen) -> Tensor:
        generator = torch.Generator().manual_seed(hash((self.seed, seen.layer, seen.length)))
        return torch.rand(seen.positions.shape, generator=generator).to(seen.positions.device)
