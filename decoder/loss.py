"""Chunked cross-entropy and KL divergence, which never materialise the logits of all tokens at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from attention import ConfigError
from attention.precision import compute_dtype

ChunkLoss = Callable[..., tuple[Tensor, Tensor]]
"""Maps logits `[N, vocabulary]` and targets `[N]` to the losses and their gradient, softmax - one-hot."""
Errors = Iterator[tuple[slice, Tensor, Tensor]]
"""Each chunk's rows, their losses, and the gradient of those with respect to the logits."""


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


class NotFinite(ConfigError):
    """A model's logits hold NaN or infinity, so no score or text of it means anything."""

    def __init__(self, dtype: torch.dtype) -> None:
        cause = "Its weights are damaged, or its attention fails on this input."
        if dtype == torch.float16:
            cause = "Its activations probably overflow that type. Set `dtype` to bfloat16 or float32."
        super().__init__(f"The model's logits are not finite in {str(dtype).removeprefix('torch.')}. {cause}")


def require_finite(values: Tensor, dtype: torch.dtype) -> None:
    """For logits, or losses from them, that were computed in this type. It waits for the device."""
    if not values.isfinite().all():
        raise NotFinite(dtype)


@dataclass(frozen=True)
class SoftTargets:
    """A teacher's predictions, as its final states `[N, width]` and its output head."""

    hidden: Tensor
    weight: Tensor
    softcap: float | None = None

    def logits(self, rows: slice, vocabulary: int) -> Tensor:
        """Uncapped, over the rows of the head that both models have. Any others are padding."""
        hidden, weight = _autocast(self.hidden[rows], self.weight[:vocabulary])
        return hidden @ weight.T


def summed_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    fused: ChunkLoss | None = None,
    softcap: float | None = None,
    teacher: SoftTargets | None = None,
) -> Tensor:
    """The loss of logits `hidden @ weight.T`, summed over the targets that are not negative.

    Args:
        hidden: `[N, width]`.
        weight: `[vocabulary, width]`.
        targets: `[N]`.
        fused: The result of `compile_chunk_loss`. It is used only when gradients are needed.
        teacher: Makes the loss KL(teacher || model).
    """
    if teacher is None and not (torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)):
        return token_cross_entropy(hidden, weight, targets, softcap).sum()
    errors = partial(_errors, fused=fused, softcap=softcap, teacher=teacher)
    return cast(Tensor, _ChunkedCrossEntropy.apply(hidden, weight, targets, errors))  # type: ignore[no-untyped-call]


@torch.no_grad()
def token_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, softcap: float | None = None
) -> Tensor:
    """The loss of each target, `[N]`, without gradients. It is 0 where the target is negative."""
    hidden, weight = _autocast(hidden, weight)
    return torch.cat([losses for _, losses, _ in _probabilities(hidden, weight, targets, softcap)])


@torch.no_grad()
def token_scores(
    hidden: Tensor, weight: Tensor, targets: Tensor, softcap: float | None = None
) -> tuple[Tensor, Tensor]:
    """The loss of each target, and whether greedy decoding would pick it, as the first of any that tie."""
    hidden, weight = _autocast(hidden, weight)
    losses, likeliest = [], []
    # Each chunk reads the whole head. With no activations kept for gradients, there is room for larger ones.
    for rows, scores in _logits(hidden, weight, softcap, _chunks(hidden, weight, least=512)):
        likeliest.append(scores.argmax(dim=1) == targets[rows])
        losses.append(-torch.log_softmax(scores, dim=1, out=scores).gather(1, targets[rows, None])[:, 0])
    require_finite(found := torch.cat(losses), hidden.dtype)
    return found, torch.cat(likeliest)


def compile_chunk_loss(**options: Any) -> ChunkLoss:
    """Fuse a chunk's softmax, loss and gradient with `torch.compile`, which gets these options."""
    compiled = torch.compile(_chunk_loss, **options)

    def for_any_rows(*arguments: Any) -> tuple[Tensor, Tensor]:
        # One graph then serves the last, shorter chunk too.
        for t in filter(torch.is_tensor, arguments):
            torch._dynamo.maybe_mark_dynamic(t, 0)
        return compiled(*arguments)

    return for_any_rows


def _chunk_loss(
    logits: Tensor,
    targets: Tensor,
    softcap: float | None = None,
    teacher: Tensor | None = None,
    teacher_softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The losses, and their gradient: softmax - the wanted probabilities, times the slope of the cap.

    It is written for the compiler, which fuses it. `log_softmax` would cost a CPU a second `exp`.
    """
    bounded = capped(logits.to(_at_least_fp32(logits)), softcap)
    scores = bounded - bounded.amax(dim=1, keepdim=True)
    exponentials = scores.exp()
    total = exponentials.sum(dim=1, keepdim=True)
    if teacher is None:
        losses = (total.log() - scores.gather(1, targets[:, None].clamp(min=0)))[:, 0]
        tokens = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
        wanted = (tokens == targets[:, None].int()).to(scores.dtype)
    else:
        theirs, shared = (
            capped(teacher.to(scores.dtype), teacher_softcap).log_softmax(dim=1),
            teacher.shape[1],
        )
        wanted = theirs.exp()
        losses = (wanted * (theirs - scores[:, :shared] + total.log())).sum(dim=1)
        wanted = functional.pad(wanted, (0, logits.shape[1] - shared))
    error = exponentials / total - wanted
    if softcap is not None:
        error = error * (1 - (bounded / softcap).square())
    return torch.where(targets >= 0, losses, 0.0), error.to(logits.dtype)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Computes each chunk's gradients in the forward pass, so that no logits are stored or recomputed."""

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, targets: Tensor, errors: Callable[..., Errors]
    ) -> Tensor:
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = (
            torch.zeros_like(weight, dtype=_at_least_fp32(weight)) if weight.requires_grad else None
        )
        hidden, weight = _autocast(hidden, weight)
        scored = (targets >= 0)[:, None]
        total = hidden.new_zeros((), dtype=_at_least_fp32(weight))
        for rows, losses, error in errors(hidden, weight, targets):
            total += losses.sum()
            # Ignored targets are masked in the `[rows, width]` factor, which is the smaller one.
            hidden_gradient[rows] = (error @ weight) * scored[rows]
            if weight_gradient is None:
                continue
            if weight_gradient.dtype == error.dtype:
                weight_gradient.addmm_(error.T, hidden[rows] * scored[rows])
            else:
                weight_gradient += error.T @ (hidden[rows] * scored[rows])
        context.save_for_backward(hidden_gradient, weight_gradient)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden_gradient, weight_gradient = context.saved_tensors
        return (
            hidden_gradient * gradient,
            None if weight_gradient is None else weight_gradient * gradient,
            None,
            None,
        )


def _errors(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    fused: ChunkLoss | None,
    softcap: float | None,
    teacher: SoftTargets | None,
) -> Errors:
    # In fp32, a CPU's own softmax in place is faster than the compiler's.
    fused = None if hidden.is_cpu and hidden.dtype == torch.float32 else fused
    if fused is None and softcap is None and teacher is None:
        for rows, losses, error in _probabilities(hidden, weight, targets):
            wanted = targets[rows, None]
            error.scatter_add_(1, wanted.clamp(min=0), -(wanted >= 0).to(error))
            yield rows, losses, error.to(hidden.dtype)
        return
    for rows in _chunks(hidden, weight):
        soft = () if teacher is None else (teacher.logits(rows, len(weight)), teacher.softcap)
        # Detached, or the compiler would also guard on the size of the tensor that is sliced.
        yield rows, *(fused or _chunk_loss)(hidden[rows] @ weight.T, targets[rows].detach(), softcap, *soft)


def _probabilities(
    hidden: Tensor, weight: Tensor, targets: Tensor, softcap: float | None = None
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each chunk's rows, their losses and their probabilities, which the next chunk overwrites."""
    for rows, scores in _logits(hidden, weight, softcap, _chunks(hidden, weight)):
        below_best = scores.amax(dim=1) - scores.gather(1, targets[rows, None].clamp(min=0))[:, 0]
        torch.softmax(scores, dim=1, out=scores)
        # From the best token's probability, which cannot underflow as the target's can.
        losses = torch.where(targets[rows] >= 0, below_best - scores.amax(dim=1).log(), 0.0)
        yield rows, losses, scores


def _logits(
    hidden: Tensor, weight: Tensor, softcap: float | None, chunks: list[slice]
) -> Iterator[tuple[slice, Tensor]]:
    """Yield each chunk's rows and their logits, in one buffer."""
    vocabulary = len(weight)
    # A CPU multiplies a large vocabulary faster in tiles. The softmax stays whole: a sum over tiles would be
    # nearer the true loss, by 2e-5 a token, and so disagree with torch's cross-entropy and other tools.
    tile = 1024 if hidden.is_cpu and vocabulary >= 2**14 else vocabulary
    buffer = hidden.new_empty(chunks[0].stop if chunks else 0, vocabulary, dtype=_at_least_fp32(weight))
    for rows in chunks:
        scores = buffer[: rows.stop - rows.start]
        if scores.dtype == hidden.dtype:
            for tokens, part in zip(weight.split(tile), scores.split(tile, dim=1), strict=True):
                torch.mm(hidden[rows], tokens.T, out=part)
        else:
            scores.copy_(hidden[rows] @ weight.T)
        if softcap is not None:
            scores.div_(softcap).tanh_().mul_(softcap)
        yield rows, scores


def _chunks(hidden: Tensor, weight: Tensor, least: int = 256) -> list[slice]:
    # A CPU is fastest on chunks that fit its cache. A GPU needs large ones to hide its launches, and is
    # given at least eight, so that a small batch saves memory too.
    fitting = 2**22 // len(weight) if hidden.is_cpu else min(2**27 // len(weight), -(-len(hidden) // 8))
    size = max(fitting, least)
    return [slice(start, min(start + size, len(hidden))) for start in range(0, len(hidden), size)]


def _at_least_fp32(t: Tensor) -> torch.dtype:
    return torch.promote_types(t.dtype, torch.float32)


def _autocast(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    dtype = compute_dtype(hidden)
    return hidden.to(dtype), weight.to(dtype)
