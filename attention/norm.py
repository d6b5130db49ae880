"""An RMSNorm that keeps its input's dtype under autocast."""

from torch import Tensor, nn
from torch.nn import functional

from attention.precision import without_autocast


class RMSNorm(nn.RMSNorm):
    """Casts its gain to the input's dtype, since torch's fused kernel needs both to have the same one."""

    def forward(self, x: Tensor) -> Tensor:
        # CUDA's autocast would copy the input to fp32, in which the kernel computes anyway.
        with without_autocast(x):
            return functional.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)
