"""Plugins for the conformance check: sound ones, and ones with a single fault."""

from functools import cached_property

import torch
from torch import nn
from torch.nn import functional

from attention import Attention, Tokens
from attention.kernels import BACKENDS


class Latent(Attention):
    def __init__(self, spec, rank: int = 6):
        super().__init__(spec)
        self.to_query = nn.Linear(spec.width, spec.width, bias=False)
        self.down = nn.Linear(spec.width, rank, bias=False)
        self.up = nn.Linear(rank, 2 * spec.width, bias=False)
        self.extend()

    def extend(self):
        self.gain = 1.0

    def query(self, x, tokens):
        return tokens.rotate(self.split_heads(self.to_query(x))) * self.gain

    def memory(self, x, tokens):
        return {"latent": self.down(x)}

    def expand(self, memory, tokens):
        keys, values = self.up(memory["latent"]).chunk(2, dim=-1)
        return tokens.rotate(self.split_heads(keys)), self.split_heads(values)


def plugin(**methods):
    return type("Plugin", (Latent,), methods)


def with_gain(make, **methods):
    return plugin(extend=lambda self: setattr(self, "gain", make()), **methods)


def with_latent(change, **methods):
    return plugin(memory=lambda self, x, tokens: {"latent": change(self, self.down(x))}, **methods)


def with_decode(change):
    def decode(self, query, memory, tokens, kernel):
        return change(kernel, query, *self.expand(memory, tokens))

    return plugin(decode=decode)


def with_positions(change):
    def expand(self, memory, tokens):
        return Latent.expand(self, memory, Tokens(tokens.ids, change(tokens.positions)))

    return plugin(expand=expand)


def with_forms(order):
    def bilinear_forms(self):
        keys = (self.up.weight @ self.down.weight)[: self.spec.width]
        queries, keys = (self.split_heads(t.T).transpose(0, 1) for t in (self.to_query.weight, keys))
        return queries, keys[order]

    return bilinear_forms


def without_padding_mask(kernel, *tensors):
    return type(kernel)(kernel.backend, type(kernel.mask)(window=kernel.mask.window), kernel.scale)(*tensors)


class HiddenCache(Latent):
    """Reports one cached value for each token, and keeps the real history to itself."""

    def memory(self, x, tokens):
        opens = tokens.positions[0, 0] == 0
        self.history = self.down(x) if opens else torch.cat([self.history, self.down(x)], dim=1)
        return {"decoy": x[..., :1]}

    def expand(self, memory, tokens):
        return super().expand({"latent": self.history[:, -tokens.ids.shape[1] :]}, tokens)


class BatchNormed(Latent):
    def extend(self):
        self.gain, self.norm = 1.0, nn.BatchNorm1d(6)

    def memory(self, x, tokens):
        return {"latent": self.norm(self.down(x).mT).mT}


class TwoZeros(Latent):
    def extend(self):
        self.first, self.second = nn.Parameter(torch.zeros(8)), nn.Parameter(torch.zeros(8))

    gain = property(lambda self: (self.first @ self.second).exp())


class GlobalDraws(Latent):
    def initialize(self, name, tensor, generator):
        tensor.normal_(std=0.1)


class UnsavedBuffer(Latent):
    def extend(self):
        self.register_buffer("gain", torch.rand(8), persistent=False)


class UnsavedList(Latent):
    def extend(self):
        self.gains = [torch.rand(8)]

    gain = property(lambda self: self.gains[0])


class StaleProduct(Latent):
    up_once = cached_property(lambda self: self.up.weight.detach().clone())

    def decode(self, query, memory, tokens, kernel):
        keys, values = map(self.split_heads, (memory["latent"] @ self.up_once.T).chunk(2, dim=-1))
        return kernel(query, tokens.rotate(keys), values)


class KernelDependent(Latent):
    def forward(self, x, context, memory=None):
        result, memory = super().forward(x, context, memory)
        return result * (1 + 1e-6 * (context.kernel.backend is BACKENDS["sdpa"])), memory


class Blocks(Latent):
    """Each whole block's mean is added to all of its tokens, also to those before its end."""

    size = 32

    def expand(self, memory, tokens):
        blocks = memory["latent"].split(self.size, dim=1)
        mixed = [t + t.mean(1, keepdim=True) * (t.shape[1] == self.size) for t in blocks]
        return super().expand({"latent": torch.cat(mixed, dim=1)}, tokens)


class Shifted(Latent):
    """Mixes each token with the one before it in its document, which is sound."""

    def expand(self, memory, tokens):
        latent = memory["latent"]
        before = functional.pad(latent, (0, 0, 1, -1)) * (tokens.positions > 0)[..., None]
        return super().expand({"latent": latent + before}, tokens)


class PositionInKey(Latent):
    """A linear bias, as the product of a query channel of ones and a key channel of positions."""

    scale = 0.3

    def query(self, x, tokens):
        return functional.pad(super().query(x, tokens), (0, 1), value=1.0)

    def expand(self, memory, tokens):
        keys, values = super().expand(memory, tokens)
        ramp = (30 * tokens.positions + 8000).to(keys.dtype) * 0.07
        return torch.cat([keys, ramp[..., None, None].expand(*keys.shape[:3], 1)], dim=-1), values


class RunningScale(Latent):
    """Divides by a statistic of earlier steps, which is sound."""

    def extend(self):
        self.gain = 1.0
        self.register_buffer("size", torch.ones(()))

    def memory(self, x, tokens):
        latent = self.down(x) / self.size
        if self.training:
            self.size = 0.9 * self.size + 0.1 * latent.detach().std()
        return {"latent": latent}


CACHED = {"steps", "chunks", "window", "long_steps"}

# A plugin, every check that it must fail, and words from the explanation.
BROKEN = {
    "raises": (with_latent(lambda self, t: 1 / 0), {"runs"}, "lambda self, t: 1 / 0"),
    "raises-when-built": (with_gain(lambda: {}["gain"]), {"runs"}, "KeyError: 'gain'"),
    "rotates-one-channel": (
        plugin(query=lambda self, x, tokens: tokens.rotate(x[..., :1])),
        {"runs"},
        "tokens.rotate(x[..., :1])",
    ),
    "nan": (with_latent(lambda self, t: t.sqrt()), {"runs"}, "NaN"),
    "time-last": (with_latent(lambda self, t: t.mT), {"runs"}, "memory['latent'] is [3, 6, 13]"),
    "no-dict": (plugin(memory=lambda self, x, tokens: x), {"runs"}, "must return a dict"),
    "always-dropout": (with_latent(lambda self, t: functional.dropout(t)), {"repeatable"}, "self.training"),
    "slight-leak": (
        with_latent(lambda self, t: t + 1e-6 * t.mean(dim=1, keepdim=True)),
        {"causal", "long_causal", "packed", "documents", "padded", *CACHED},
        "over time",
    ),
    "batch-norm": (BatchNormed, {"causal", "long_causal", "documents", "rows"}, "training mode"),
    "slightly-off-decode": (
        with_decode(lambda kernel, q, k, v: kernel(q * (1 + 1e-6), k, v)),
        {"decode", *CACHED},
        "belongs in `attend`",
    ),
    "nan-decode": (
        with_decode(lambda kernel, q, k, v: kernel(q, k, v) * (torch.nan if q.shape[1] == 4 else 1)),
        {"decode"},
        "inf",
    ),
    "wrong-on-the-second-token": (
        with_decode(lambda kernel, q, k, v: kernel(q, k, v) * (k.shape[1] != 2)),
        {"steps"},
        "that token only",
    ),
    "one-query-only": (
        with_decode(lambda kernel, q, k, v: kernel(q[:, -1:], k, v).expand_as(q)),
        {"decode", "chunks"},
        "Several queries",
    ),
    "claims-any-order": (
        type("Claims", (Shifted,), {"keys_in_any_order": True}),
        {"any_order"},
        "leave that attribute out",
    ),
    "counts-from-the-oldest": (
        with_positions(lambda p: p - p[:, :1]),
        {"window"},
        "not a position",
    ),
    "hidden-cache": (HiddenCache, {"state"}, "kept on the module"),
    "first-rows-positions": (with_positions(lambda p: p[:1]), {"packed", "padded"}, "differ by row"),
    "unmasked-decode": (with_decode(without_padding_mask), {"padded"}, "hides the padding"),
    "in-place": (
        plugin(output=lambda self, heads, x: self.out(heads.mul_(2).flatten(2))),
        {"kernels"},
        "inplace operation",
    ),
    "kernel-dependent": (KernelDependent, {"kernels"}, "The error is"),
    "detached": (with_latent(lambda self, t: t.detach()), {"gradients", "learning"}, "reaches down.weight"),
    "nan-gradient": (
        with_latent(lambda self, t: torch.where(t > 0, t.sqrt(), t)),
        {"gradients", "learning", "kernels"},
        "NaN or infinity in the gradient of down.weight",
    ),
    "two-zeros": (TwoZeros, {"learning"}, "reaches first, second"),
    "global-draws": (GlobalDraws, {"seeding"}, "differ in out.weight"),
    "unsaved-list": (UnsavedList, {"checkpoint"}, "persistent buffer"),
    "stale-product": (StaleProduct, {"checkpoint"}, "no product of weights"),
    "blocks": (Blocks, {"long_causal", "documents"}, "summary of a block"),
    "position-in-key": (PositionInKey, {"precision"}, "rounded to 16 bits"),
    "wrong-forms": (plugin(bilinear_forms=with_forms([0, 1, 3, 2])), {"forms"}, "order of the heads"),
}

SOUND = {
    "plain": (Latent, "float64"),
    "dropout": (with_latent(lambda self, t: functional.dropout(t, 0.5, self.training)), "float64"),
    "shifted": (Shifted, "float64"),
    "running-scale": (RunningScale, "float64"),
    "positive-matrix": (
        plugin(
            extend=lambda self: setattr(self, "variance", nn.Parameter(torch.ones(4, 8))),
            gain=property(lambda self: self.variance.sqrt()),
        ),
        "float64",
    ),
    "quantised": (with_latent(lambda self, t: t + ((2 * t).round() / 2 - t).detach()), "float64"),
    "zero-gate": (with_gain(lambda: nn.Parameter(torch.zeros(()))), "float64"),
    "unsaved-buffer": (UnsavedBuffer, "float64"),
    "frozen": (with_gain(lambda: nn.Parameter(torch.ones(8), requires_grad=False)), "float64"),
    "normalised-forms": (
        with_latent(lambda self, t: functional.normalize(t, dim=-1), bilinear_forms=with_forms(slice(None))),
        "float64",
    ),
    "casts-in-decode": (
        with_decode(lambda kernel, q, k, v: kernel(q.float(), k, v).to(q.dtype)),
        "float64 with narrower parts",
    ),
    "float32-only": (with_latent(lambda self, t: t.float()), "float32"),
}
