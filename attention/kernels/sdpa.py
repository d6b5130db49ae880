"""torch's `scaled_dot_product_attention`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from attention.kernels.blocked import FEWEST_QUERIES, in_blocks
from attention.kernels.fused import Fused, repeat_heads
from attention.operations.mask import Mask

# The most pairs in each row of a dense mask.
CPU_PAIRS, GPU_PAIRS = 2**22, 2**26
_OTHER_BACKENDS: tuple[tuple[SDPBackend, Callable[[], bool]], ...] = (
    (SDPBackend.FLASH_ATTENTION, torch.backends.cuda.flash_sdp_enabled),
    (SDPBackend.EFFICIENT_ATTENTION, torch.backends.cuda.mem_efficient_sdp_enabled),
    (SDPBackend.MATH, torch.backends.cuda.math_sdp_enabled),
)


class SDPA(Fused):
    """Uses `is_causal` where it can. Documents and windows need a dense mask, which the heads share."""

    def masked(self, query: Tensor, keys: Tensor, values: Tensor, mask: Mask, scale: float) -> Tensor:
        length, pairs = keys.shape[1], CPU_PAIRS if query.is_cpu else GPU_PAIRS

        def attend(block: Tensor, rows: slice, seen: slice) -> Tensor:
            visible = ~mask.hidden(query, length, rows, seen)
            return self.biased(block, keys[:, seen], values[:, seen], visible, scale)

        # `is_causal` aligns the first query with the first key, which is wrong against a cache.
        causal = mask.is_plain(length) and query.shape[1] == length
        if not causal and query.shape[1] * length > pairs:
            return in_blocks(attend, query, length, mask, max(pairs // length, FEWEST_QUERIES))
        with nullcontext() if mask.fixed_shapes else _without_cudnn(query):
            bias = None if causal else mask.bias(query, length)
            return _attend(query, keys, values, bias, scale, causal=bias is None)

    def biased(
        self, query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float
    ) -> Tensor:
        with _without_cudnn(query):
            return _attend(query, keys, values, bias, scale, causal=False)


def _without_cudnn(query: Tensor) -> AbstractContextManager[object]:
    """On recent GPUs torch prefers cuDNN, which is slow to build its plan for each new shape."""
    if query.is_cpu:
        return nullcontext()
    # A caller's own `sdpa_kernel` still holds, even one for cuDNN alone. The compiler cannot read it.
    others = [backend for backend, enabled in _OTHER_BACKENDS if torch.compiler.is_compiling() or enabled()]
    return sdpa_kernel(others) if others else nullcontext()


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float, causal: bool
) -> Tensor:
    # On CUDA, a bias or fp32 needs the memory-efficient kernel, which takes no grouped heads.
    if query.is_cuda and (bias is not None or query.dtype == torch.float32):
        keys, values = repeat_heads(keys, query.shape[2]), repeat_heads(values, query.shape[2])
    return functional.scaled_dot_product_attention(
        query.transpose(1, 2),
        keys.transpose(1, 2),
        values.transpose(1, 2),
        attn_mask=bias,
        is_causal=causal,
        scale=scale,
        enable_gqa=keys.shape[2] != query.shape[2],
    ).transpose(1, 2)
