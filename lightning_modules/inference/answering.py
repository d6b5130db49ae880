"""Lets a decoder answer questions, and scores its predictions."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from datamodules import Tokenizer
from datamodules.qa import Rule
from datamodules.qa.prompts import Prompt
from datamodules.qa.scoring import METRICS
from decoder import Decoder
from lightning_modules.distributed.ranks import all_gather_objects
from lightning_modules.inference.completion import Completion, complete
from lightning_modules.reporting.metrics import AnswerScores

BREAKDOWNS = ("relation", "popularity", "type")
_THOUGHT_START = r"(?:<(?:think|thinking|thought)>|\[THINK\])"
_THOUGHT_END = re.compile(r"</(?:think|thinking|thought)>|\[/THINK\]")
_FIRST_LINE = re.compile(r"(?:\s*\n)?([^\n]*)")


@dataclass(frozen=True)
class Answer:
    """A model's prediction, and its loss on the first gold answer.

    Attributes:
        prediction: The first line that is not blank, after any thought, and stripped.
        cut_off: It ran into the token limit.
        nats: The negative log-likelihood, summed over the gold answer's tokens.
        unfinished_thought: The text ended inside a thought, so the prediction is empty.
    """

    prediction: str
    cut_off: bool
    nats: float
    unfinished_thought: bool = False


def find_answer(prompt: Prompt, text: str) -> tuple[int, int] | None:
    """The span of the first line that is not blank, after any thought. None if the thought has not ended."""
    opened = re.search(rf"{_THOUGHT_START}\s*$", prompt.text[-32:])
    thinks, end = opened or re.match(rf"\s*{_THOUGHT_START}", text), _THOUGHT_END.search(text)
    if thinks and not end:
        return None
    # A model may also close a thought that it never opened.
    start = end.end() if end and (thinks or "\n" not in text[: end.start()].lstrip()) else 0
    line = _FIRST_LINE.match(text, start)
    assert line is not None
    return line.span(1)


def is_answered(prompt: Prompt, text: str) -> bool:
    """Whether a newline has closed the answer."""
    span = find_answer(prompt, text)
    return span is not None and span[1] < len(text)


def write_answers(
    decoder: Decoder,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    batch_size: int | None = None,
    scored: bool = False,
) -> list[Completion]:
    """Decode greedily to the end of the answer's line, by default in one batch."""
    return complete(
        decoder,
        tokenizer,
        [prompt.ids for prompt in prompts],
        max_new_tokens,
        batch_size=batch_size or max(len(prompts), 1),
        scored=[prompt.answer for prompt in prompts] if scored else None,
        until=lambda index, text: is_answered(prompts[index], text),
    )


def answer(
    decoder: Decoder,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    batch_size: int | None = None,
) -> list[Answer]:
    """The predictions in what `write_answers` writes."""
    written, answers = write_answers(decoder, tokenizer, prompts, max_new_tokens, batch_size, scored=True), []
    for prompt, one in zip(prompts, written, strict=True):
        span = find_answer(prompt, one.text)
        prediction = one.text[slice(*span)].strip() if span else ""
        answers.append(Answer(prediction, not one.stopped, one.nats, unfinished_thought=span is None))
    return answers


@dataclass(frozen=True)
class ScoredAnswers:
    """The answers to a set's prompts, in the set's order.

    Attributes:
        trained_on: The hashes of the questions that the model was fine-tuned on.
    """

    prompts: Sequence[Prompt]
    answers: Sequence[Answer]
    rule: Rule
    trained_on: Collection[int] = ()

    @classmethod
    def of_all_ranks(
        cls, prompts: Sequence[Prompt], ours: Mapping[int, Answer], rule: Rule, trained_on: Collection[int]
    ) -> "ScoredAnswers":
        """From each rank's answers, by their prompts' indices. Every rank must call this."""
        answers = dict(sorted(pair for part in all_gather_objects(ours) for pair in part.items()))
        return cls([prompts[index] for index in answers], list(answers.values()), rule, trained_on)

    @property
    def labelled(self) -> bool:
        return bool(self.prompts[0].example.answers)

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """The lines of `predictions.jsonl`."""
        return list(map(self._row, self.prompts, self.answers))

    def _row(self, prompt: Prompt, found: Answer) -> dict[str, Any]:
        example = prompt.example
        row: dict[str, Any] = {"id": example.id, "question": example.question}
        row |= {"prediction": found.prediction, "answers": list(example.answers)}
        if self.labelled:
            row |= self.rule.score(found.prediction, example.answers)
            row |= {"answer_nats": found.nats, "answer_tokens": len(prompt.answer)}
        return row | {
            "shortened": prompt.shortened,
            "cut_off": found.cut_off,
            "trained_on": example.digest in self.trained_on,
            "metadata": dict(example.metadata),
        }

    def summary(self) -> dict[str, Any]:
        """The scores with their intervals, of all questions and of each group that the metadata gives.

        Questions that the model was trained on are in no score.
        """
        rows = self.rows
        summary: dict[str, Any] = {"examples": len(rows), "scored": self.labelled}
        summary["cut_off"] = sum(row["cut_off"] for row in rows)
        summary["empty"] = sum(not one.prediction for one in self.answers)
        summary["unfinished_thoughts"] = sum(one.unfinished_thought for one in self.answers)
        if not self.labelled:
            return summary
        unseen = [row for row in rows if not row["trained_on"]]
        summary |= _scores(unseen) | {
            "trained_on": len(rows) - len(unseen),
            "unofficial": self.rule.unofficial,
        }
        for name in BREAKDOWNS:
            if groups := _grouped(unseen, name):
                summary[f"by_{name}"] = {label: _scores(members) for label, members in groups.items()}
        return summary


def _scores(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    if not rows:
        names = (*METRICS, "answer_ppl")
        return (
            {"examples": 0}
            | dict.fromkeys(names, math.nan)
            | {f"{name}_ci95": [math.nan] * 2 for name in names}
        )
    # Every rank already holds every answer.
    metric = AnswerScores(sync_on_compute=False)
    metric.update(
        torch.tensor([[row[key] for key in AnswerScores.COLUMNS] for row in rows], dtype=torch.float64)
    )
    return {"examples": len(rows)} | {name: value.tolist() for name, value in metric.compute().items()}


def _grouped(rows: Sequence[dict[str, Any]], name: str) -> dict[str, list[dict[str, Any]]]:
    """The rows that have this metadata, by its value in rising order. Popularity goes by powers of ten."""
    known = [row for row in rows if row["metadata"].get(name) is not None]
    groups = defaultdict(list)
    for row in sorted(known, key=lambda row: row["metadata"][name]):
        value = row["metadata"][name]
        groups[_decade(value) if name == "popularity" else str(value)].append(row)
    return groups


def _decade(views: float) -> str:
    power = int(math.log10(max(views, 1)))
    return f"{10**power if power else 0}-{10 ** (power + 1) - 1}"
