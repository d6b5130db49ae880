"""What replaces xformers' GPU operations on a CPU. Its masks and its input checks stay real."""

from types import SimpleNamespace

import torch
from torch.nn import functional

from attention.kernels.xformers.library import library


def memory_efficient_attention(query, key, value, attn_bias, scale):
    library().Inputs(query, key, value, attn_bias, scale=scale).validate_inputs()
    weights = _logits(query, key, attn_bias, scale).softmax(dim=-1)
    return torch.einsum("bhts,bshd->bthd", weights, value.float()).to(query.dtype)


def _logits(query, key, attn_bias, scale):
    logits = torch.einsum("bthd,bshd->bhts", query.float(), key.float()) * scale
    return logits if attn_bias is None else logits + attn_bias.materialize(logits.shape[-2:])


class Operators:
    """A forward and a backward operator, whose backward pass trusts the log-sum-exp that it is given.

    That is packed as by FlashAttention, or has a row for each document, padded to 32, as by CUTLASS.
    """

    def __init__(self, padded):
        self.padded, self.passes = padded, []

    def forward(self, inputs, needs_gradient):
        self.passes.append("forward")
        query, key, value, bias, scale = (
            inputs.query,
            inputs.key,
            inputs.value,
            inputs.attn_bias,
            inputs.scale,
        )
        heads = memory_efficient_attention(query, key, value, bias, scale)
        logsumexp = _logits(query, key, bias, scale).logsumexp(dim=-1)
        if self.padded:
            pieces = logsumexp.split(_lengths(inputs), dim=-1)
            size = -(-max(_lengths(inputs)) // 32) * 32
            logsumexp = torch.cat(
                [functional.pad(t, (0, size - t.shape[-1]), value=torch.inf) for t in pieces]
            )
        return heads, library().common.Context(lse=logsumexp, out=heads)

    def backward(self, context, inputs, gradient):
        self.passes.append("backward")
        query, key, value, gradient = (t.float() for t in (inputs.query, inputs.key, inputs.value, gradient))
        logsumexp = context.lse
        if self.padded:
            pieces = zip(logsumexp.split(len(query)), _lengths(inputs), strict=True)
            logsumexp = torch.cat([t[..., :length] for t, length in pieces], dim=-1)
        weights = (_logits(query, key, inputs.attn_bias, inputs.scale) - logsumexp[..., None]).exp()
        mean = torch.einsum("bthd,bthd->bht", gradient, context.out.float())[..., None]
        of_logits = weights * (torch.einsum("bthd,bshd->bhts", gradient, value) - mean) * inputs.scale
        gradients = (
            torch.einsum("bhts,bshd->bthd", of_logits, key),
            torch.einsum("bhts,bthd->bshd", of_logits, query),
            torch.einsum("bhts,bthd->bshd", weights, gradient),
        )
        return library().common.Gradients(*(t.to(inputs.query.dtype) for t in gradients))

    def install(self, monkeypatch):
        monkeypatch.setattr(library(), "_dispatch_fw", lambda *_, **__: SimpleNamespace(apply=self.forward))
        monkeypatch.setattr(library(), "_dispatch_bw", lambda *_, **__: SimpleNamespace(apply=self.backward))
        return self


def _lengths(inputs):
    if documents := getattr(inputs.attn_bias, "q_seqinfo", None):
        return [end - start for start, end in documents.intervals()]
    return [inputs.query.shape[1]]
