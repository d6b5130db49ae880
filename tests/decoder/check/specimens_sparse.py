"""Plugins that select their keys, each with a single fault."""

import torch
from torch import nn

from attention import Selection
from attention.variants.gqa import MultiHeadAttention


def selecting(top_k=1000, **members):
    """At this `top_k`, no other check of 48 tokens can see what it selects."""

    class Selecting(MultiHeadAttention):
        def __init__(self, spec):
            super().__init__(spec)
            self.selection = Selection(top_k, block_size=4)
            self.index = nn.Linear(spec.head_dim, spec.head_dim, bias=False)

        def select(self, x, query, pooled, tokens):
            return scores(self.index(query), pooled["k"])

    return type("Selecting", (Selecting,), members)


def scores(query, keys):
    return torch.einsum("bthd,bnhd->bhtn", query, keys)


def pooling(function):
    return selecting(pool=lambda self, blocks: {"k": function(blocks["k"].mean(dim=2))})


def scoring(function):
    return selecting(
        select=lambda self, x, q, pooled, tokens: scores(self.index(function(self, x, q)), pooled["k"])
    )


BROKEN = {
    "pool-of-the-next-block": (pooling(lambda k: k + k.roll(-1, 1)), {"selection"}, "Later tokens"),
    "pool-of-earlier-documents": (
        pooling(lambda k: k + k.cummax(dim=1).values),
        {"selection"},
        "Another document",
    ),
    "score-of-later-queries": (scoring(lambda self, x, q: q + q.roll(-1, 1)), {"selection"}, "Later tokens"),
    "score-of-earlier-documents": (
        scoring(lambda self, x, q: q.cumsum(1)),
        {"selection"},
        "Another document",
    ),
    "indexer-trains-the-attention": (
        scoring(lambda self, x, q: self.split_heads(self.to_value(x))),
        {"indexer"},
        "also trains to_value",
    ),
}
SOUND = {"selecting": (selecting(), "float64"), "selecting-few": (selecting(12), "float64")}
