"""Plugins that look back, change their logits or recur: sound ones, and ones with a single fault."""

import torch
from torch import nn
from torch.nn import functional

from attention import Recurrent, Scan, ShortConv
from attention.variants.gqa import MultiHeadAttention


def convolved(lookback, sizes=(4,)):
    class Convolved(MultiHeadAttention):
        def __init__(self, spec):
            super().__init__(spec)
            self.lookback = lookback
            self.convs = nn.ModuleList(ShortConv(spec.width, size) for size in sizes)

        def memory(self, x, tokens):
            for conv in self.convs:
                x = x + conv(x, tokens)
            return super().memory(x, tokens)

    return Convolved


def biased(bias):
    """`bias(c, batch, head, query, key)`, where c is the running sum of a projection."""

    class Biased(MultiHeadAttention):
        def __init__(self, spec):
            super().__init__(spec)
            self.to_bias = nn.Linear(spec.width, spec.heads, bias=False)

        def memory(self, x, tokens):
            return super().memory(x, tokens) | {"bias": self.to_bias(x)}

        def score_mod(self, memory, tokens):
            c = memory["bias"].to(torch.promote_types(memory["bias"].dtype, torch.float32)).cumsum(1)
            return lambda score, *indices: score + bias(c, *indices)

    return Biased


def recurrent(**entries):
    """Each entry maps a projection `[B, T, H]` to a further tensor of the memory."""

    class Linear(Recurrent):
        def __init__(self, spec):
            super().__init__(spec)
            self.project = nn.Linear(spec.width, 3 * spec.width, bias=False)
            self.to_gate = nn.Linear(spec.width, spec.heads, bias=False)

        def query(self, x, tokens):
            return self.split_heads(self.project(x).chunk(3, dim=-1)[0])

        def memory(self, x, tokens):
            _, k, v = map(self.split_heads, self.project(x).chunk(3, dim=-1))
            return {"k": k, "v": v} | {name: make(self.to_gate(x)) for name, make in entries.items()}

    return Linear


CACHED = {"steps", "chunks", "window", "long_steps"}


def scanning(**members):
    class Averaging(Scan):
        def __init__(self, spec):
            super().__init__(spec)
            self.to_query, self.to_value = (
                nn.Linear(spec.width, spec.width),
                nn.Linear(spec.width, spec.width),
            )

        def query(self, x, tokens):
            return self.split_heads(self.to_query(x))

        def memory(self, x, tokens):
            return {"v": self.split_heads(self.to_value(x))}

        def start(self, rows):
            return {"sum": self.out.weight.new_zeros(rows, self.spec.heads, self.spec.head_dim)}

        def step(self, state, query, memory):
            return summing(state["sum"] + memory["v"], query)

    return type("Averaging", (Averaging,), members)


def summing(total, query):
    return query * total.tanh(), {"sum": total}


def in_one_go(last):
    def chunk(self, state, query, memory):
        totals = state["sum"][:, None] + memory["v"].cumsum(dim=1)
        return query * totals.tanh(), {"sum": totals[:, last]}

    return scanning(chunk=chunk)


BROKEN = {
    "chunk-with-another-last-state": (in_one_go(0), {"chunk", "kernels", "long_steps"}, "the last state"),
    "state-that-grows": (
        scanning(step=lambda self, state, q, memory: (q, {"sum": torch.cat([state["sum"], memory["v"]], 1)})),
        {"runs"},
        "changed the state's shape",
    ),
    "step-that-mixes-rows": (
        scanning(step=lambda self, state, q, memory: summing(state["sum"] + memory["v"].mean(0), q)),
        {"rows", "packed", "padded"},
        "over the batch",
    ),
    "no-lookback": (convolved(0), {"lookback", *CACHED}, "is 0, but `query` or `memory` reads 3 tokens back"),
    "short-lookback": (convolved(2), {"lookback", *CACHED}, "reads 3 tokens back"),
    "lookbacks-add-up": (convolved(3, (4, 3)), {"lookback", *CACHED}, "reads 5 tokens back"),
    # Longer than the rows of the short checks.
    "long-lookback": (convolved(20, (30,)), {"lookback", "long_steps"}, "reads 29 tokens back"),
    "bias-from-the-future": (
        biased(lambda c, b, h, q, k: c[b, (q + 1).clamp(max=c.shape[1] - 1), h].sub(c[b, k, h]).tanh()),
        {"causal", "long_causal", "packed", *CACHED},
        "may read no token after its query",
    ),
    "bias-from-another-row": (
        biased(lambda c, b, h, q, k: c[0, q, h] - c[0, k, h]),
        {"rows", "packed", "padded"},
        "with its `batch`",
    ),
    "absolute-running-sum": (
        biased(lambda c, b, h, q, k: c[b, k, h].tanh()),
        {"window", "packed", "padded", "documents"},
        "differences of",
    ),
    "positive-log-decay": (recurrent(log_decay=lambda t: 0.1 * t.sigmoid()), {"decay"}, "grow without bound"),
    "sometimes-positive": (recurrent(log_decay=lambda t: 0.1 * t - 1), {"decay"}, "logsigmoid"),
    "misspelt-entry": (recurrent(decay=functional.logsigmoid), {"runs"}, "This one has k, v, decay"),
    "decay-for-the-batch": (
        recurrent(log_decay=lambda t: functional.logsigmoid(t[..., :2])),
        {"runs"},
        "should be [B, T, H] or [B, T, H, Dk]",
    ),
}

SOUND = {
    "scanning": (in_one_go(-1), "float64"),
    "convolved": (convolved(5, (4, 3)), "float64"),
    "generous-lookback": (convolved(100), "float64"),
    "biased": (biased(lambda c, b, h, q, k: (c[b, q, h] - c[b, k, h]).tanh()), "float64"),
    "decaying": (recurrent(log_decay=functional.logsigmoid), "float64"),
}
