"""The base of fused kernels, which take one key tensor and one value tensor of the same shape."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from attention.kernels.interface import Backend
from attention.operations.mask import Mask
from attention.operations.softmax import Parts, reference

# The keys that a step rebuilds at once. A GPU pays for each launch, so it takes as many as its cache holds.
CPU_BLOCK, GPU_BLOCK_VALUES = 512, 2**23


class Fused(Backend, ABC):
    """Concatenates, repeats and pads heads to the shapes that a fused kernel accepts.

    Attributes:
        alignment: A head's size must be a multiple of this.
    """

    alignment: ClassVar[int] = 1

    @abstractmethod
    def masked(self, query: Tensor, keys: Tensor, values: Tensor, mask: Mask, scale: float) -> Tensor:
        """Attend under the mask, without materialising it where the library allows that."""

    @abstractmethod
    def biased(
        self, query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float
    ) -> Tensor:
        """Attend with an additive bias that broadcasts to `[B, H, T, S]`, or without any mask."""

    def __call__(self, query: Tensor, keys: Parts, values: Parts, mask: Mask, scale: float) -> Tensor:
        value_size, shapes = sum([part.shape[-1] for part in values]), [t.shape[2:] for t in (*keys, *values)]
        size = math.ceil(max(query.shape[-1], value_size) / self.alignment) * self.alignment
        groups = math.lcm(*[heads for heads, _ in shapes])
        if query.shape[1] == 1:
            length = keys[0].shape[1]
            bias = None if mask.is_plain(length) else mask.bias(query, length)
            if (bias is None or bias.shape[1] == 1) and shapes == [(groups, size)] * 2:
                return self._step(query, keys[0], values[0], bias, scale)
            # Reshaping would copy the whole cache, while one query's attention weights are cheap to hold.
            return reference(query, keys, values, mask, scale)
        # Zeros add nothing to a logit, and the scale is already fixed.
        query = join((query,), query.shape[2], size)
        heads = self.masked(query, join(keys, groups, size), join(values, groups, size), mask, scale)
        return heads if size == value_size else heads[..., :value_size]

    def keys_at_once(self, query: Tensor, keys: int) -> int:
        return CPU_BLOCK if query.is_cpu else max(GPU_BLOCK_VALUES // query.numel(), CPU_BLOCK)

    def _step(self, query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float) -> Tensor:
        """Decode one token. A group's query heads pass as a sequence, so that its KV head is read once."""
        groups, size = keys.shape[2:]
        folded = query.reshape(len(query), groups, -1, size).transpose(1, 2)
        return self.biased(folded, keys, values, bias, scale).transpose(1, 2).reshape(query.shape)


def repeat_heads(t: Tensor, heads: int) -> Tensor:
    """Repeat `[B, S, G, D]` to `[B, S, heads, D]`, as transformers' `repeat_kv` does."""
    if t.shape[2] == heads:
        return t
    return t[:, :, :, None].expand(-1, -1, -1, heads // t.shape[2], -1).flatten(2, 3)


def join(parts: Parts, heads: int, size: int = 0) -> Tensor:
    """The parts as one tensor with this many heads, padded with zeros to at least this size."""
    repeated = [repeat_heads(part, heads) for part in parts]
    whole = repeated[0] if len(parts) == 1 else torch.cat(repeated, dim=-1)
    if whole.shape[-1] < size:
        whole = functional.pad(whole, (0, size - whole.shape[-1]))
    # With any other stride, SDPA falls back to its quadratic path and xformers finds no kernel.
    return whole if whole.stride(-1) == 1 else whole.contiguous()
