"""Batched generation with the cache, on token ids."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attention import require
from decoder.generation.prefill import Prefill, prefill
from decoder.generation.stepping import decode_step, runs_static
from decoder.linear import project
from decoder.loss import capped, require_finite
from decoder.network import Decoder

Finished = Callable[[int, list[int]], bool]
"""Given a prompt's index and its new tokens so far, says whether it is done."""


@dataclass(frozen=True)
class Sampling:
    """How the next token is picked.

    Attributes:
        temperature: 0 takes the likeliest token.
        top_k: Draw from this many of the likeliest tokens.
        top_p: Nucleus sampling, applied after `top_k`.
        seed: A prompt's draws depend only on this and on its index, not on the rest of its batch.
        repetition_penalty: Divides a positive logit, and multiplies a negative one, of each token that is
            already in the prompt or the text (Keskar et al., arXiv 1909.05858).
    """

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        penalty = self.repetition_penalty
        require(penalty > 0, f"`repetition_penalty` must be positive, not {penalty}.")
        require(self.temperature >= 0, f"`temperature` must not be negative, and is {self.temperature}.")
        require(self.top_k is None or self.top_k > 0, f"`top_k` must be positive, not {self.top_k}.")
        require(0 < self.top_p <= 1, f"`top_p` must be above 0 and at most 1, not {self.top_p}.")
        require(
            self.temperature or (self.top_k is None and self.top_p == 1),
            "`top_k` and `top_p` need a `temperature` above 0.",
        )

    def penalized(self, logits: Tensor, texts: Iterable[Sequence[int]]) -> Tensor:
        """Given each row's ids so far."""
        if (penalty := self.repetition_penalty) == 1:
            return logits
        ids, logits = [torch.tensor(list(set(text))) for text in texts], logits.float()
        # A short row is filled with one of its own ids, which then gets the same value twice.
        seen = pad_sequence(ids, batch_first=True, padding_value=-1).to(logits.device)
        seen = torch.where(seen < 0, seen[:, :1], seen)
        scores = logits.gather(1, seen)
        return logits.scatter(1, seen, torch.where(scores < 0, scores * penalty, scores / penalty))

    def pick(self, logits: Tensor, draws: Sequence[float]) -> Tensor:
        """Pick ids `[B]` from logits `[B, vocabulary]`, given one uniform random number for each row."""
        if not self.temperature:
            return logits.argmax(dim=-1)
        scores, ids = logits.double().topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        probabilities = ((scores - scores[:, :1]) / self.temperature).softmax(dim=-1)
        before = probabilities.cumsum(dim=-1) - probabilities
        cumulative = (probabilities * (before < self.top_p)).cumsum(dim=-1)
        points = cumulative.new_tensor(draws)[:, None] * cumulative[:, -1:]
        return ids.gather(1, torch.searchsorted(cumulative, points))[:, 0]


GREEDY = Sampling()


def generate_ids(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampling: Sampling = GREEDY,
    finished: Finished | None = None,
    vocabulary: int | None = None,
    indices: Sequence[int] | None = None,
    start: Prefill | None = None,
) -> Iterator[dict[int, int]]:
    """Yield, step by step, the next token of each unfinished prompt, by the prompt's index.

    Args:
        finished: Once it returns true for a prompt, that prompt gets no more tokens.
        vocabulary: Pick only ids below this, where the embedding is padded beyond the tokenizer.
        indices: The prompts to run as this batch. By default all.
        start: The result of `prefill` for that batch, if it has already run.
    """
    require(max_new_tokens >= 0, f"`max_new_tokens` must not be negative, and is {max_new_tokens}.")
    active = list(range(len(prompts)) if indices is None else indices)
    if not active:
        return
    start = start or prefill(decoder, [prompts[index] for index in active], max(max_new_tokens - 1, 0))
    hidden, cache = start.hidden, start.cache
    generators = {index: random.Random(f"{sampling.seed}/{index}") for index in active}
    generated: dict[int, list[int]] = {index: [] for index in active}
    for count in range(1, max_new_tokens + 1):
        # Not around the loop, so that the caller's own code between steps keeps its gradients.
        with torch.no_grad():
            logits = capped(project(hidden, decoder.head_weight[:vocabulary]), decoder.softcap)
        require_finite(logits, logits.dtype)
        logits = sampling.penalized(
            logits, ([*prompts[index], *generated.get(index, ())] for index in active)
        )
        ids = sampling.pick(logits, [generators[index].random() for index in active])
        step = {index: token for index, token in zip(active, ids.tolist(), strict=True) if index in generated}
        for index, token in step.items():
            generated[index].append(token)
            if finished and finished(index, generated[index]):
                del generated[index]
        yield step
        if not generated or count == max_new_tokens:
            return
        # A static step keeps its finished rows, since each batch size would be another graph or kernel.
        if len(generated) < len(active) and not runs_static(decoder, cache):
            kept = cache.compact([row for row, index in enumerate(active) if index in generated])
            ids, active = ids[kept], [active[row] for row in kept]
        hidden = decode_step(decoder, ids, cache)
