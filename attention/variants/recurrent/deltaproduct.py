"""DeltaProduct (Siems et al., arXiv 2502.10297), with Gated DeltaNet's decay.

Each token takes n steps of the delta rule, with keys, values and betas of their own. With beta up to 2,
each step can reflect the state, and two can rotate it.
"""

from typing import Any

from attention.errors import require
from attention.plugins.registry import register
from attention.spec import LayerSpec
from attention.variants.recurrent.deltanet import GatedDeltaNet


@register("deltaproduct")
class DeltaProduct(GatedDeltaNet):
    """Gated DeltaNet with several steps for each token.

    Args:
        steps: The steps of the delta rule for each token.
        max_beta: A step goes at most so far. Beyond 1 it turns the state around its key.
        conv_size: Its paper has 4 on text. With convolutions it does not learn S3 in a short run.
    """

    def __init__(
        self, spec: LayerSpec, steps: int = 2, max_beta: float = 2.0, conv_size: int = 0, **deltanet: Any
    ) -> None:
        require(steps > 0, f"`model.attention.steps` must be positive, not {steps}.")
        self._steps = (steps,)
        super().__init__(spec, conv_size, max_beta=max_beta, **deltanet)
