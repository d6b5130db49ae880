"""Generation on text: prompts in, continuations out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from attention import require
from datamodules import Tokenizer
from decoder import Decoder
from decoder.generation.decoding import GREEDY, Sampling, generate_ids
from decoder.generation.prefill import prefill

Until = Callable[[int, str], bool]
"""Given a prompt's index and its new text so far, says whether that is complete."""


@dataclass
class Completion:
    """A prompt and what the model has added to it.

    Attributes:
        prompt: The prompt's ids.
        ids: The new ids, with the one that ended the text.
        text: The new text, up to an end token or a stop string.
        stopped: Whether one of those ended it, rather than the token limit.
        nats: The loss of the continuation that was given to be scored, summed over its tokens.
    """

    prompt: list[int]
    ids: list[int] = field(default_factory=list)
    text: str = ""
    stopped: bool = False
    nats: float = 0.0

    def advance(self, ids: list[int], tokenizer: Tokenizer, stop: Sequence[str]) -> bool:
        """Take in the ids so far, and say whether the text has ended."""
        self.ids = list(ids)
        if ids[-1] in tokenizer.stop_ids:
            self.stopped = True
            return True
        self.text = tokenizer.decode_after(self.prompt, ids)
        if ends := [self.text.index(string) for string in stop if string in self.text]:
            self.text, self.stopped = self.text[: min(ends)], True
        return self.stopped


def encode_prompt(tokenizer: Tokenizer, text: str, chat: bool = False, thinking: bool = False) -> list[int]:
    """The ids of a prompt as the model expects it: after its opening token, or as a user's turn."""
    if chat:
        return tokenizer.encode(tokenizer.chat([{"role": "user", "content": text}], thinking=thinking))
    return [*tokenizer.prefix_ids, *tokenizer.encode(text)] or [tokenizer.eos_id]


def complete(
    decoder: Decoder,
    tokenizer: Tokenizer,
    prompts: Sequence[str | Sequence[int]],
    max_new_tokens: int = 64,
    sampling: Sampling = GREEDY,
    stop: Sequence[str] = (),
    batch_size: int = 32,
    scored: Sequence[Sequence[int]] | None = None,
    until: Until | None = None,
    unseen: int = 0,
) -> list[Completion]:
    """Continue prompts, given as text or ids, in batches of similar length. The result is in their order.

    `scored` gives a continuation of each prompt as ids. Its loss is returned in `Completion.nats`.
    `until` can end a continuation where no stop string would. `unseen` is that of `prefill`.
    """
    require(not isinstance(prompts, str), "`prompts` is a list. Put a single prompt in brackets.")
    require(batch_size > 0, f"`batch_size` must be positive, not {batch_size}.")
    completions = [
        Completion(encode_prompt(tokenizer, p) if isinstance(p, str) else list(p)) for p in prompts
    ]
    ids = [completion.prompt for completion in completions]
    limits = _limits(tokenizer, completions, stop, until)
    order = sorted(range(len(ids)), key=lambda index: (len(ids[index]), ids[index]))
    for first in range(0, len(order), batch_size):
        batch = order[first : first + batch_size]
        given = scored and [scored[index] for index in batch]
        start = prefill(decoder, [ids[index] for index in batch], max(max_new_tokens - 1, 0), given, unseen)
        for index, nats in zip(batch, start.nats, strict=True):
            completions[index].nats = nats
        for _ in generate_ids(decoder, ids, max_new_tokens, sampling, indices=batch, start=start, **limits):
            pass
    return completions


def stream(
    decoder: Decoder,
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    max_new_tokens: int = 64,
    sampling: Sampling = GREEDY,
    stop: Sequence[str] = (),
) -> Iterator[str]:
    """The text that `complete` gives, in pieces as they become certain."""
    completion, shown = Completion(list(prompt)), 0
    limits = _limits(tokenizer, [completion], stop)
    for _ in generate_ids(decoder, [completion.prompt], max_new_tokens, sampling, **limits):
        # Hold back half a character, and what may be the start of a stop string.
        text = completion.text.rstrip("\N{REPLACEMENT CHARACTER}")
        held = max((n for string in stop for n in range(len(string)) if text.endswith(string[:n])), default=0)
        if (certain := len(text) - held) > shown:
            yield text[shown:certain]
            shown = certain
    yield completion.text[shown:]


def _limits(
    tokenizer: Tokenizer, completions: list[Completion], stop: Sequence[str], until: Until | None = None
) -> dict[str, Any]:
    """The arguments of `generate_ids` that keep it to the tokenizer's ids, and end each completion."""
    require(not isinstance(stop, str) and all(stop), "`stop` is a list of strings, none of them empty.")

    def finished(index: int, ids: list[int]) -> bool:
        completion = completions[index]
        if not completion.advance(ids, tokenizer, stop) and until:
            completion.stopped = until(index, completion.text)
        return completion.stopped

    return {"vocabulary": len(tokenizer), "finished": finished}
