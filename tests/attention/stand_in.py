"""What replaces xformers' one GPU operation on a CPU. Its masks and its input checks stay real."""

import torch

from attention.kernels.xformers import library


def memory_efficient_attention(query, key, value, attn_bias, scale):
    library().Inputs(query, key, value, attn_bias, scale=scale).validate_inputs()
    logits = torch.einsum("bthd,bshd->bhts", query.float(), key.float()) * scale
    if attn_bias is not None:
        logits = logits + attn_bias.materialize(logits.shape[-2:])
    return torch.einsum("bhts,bshd->bthd", logits.softmax(dim=-1), value.float()).to(query.dtype)
