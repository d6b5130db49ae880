"""The small network that an attention is tested in, and the ways to run and compare it."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attention import Attention, Tokens, require
from attention.kernels import BACKENDS
from decoder import Architecture, Decoder
from decoder.construction import seeded

# These sizes differ from each other and from those of the default shape, so that a mixed-up axis shows.
ROWS, LENGTH, VOCABULARY = 3, 13, 256
PROMPT_THEN_STEPS = (9, 1, 1, 1, 1)
# The lengths of the documents packed into each row.
DOCUMENTS = [[5, 8], [LENGTH], [2, 1, 10]]
MAX_CONTEXT = 2048


class Violation(Exception):
    """A check failed for a reason that is not a difference between numbers."""


class NotApplicable(Exception):
    """The attention has nothing for a check to look at."""


@dataclass(frozen=True)
class Conditions:
    """How a network is run.

    Attributes:
        context: The length of the long checks. By default 2,048, halved until the attention takes it.
        precision: As for Lightning's Trainer. A 16-bit one is compared with fp32.
    """

    context: int | None = None
    precision: str = "bf16-mixed"

    def __post_init__(self) -> None:
        require(self.context is None or self.context > 0, "`data.context` must be positive.")


@dataclass(frozen=True)
class Harness:
    """Builds the network around an attention, in the dtype that the checks use.

    Attributes:
        downcasts: Whether the attention casts float64 down by itself.
        near_initial: Keep the weights close to their initial values, since random ones give NaN.
    """

    BRIEF: ClassVar[int] = 128

    architecture: Architecture
    conditions: Conditions = Conditions()
    dtype: torch.dtype = torch.float64
    downcasts: bool = False
    near_initial: bool = False

    @property
    def context(self) -> int:
        return self.conditions.context or MAX_CONTEXT

    @property
    def brief_context(self) -> int:
        """For checks that length adds nothing to. An attention that needs whole blocks still takes it."""
        return min(self.context, self.BRIEF)

    @property
    def precision(self) -> str:
        return "float64 with narrower parts" if self.downcasts else str(self.dtype).removeprefix("torch.")

    @property
    def tolerance(self) -> float:
        return 1e-9 if self.dtype == torch.float64 and not self.downcasts else 1e-4

    def decoder(self, seed: int = 0, mirrored: bool = False, **changes: Any) -> Decoder:
        """A new network with every weight random, on the reference kernel and without dropout.

        Args:
            mirrored: Negate the random draws, which opens a gate that a ReLU or a clamp had closed.
        """
        architecture = replace(self.architecture, init="fan_in", **changes)  # An output of zero hides all.
        # Ids are drawn below VOCABULARY.
        decoder = Decoder(replace(architecture, vocab_size=max(architecture.vocab_size, VOCABULARY)), seed)
        decoder.to(self.dtype).eval().backend = BACKENDS["eager"]
        _randomize(decoder, seed, mirrored, self.near_initial)
        return decoder


def harness_for(architecture: Architecture, conditions: Conditions) -> Harness:
    """Use float64, in which small faults stand out from rounding, unless the attention cannot run in it."""
    for cached, dtype, near_initial in product((True, False), (torch.float64, torch.float32), (False, True)):
        harness = Harness(architecture, conditions, dtype, near_initial=near_initial)
        with suppress(Exception):
            decoder, ids = harness.decoder(), random_ids(shape=(1, harness.brief_context))
            with _DowncastDetector() as downcast:
                logits = in_chunks(decoder, random_ids(), (LENGTH - 3, 2, 1)) if cached else decoder(ids)
            mirrored = harness.decoder(mirrored=True)(random_ids() if cached else ids)
            if logits.isfinite().all() and mirrored.isfinite().all():
                return replace(harness, downcasts=downcast.seen and dtype == torch.float64)
    # A check meets the error again, and reports it.
    return Harness(architecture, conditions, torch.float32)


def runs_at(architecture: Architecture, context: int) -> bool:
    try:
        Decoder(architecture).eval().hidden(torch.zeros(1, context, dtype=torch.long))
    except Exception:
        return False
    return True


def random_ids(seed: int = 0, shape: Sequence[int] = (ROWS, LENGTH)) -> Tensor:
    return torch.randint(VOCABULARY, tuple(shape), generator=torch.Generator().manual_seed(seed))


def positions_of(documents: Sequence[Sequence[int]]) -> Tensor:
    """The positions of rows that hold documents of these lengths."""
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in documents])


def tokens_in(decoder: Decoder, layer: Attention, x: Tensor, tokens: Tokens) -> Tokens:
    """The tokens as this layer takes them when it is called alone, on inputs that every layer shares."""
    if not layer.reads_first_memory:
        return tokens
    first = decoder.blocks[0].attention
    memory = {} if layer is first else first.memory(x, tokens_in(decoder, first, x, tokens))
    return replace(tokens, first=memory)


def in_chunks(
    decoder: Decoder, ids: Tensor, sizes: Sequence[int] = PROMPT_THEN_STEPS, positions: Tensor | None = None
) -> Tensor:
    """The logits when the tokens are fed through a KV cache, in chunks of these sizes."""
    cache = decoder.new_cache(ids.shape[1])
    spans = torch.arange(ids.shape[1]).split(list(sizes))
    chunks = [
        decoder(ids[:, span], None if positions is None else positions[:, span], cache) for span in spans
    ]
    return torch.cat(chunks, dim=1)


def repeatable_states(decoder: Decoder, ids: Tensor, positions: Tensor | None = None) -> Tensor:
    """The final states of a pass that has the same dropout and running statistics each time."""
    buffers = {name: buffer.clone() for name, buffer in decoder.named_buffers()}
    with seeded(0, "pass"):
        states = decoder.hidden(ids, positions)
    for name, buffer in buffers.items():
        path, _, leaf = name.rpartition(".")
        setattr(decoder.get_submodule(path), leaf, buffer)
    return states


def difference(found: Tensor, expected: Tensor) -> float:
    """The largest difference as a share of the largest expected value. Never NaN, which `max` would drop."""
    if found.shape != expected.shape:
        raise Violation(f"The shape is {list(found.shape)}, and should be {list(expected.shape)}.")
    error = ((found - expected).abs().max() / expected.abs().max()).item()
    return error if math.isfinite(error) else math.inf


@torch.no_grad()
def _randomize(decoder: Decoder, seed: int, mirrored: bool, near_initial: bool) -> None:
    """Randomise every weight, since a gain of one, a bias of zero or a small factor could hide a fault."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in decoder.parameters():
        noise = torch.randn(parameter.shape, generator=generator) * (-1 if mirrored else 1)
        if near_initial:
            parameter.copy_(
                torch.where(parameter == 0, 0.01 * noise.abs(), parameter * (1 - 0.01 * noise.abs()))
            )
        elif parameter.ndim > 1:
            parameter.copy_(noise * max(parameter.shape[-1], 1) ** -0.5)
        else:
            # Near its initial value, since a temperature or a variance has a range to stay in.
            first = parameter.nan_to_num(0.0).clamp(-100, 100)
            parameter.copy_(torch.where(first.abs() < 0.5, first + 0.2 * noise, first * (0.2 * noise).exp()))


class _DowncastDetector(TorchFunctionMode):
    """Notes whether any operation gives a floating-point type other than float64."""

    seen = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.is_floating_point() and result.dtype != torch.float64:
            self.seen = True
        return result
