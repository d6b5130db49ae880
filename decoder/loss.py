"""Cross-entropy over a few rows of logits at a time, so that all of them never exist at once."""

from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor


def summed_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The loss of logits `hidden @ weight.T`, summed over the targets that are not negative.

    Args:
        hidden: `[N, width]`.
        weight: `[vocabulary, width]`.
        targets: `[N]`.
    """
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
        return cast(Tensor, _ChunkedCrossEntropy.apply(hidden, weight, targets))  # type: ignore[no-untyped-call]
    return token_cross_entropy(hidden, weight, targets).sum()


@torch.no_grad()
def token_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The loss of each target, `[N]`, without gradients. It is 0 where the target is negative."""
    hidden, weight = _autocast(hidden, weight)
    return torch.cat([losses for _, losses, _ in _chunks(hidden, weight, targets)])


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so nothing is computed twice."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        hidden_gradient, weight_gradient = (
            torch.empty_like(hidden),
            torch.zeros_like(weight, dtype=_exact(weight)),
        )
        hidden, weight = _autocast(hidden, weight)
        scored = (targets >= 0)[:, None]
        total = weight_gradient.new_zeros(())
        for rows, losses, error in _chunks(hidden, weight, targets):
            total += losses.sum()
            # d loss / d logits = softmax - one-hot. Unscored rows are zeroed on the narrow side.
            error.scatter_add_(1, targets[rows, None].clamp(min=0), -scored[rows].to(error))
            error = error.to(hidden.dtype)
            hidden_gradient[rows] = (error @ weight) * scored[rows]
            if weight_gradient.dtype == error.dtype:
                weight_gradient.addmm_(error.T, hidden[rows] * scored[rows])
            else:
                weight_gradient += error.T @ (hidden[rows] * scored[rows])
        context.save_for_backward(hidden_gradient, weight_gradient)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden_gradient, weight_gradient = context.saved_tensors
        return hidden_gradient * gradient, weight_gradient * gradient, None


def _chunks(hidden: Tensor, weight: Tensor, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some rows, their losses and their probabilities, which the next chunk overwrites."""
    # A CPU is fastest on chunks that fit its cache. A GPU needs large ones to hide its launches, and is
    # given at least eight, so that a small batch saves memory too.
    fitting = 2**22 // len(weight) if hidden.is_cpu else min(2**27 // len(weight), -(-len(hidden) // 8))
    size = max(fitting, 256)
    buffer = hidden.new_empty(min(size, len(hidden)), len(weight), dtype=_exact(weight))
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        scores = buffer[: len(hidden) - start]
        if scores.dtype == hidden.dtype:
            torch.mm(hidden[rows], weight.T, out=scores)
        else:
            scores.copy_(hidden[rows] @ weight.T)
        below_best = scores.amax(dim=1) - scores.gather(1, targets[rows, None].clamp(min=0))[:, 0]
        torch.softmax(scores, dim=1, out=scores)
        # From the best token's probability, which cannot underflow as the target's can.
        yield rows, torch.where(targets[rows] >= 0, below_best - scores.amax(dim=1).log(), 0.0), scores


def _exact(t: Tensor) -> torch.dtype:
    return torch.promote_types(t.dtype, torch.float32)


def _autocast(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    return hidden.to(dtype), weight.to(dtype)
