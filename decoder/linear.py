"""Matrix products that stay fast for the few rows of a decoding step."""

import torch
from torch import Tensor, nn
from torch.nn import functional

FEW_ROWS = 64
VERY_FEW_ROWS = 12
BLOCK = 32
# Below this many weights, a product is over before the threads have started.
SMALL = 2**15
_ON_AMD = torch.cpu.get_capabilities().get("cpu_name", "").startswith("AMD")


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, on a CPU up to twice as fast for a few rows."""
    few = weight.numel() >= SMALL and x.is_cpu and x.numel() <= FEW_ROWS * x.shape[-1]
    if not few or torch.is_grad_enabled():
        return functional.linear(x, weight, bias)
    product = _for_few_rows(x, weight)
    return product if bias is None else product + bias.to(product.dtype)


def _for_few_rows(x: Tensor, weight: Tensor) -> Tensor:
    """Even a view takes some microseconds here, so each path has as few operations as it can."""
    (outputs, width), leading = weight.shape, x.shape[:-1]
    count, blocks = x.numel() // x.shape[-1], 0 if outputs % BLOCK else outputs // BLOCK
    rows = x.reshape(count, width).contiguous()
    if blocks and count == 1 and _ON_AMD:
        # There MKL gives a matrix times a vector to one thread. The threads share a batch of blocks.
        product = torch.bmm(weight.reshape(blocks, BLOCK, width), rows.T.expand(blocks, -1, -1))
        return product.view(*leading, outputs)
    if blocks and (4 if _ON_AMD else 1) < count <= VERY_FEW_ROWS:
        # MKL reads the weight again for each few rows. A block of it stays in the cache meanwhile.
        product = torch.bmm(rows.expand(blocks, -1, -1), weight.reshape(blocks, BLOCK, width).mT)
    else:
        # With the weight on the left, the threads share its rows.
        product = torch.mm(weight, rows.T)
    return product.transpose(0, 1).contiguous().view(*leading, outputs)


class Linear(nn.Linear):
    """A linear layer that multiplies through `project`."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)

    def forward(self, x: Tensor) -> Tensor:
        return project(x, self.weight, self.bias)


def speed_up_linears(module: nn.Module) -> None:
    """Turn each plain `nn.Linear` in an attention into a `Linear`, so that a plugin need not know of it."""
    for part in module.modules():
        if type(part) is nn.Linear:
            part.__class__ = Linear
