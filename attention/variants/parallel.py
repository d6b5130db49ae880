"""A parallel hybrid, as in Falcon-H1 (Zuo et al., arXiv 2507.22448)."""

from typing import Any

from attention.errors import require
from attention.parallel import Parallel
from attention.plugins.recipe import Recipe
from attention.plugins.registry import PARALLEL, register
from attention.spec import LayerSpec


@register(PARALLEL)
class ParallelHybrid(Parallel):
    """The sum of several attentions on one input, each with its own cache or state.

    Args:
        of: Their names, or mappings of a name and arguments.
    """

    def __init__(self, spec: LayerSpec, of: Any = ("gqa", "mamba2")) -> None:
        require(
            spec.owns_memory, "Parallel layers cannot share a cache. Set `model.layer_groups.share=weights`."
        )
        super().__init__(spec, [Recipe.parse(one).build(spec) for one in of])
