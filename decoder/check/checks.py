"""The list of checks: what each one claims, and what to look at when it fails."""

from collections.abc import Callable
from dataclasses import dataclass

from decoder.check import forms, full_context, neighbours, passes, selection, weights
from decoder.check.harness import Harness


@dataclass(frozen=True)
class Check:
    """One claim about an attention.

    Attributes:
        measure: Returns an error to compare with the tolerance, or None if it passes by not raising.
        essential: Whether the later checks are skipped if this one fails.
        tolerance: The largest error that passes.
    """

    measure: Callable[[Harness], float | None]
    claim: str
    advice: str
    essential: bool = False
    tolerance: Callable[[Harness], float] = lambda harness: harness.tolerance

    @property
    def name(self) -> str:
        return self.measure.__name__


def _over_long_sums(harness: Harness) -> float:
    """fp32's rounding grows with the context, as in a cumulative sum."""
    return 10 * harness.tolerance


CHECKS = (
    Check(
        passes.runs,
        "it builds and gives finite logits",
        "`query` gives [B, T, H, Dk], `memory` a dict of [B, T, ...], and `expand` keys and values "
        "[B, S, G, D]. Everything must stay finite with random weights.",
        essential=True,
    ),
    Check(
        passes.repeatable,
        "two passes give the same logits",
        "Look for dropout or noise that ignores `self.training`, and for values that a pass changes.",
        essential=True,
    ),
    Check(
        passes.causal,
        "later tokens change no earlier logit",
        "Look for a mean, norm, reshape or convolution over time (axis 1), in training mode too. "
        "A `score_mod` may read no token after its query.",
    ),
    Check(
        neighbours.lookback,
        "`lookback` covers what is shifted",
        "A cached step sees only `lookback` earlier tokens. A ShortConv of size n needs n - 1, and shifts "
        "that follow each other add up.",
    ),
    Check(
        neighbours.decay,
        "`log_decay` is at most 0",
        "It is the logarithm of the share of the state that is kept. Use logsigmoid, or minus a softplus.",
    ),
    Check(
        neighbours.chunk,
        "`chunk` equals `step`, token by token",
        "Both the heads and the last state must agree, from any state. Without `chunk`, the loop is correct.",
    ),
    Check(
        passes.decode,
        "`decode` equals `attend`, which training uses",
        "A mechanism belongs in `attend`, or in `weigh` if it replaces the softmax. `decode` is only a "
        "faster way to the same result, for one query and for several. Without it, the default is correct.",
    ),
    Check(
        passes.steps,
        "token by token equals one pass",
        "A token's query and memory may depend on that token only, and on `lookback` earlier ones through "
        "`tokens.shift`. Take positions from `tokens`, not from a tensor's length.",
    ),
    Check(
        passes.chunks,
        "chunks against a cache equal one pass",
        "Several queries may come against a longer memory: neither T = 1 nor T = S need hold.",
    ),
    Check(
        passes.window,
        "a window's cache equals one pass",
        "A window's cache drops old tokens, so an index into the memory is not a position. Use `tokens`, "
        "and attend through `kernel`. A `score_mod` may use differences of indices and of running sums only.",
    ),
    Check(
        passes.any_order,
        "the order of the cached tokens does not matter",
        "With `keys_in_any_order`, the newest token may stand anywhere in the memory, among hidden entries "
        "of zeros. Read no neighbour and no index, or leave that attribute out.",
    ),
    Check(
        passes.state,
        "`memory` is all that a step needs",
        "Something about earlier tokens is kept on the module. Return it from `memory`, where it is counted.",
    ),
    Check(
        passes.packed,
        "packed documents equal separate ones",
        "Positions start again in each document and differ by row: use `tokens.positions`. Nothing may mix "
        "tokens or rows outside the kernel.",
    ),
    Check(
        passes.padded,
        "padded rows equal separate ones",
        "Only `kernel` hides the padding, so attend through it, and take each row's positions from `tokens`.",
    ),
    Check(
        selection.selection,
        "a selection depends only on the earlier tokens of its document",
        "`pool` takes each block by itself, and `select` each pair of a query and a block. Look for a mean, "
        "norm or convolution over the blocks or the queries, and for an index that stands for a position.",
    ),
    Check(
        selection.indexer,
        "the indexer's loss trains only the indexer",
        "Detach whatever the scores take from a module that the attention's output depends on too.",
    ),
    Check(
        weights.kernels,
        "the fast kernels equal the eager one",
        "The kernel's result may have any strides and is kept for the backward pass: do not `view` it or "
        "change it in place.",
    ),
    Check(
        weights.gradients,
        "every parameter gets a gradient",
        "Look for an unused module, `detach`, rounding, or a root or logarithm of zero. If `output` does not "
        "use `self.out`, delete it.",
    ),
    Check(
        weights.learning,
        "it also does so from the initial weights",
        "Two factors that both start at zero stay there. Draw one of them at random.",
    ),
    Check(
        weights.seeding,
        "one seed sets every initial weight",
        "Give a value to all of what `torch.empty` makes: only a whole matrix may be left to the shared "
        "rule. In `initialize`, draw from `generator` only.",
    ),
    Check(
        weights.checkpoint,
        "saving and loading changes no logit",
        "Whatever is learned must be a parameter or a persistent buffer, and modules in a list "
        "need `nn.ModuleList`. Keep no product of weights between passes. Arguments must be plain data.",
    ),
    Check(
        forms.forms,
        "`bilinear_forms` gives the logits",
        "x W_Q[h] . y W_K[h] must be head h's logit without norms, biases and RoPE. Look at the order of "
        "the heads, or return None.",
    ),
    Check(
        full_context.long_causal,
        "at the full context, later tokens change no earlier logit",
        "Look for a mean, norm, reshape or convolution over time (axis 1), in training mode too. A summary "
        "of a block may reach only the queries from the block's last token on. A `score_mod` may read no "
        "token after its query.",
    ),
    Check(
        full_context.documents,
        "a packed document changes no logit of the next",
        "Only `kernel` keeps documents apart. Whatever else mixes tokens must stop where `tokens.positions` "
        "starts again, as `tokens.shift` and ShortConv do. A `score_mod` may use differences of sums.",
        tolerance=_over_long_sums,
    ),
    Check(
        full_context.rows,
        "a row of the batch changes no logit of another",
        "Look for a mean, norm or reshape over the batch (axis 0), in training mode too. A `score_mod` must "
        "index what it reads with its `batch`.",
    ),
    Check(
        full_context.long_steps,
        "at the full context, decoding equals one pass",
        "A token's query and memory may depend on that token only, and on `lookback` earlier ones through "
        "`tokens.shift`. A window's cache drops old tokens: take positions from `tokens`.",
        tolerance=_over_long_sums,
    ),
    Check(
        full_context.precision,
        "at the full context, 16 bits stay close to fp32",
        "Queries, keys, values and the memory are rounded to 16 bits, so a position or a running sum in them "
        "loses its small differences. Keep such values small, take a running sum in `score_mod` and in fp32, "
        "or set `trainer.precision=32`.",
        tolerance=lambda harness: 0.03,
    ),
)
