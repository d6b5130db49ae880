"""Needle in a haystack, after RULER's tasks (Hsieh et al., arXiv 2404.06654), in attnlab's own words.

Filler hides a sentence that gives a key a number. The model then continues the same sentence, and is right
if the number is in what it writes. With several needles, the others have other keys.
"""

import math
import random
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, groupby, islice
from statistics import fmean
from typing import Any

from attention import require
from datamodules import Tokenizer
from datamodules.cache import digest
from datamodules.progress import progress
from datamodules.tokenizer.escaping import encode_continuation
from decoder.generation.scoring import batches_of
from lightning_modules.inference.completion import complete, encode_prompt
from studies.evaluation.settings import NEEDLES, Evaluation
from studies.evaluation.task import LoadedModel, Score, TaskResult
from studies.statistics import mean_interval, share_interval

FILLER = (
    "The river is wide.",
    "The hill is steep.",
    "The road goes on.",
    "The day is long.",
    "The wind is low.",
)
NEEDLE = "The secret number of the {key} is {number}."
QUESTION = "\nWhat is the secret number of the {key}? The secret number of the {key} is"
ADJECTIVES = ("amber", "brave", "copper", "dusty", "eager", "frozen", "gentle", "hollow", "idle", "jolly")
NOUNS = ("anchor", "badger", "candle", "falcon", "garden", "harbour", "lantern", "meadow", "otter", "violin")
DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
TRIALS = 20
# Room for seven digits, even as a token each, and a few words.
NEW_TOKENS = 12


@dataclass(frozen=True)
class Haystack:
    """One prompt, which with the answer has at most `length` tokens. `depth` is where its needle lies."""

    length: int
    depth: float
    number: str
    text: str


@dataclass(frozen=True)
class Needles:
    """`questions` has the tokens of each prompt's question, if a cache policy is not to see those, else 0."""

    task: str
    haystacks: list[Haystack]
    prompts: list[list[int]]
    questions: list[int]

    @classmethod
    def of(
        cls, task: str, tokenizers: Sequence[Tokenizer], trained_context: int, settings: Evaluation
    ) -> list["Needles"]:
        """The same prompts for each tokenizer: at an eighth, a quarter, a half and all of the context."""
        context, trials = settings.long_context(trained_context), settings.limit or TRIALS
        haystacks: list[Haystack] = []
        for length in (context // 8, context // 4, context // 2, context):
            numbers = progress(f"Hiding needles in {length:,} tokens", range(trials), unit="needle")
            made = [_haystack(tokenizers, NEEDLES[task], length, trial) for trial in numbers]
            haystacks += filter(None, made) if all(made) else []
        require(haystacks, f"The task {task} does not fit {context} tokens. Raise `context`.")
        found = []
        for tokenizer in tokenizers:
            prompts = [encode_prompt(tokenizer, stack.text) for stack in haystacks]
            hidden = [stack.text[stack.text.rindex("\n") :] * settings.hide_question for stack in haystacks]
            found.append(
                cls(task, haystacks, prompts, [len(encode_continuation(one, tokenizer)) for one in hidden])
            )
        return found

    def __call__(self, model: LoadedModel) -> list[TaskResult]:
        def write(batch: Sequence[int]) -> list[tuple[str, float]]:
            asked, golds = ([rows[index] for index in batch] for rows in (self.prompts, answers))
            options: dict[str, Any] = {
                "batch_size": len(batch),
                "scored": golds,
                "unseen": self.questions[batch[0]],
            }
            written = complete(model.decoder, model.tokenizer, asked, NEW_TOKENS, **options)
            return [(one.text, -one.nats / len(gold)) for one, gold in zip(written, golds, strict=True)]

        answers = [encode_continuation(f" {one.number}", model.tokenizer) for one in self.haystacks]
        batches = (
            [index for index in batch if self.questions[index] == size]
            for batch in batches_of(self.prompts, [()] * len(self.prompts), model.batch_tokens)
            for size in sorted({self.questions[index] for index in batch})
        )
        samples: list[dict[str, Any]] = [
            {"length": one.length, "depth": one.depth, "prompt_tokens": len(ids), "number": one.number}
            | {"prediction": text, "correct": one.number in text, "log_probability": likelihood}
            for one, ids, (text, likelihood) in zip(
                self.haystacks, self.prompts, model.in_batches(self.task, batches, write), strict=True
            )
        ]
        lengths = []
        for length, rows in groupby(samples, lambda row: row["length"]):
            right = [bool(row["correct"]) for row in rows]
            lengths.append(
                {"length": length, "accuracy": sum(right) / len(right), "ci95": share_interval(right)}
            )
        right = [bool(row["correct"]) for row in samples]
        score = Score(
            "accuracy", sum(right) / len(right), share_interval(right), True, terms=list(map(float, right))
        )
        each = [float(row["log_probability"]) for row in samples]
        likely = Score("log_probability", fmean(each), mean_interval(each, (-math.inf, 0)), True, True, each)
        stacks = [(one.length, one.depth, one.number) for one in self.haystacks]
        posed = digest([self.task, stacks, *["question hidden"] * any(self.questions)])
        details = {"trained_context": model.context, "lengths": lengths}
        return [
            TaskResult(
                self.task, len(samples), posed, self.haystacks[-1].length, [score, likely], details, samples
            )
        ]


def _haystack(tokenizers: Sequence[Tokenizer], needles: int, length: int, trial: int) -> Haystack | None:
    """The keys and numbers depend on the trial and the length, so every model gets the same."""
    generator, depth = random.Random(f"{needles} {length} {trial}"), DEPTHS[trial % len(DEPTHS)]
    keys = [
        " ".join(words)
        for words in zip(*(generator.sample(part, needles) for part in (ADJECTIVES, NOUNS)), strict=True)
    ]
    numbers = [str(number) for number in generator.sample(range(10**6, 10**7), needles)]
    depths = [depth, *(generator.random() for _ in keys[1:])]

    def prompt(sentences: int) -> str:
        parts = list(islice(cycle(FILLER), sentences))
        # The deepest first, so that each insertion leaves the places of the others as they are.
        for share, key, number in sorted(zip(depths, keys, numbers, strict=True), reverse=True):
            parts.insert(round(share * sentences), NEEDLE.format(key=key, number=number))
        return " ".join(parts) + QUESTION.format(key=keys[0])

    def size(sentences: int) -> int:
        return max(len(encode_prompt(tokenizer, prompt(sentences))) for tokenizer in tokenizers)

    # A sentence has at least four tokens.
    fitting = bisect_right(range(length // 4 + 1), length - NEW_TOKENS, key=size) - 1
    return None if fitting < 0 else Haystack(length, depth, numbers[0], prompt(fitting))
