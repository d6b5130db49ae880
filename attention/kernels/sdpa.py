"""torch's `scaled_dot_product_attention`."""

import torch
from torch import Tensor
from torch.nn import functional

from attention.kernels.fused import Fused, repeat_heads
from attention.kernels.mask import Mask


class SDPA(Fused):
    """Structured for a plain causal mask. Documents and windows need a dense one, shared by the heads."""

    def masked(self, query: Tensor, keys: Tensor, values: Tensor, mask: Mask, scale: float) -> Tensor:
        length = keys.shape[1]
        # `is_causal` aligns the first query with the first key, which is wrong against a cache.
        if mask.is_plain(length) and query.shape[1] == length:
            return _attend(query, keys, values, None, scale, causal=True)
        return self.biased(query, keys, values, mask.bias(query, length), scale)

    def biased(
        self, query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float
    ) -> Tensor:
        return _attend(query, keys, values, bias, scale, causal=False)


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
