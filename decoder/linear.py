"""A matrix product that stays fast for the few rows of a decoding step."""

import torch
from torch import Tensor, nn
from torch.nn import functional

FEW_ROWS = 64


def project(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`."""
    if x.is_cpu and not torch.is_grad_enabled() and x.numel() <= FEW_ROWS * x.shape[-1]:
        # With the weight on the left, a CPU's threads share its rows. That is up to twice as fast.
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return (weight @ rows.T).T.contiguous().view(*x.shape[:-1], len(weight))
    return functional.linear(x, weight)


class Linear(nn.Linear):
    """Without a bias."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return project(x, self.weight)
