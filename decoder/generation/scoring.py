"""The log-likelihood of given continuations, with each shared prompt computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attention import require
from decoder.generation.prefill import continued
from decoder.generation.prefix_trees import Rows, pad_left, prefix_trees
from decoder.loss import token_scores
from decoder.network import Decoder

# A pass over the prompts and another over the continuations must save at least this share of the tokens.
WORTH_A_CACHE = 0.2


@dataclass(frozen=True)
class Likelihood:
    """Of one continuation.

    Attributes:
        nats: Its loss, summed over its tokens.
        greedy: Whether each of its tokens is the likeliest.
    """

    nats: float
    greedy: bool


def batches_of(prompts: Rows, continuations: Rows, tokens: int) -> Iterator[list[int]]:
    """Batches of indices with about so many tokens, padding included. Equal prompts lie together.

    The longest come first, so that a lack of memory shows at once.
    """
    shortest: dict[tuple[int, ...], int] = {}
    for prompt, more in zip(map(tuple, prompts), continuations, strict=True):
        shortest[prompt] = min(shortest.get(prompt, len(more)), len(more))

    def place(index: int) -> tuple[int, int, tuple[int, ...], int]:
        """Among prompts of one length, those with short continuations come last and share their padding."""
        prompt = tuple(prompts[index])
        return -len(prompt), -shortest[prompt], prompt, -len(continuations[index])

    batch: list[int] = []
    longest = 0
    for index in sorted(range(len(prompts)), key=place):
        length = len(prompts[index]) + len(continuations[index])
        if batch and (len(batch) + 1) * max(longest, length) > tokens:
            yield batch
            batch, longest = [], 0
        batch.append(index)
        longest = max(longest, length)
    if batch:
        yield batch


@torch.no_grad()
def score(decoder: Decoder, prompts: Rows, continuations: Rows) -> list[Likelihood]:
    """Score one batch."""
    require(all(map(len, prompts)), "A prompt needs at least one token.")
    rows = [[*prompt, *more[:-1]] for prompt, more in zip(prompts, continuations, strict=True)]
    device, lengths = decoder.head_weight.device, [len(more) for more in continuations]
    if not any(lengths):
        return [Likelihood(0.0, True)] * len(rows)

    repeated = sum(map(len, prompts)) - sum(map(len, set(map(tuple, prompts))))
    if (trees := prefix_trees(rows, decoder)) is not None:
        hidden = decoder.hidden(trees.ids, trees.positions, mask=trees.mask).flatten(0, 1)
        states = [
            hidden[path[len(prompt) - 1 :]] for path, prompt in zip(trees.token_indices, prompts, strict=True)
        ]
    elif decoder.cache_policy or repeated > WORTH_A_CACHE * sum(map(len, rows)):
        states = list(_after_shared_prompts(decoder, prompts, continuations))
    else:
        hidden = decoder.hidden(_pad_right(rows).to(device))
        states = [row[len(prompt) - 1 :] for row, prompt in zip(hidden, prompts, strict=True)]

    predicting = torch.cat([row[:length] for row, length in zip(states, lengths, strict=True)])
    targets = torch.tensor([token for more in continuations for token in more], device=device)
    losses, likeliest = (
        t.cpu().split(lengths)
        for t in token_scores(predicting, decoder.head_weight, targets, decoder.softcap)
    )
    return [
        Likelihood(float(part.double().sum()), bool(best.all()))
        for part, best in zip(losses, likeliest, strict=True)
    ]


def _after_shared_prompts(decoder: Decoder, prompts: Rows, continuations: Rows) -> Tensor:
    """Each row's states from its prompt's last token on. A prompt's cache is copied for its continuations."""
    device, further = decoder.head_weight.device, _pad_right([more[:-1] for more in continuations])
    numbers = {prompt: number for number, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    rows = torch.tensor([numbers[tuple(prompt)] for prompt in prompts], device=device)
    ids, positions = pad_left(list(numbers))
    if not further.shape[1] and not decoder.cache_policy:
        return decoder.hidden(ids.to(device), positions)[rows, -1:]
    cache = decoder.new_cache(ids.shape[1] + further.shape[1])
    last = decoder.hidden(ids.to(device), positions, cache)[rows, -1:]
    cache.select(rows)
    return torch.cat([last, *continued(decoder, further.to(device), cache)], dim=1)


def _pad_right(rows: Sequence[Sequence[int]]) -> Tensor:
    """No real token sees this padding, so it needs no mask."""
    longest = max(map(len, rows))
    return torch.tensor([[*row, *[0] * (longest - len(row))] for row in rows], dtype=torch.long)
