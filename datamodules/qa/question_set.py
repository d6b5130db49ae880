"""The DataModule that every QA set shares."""

from functools import cached_property
from typing import Any, ClassVar

from lightning.pytorch import LightningDataModule

from datamodules.batching import BatchLayout, EvaluationLoader, TrainingLoader, global_seed
from datamodules.cache import digest
from datamodules.corpus.datamodule import DEFAULT_VOCABULARY
from datamodules.errors import DataError, check_settings
from datamodules.io.records import listed
from datamodules.qa.batches import PromptRows, QuestionBatch
from datamodules.qa.example import Example
from datamodules.qa.prompts import Prompt, Prompter, end_of_turn, parse_template
from datamodules.qa.scoring import RULES, Rule
from datamodules.qa.sources import find_questions
from datamodules.qa.splits import Splits
from datamodules.roles import Input
from datamodules.tokenizer.tokenizer import Tokenizer

DEFAULT_CONTEXT = 512


class QuestionSet(LightningDataModule):
    """Questions with gold answers, as prompts.

    Args:
        source: The questions to score: a JSON, JSONL, TSV, CSV or Parquet file, a folder, or a hub id.
            By default, the set on the hub.
        train: The questions to fine-tune on and take shots from. By default the source's training split,
            and where it has none, all but a held-out part of it.
        split: What `test` and `predict` run on: `train`, `validation`, or another split of the source.
            By default a whole file, or the set's labelled evaluation split.
        subset: The configuration of a hub data set.
        limit: Use a seeded sample of this many questions from each split that is read.
        seed: Picks the sample, the held-out part and the shots.
        holdout: The share of the training questions to validate on, where there is no validation split.
        template: The prompt, with {question} and perhaps {context}. By default "Q: {question}\\nA:", and
            in a chat the bare question. In a template of one line, \\n is a line break, except in \\nabla
            and other LaTeX commands.
        chat: Use the model's chat template. By default, instruct models do.
        shots: Solved training questions before each prompt.
        paragraphs: Show each question's context. By default where there is one, but not for HotpotQA.
        context: The most tokens of a prompt and its answer. By default the model's.
        batch_size: Questions in a step, over all devices and accumulated batches.
        tokenizer: For training from scratch: a hub id, a folder or a tokenizer.json. By default a byte-level
            BPE is trained on the training questions.
        encoding: The encoding of files that are not Unicode, such as cp1252.
        answer_column: The column of the gold answers. By default `answer`, or another usual name.
        thinking: In a chat, let a reasoning model think before it answers. By default it does not.

    Attributes:
        reserve: Tokens that an evaluation's prompts leave free for the answer.
    """

    name: str = "questions"
    hub_id: ClassVar[str | None] = None
    hub_subset: ClassVar[str | None] = None
    closed_book: ClassVar[bool] = False

    def __init__(
        self,
        source: Input[str | None] = None,
        train: Input[str | None] = None,
        split: str | None = None,
        subset: str | None = None,
        limit: int | None = None,
        seed: int = 0,
        holdout: float = 0.05,
        template: str | None = None,
        chat: bool | None = None,
        shots: int = 0,
        paragraphs: bool | None = None,
        context: int | None = None,
        batch_size: int = 32,
        tokenizer: Input[str | None] = None,
        encoding: str | None = None,
        answer_column: str | None = None,
        thinking: bool | None = None,
    ) -> None:
        super().__init__()
        self.source, self.train, self.split, self.subset = source, train, split, subset
        self.limit, self.seed, self.holdout, self.encoding = limit, seed, holdout, encoding
        self.chat, self.shots, self.answer_column, self.thinking = chat, shots, answer_column, thinking
        self.template = None if template is None else parse_template(template)
        self.paragraphs = True if paragraphs is None and "{context}" in (template or "") else paragraphs
        self.context, self._context_given = (
            DEFAULT_CONTEXT if context is None else context,
            context is not None,
        )
        self.batch_size, self.reserve = batch_size, 0
        check_settings(self, ("limit", "context", "batch_size"), not_negative="shots", encoding=encoding)
        self._tokenizer = None if tokenizer is None else Tokenizer.load(tokenizer)
        self._prompts: dict[str | None, list[Prompt]] = {}
        self._training: list[Prompt] = []
        self._skipped = 0

    @property
    def rule(self) -> Rule:
        return RULES[self.name]

    @cached_property
    def splits(self) -> Splits:
        if (name := self.source or self.hub_id) is None:
            raise DataError("Name a file of questions with `data.source`.")
        reading = self.encoding, self.answer_column
        source = find_questions(name, "data.source", self.subset or self.hub_subset, *reading)
        train = (
            None if self.train is None else find_questions(self.train, "data.train", self.subset, *reading)
        )
        return Splits(source, train, self.limit, self.holdout, self.shots, self.seed)

    def examples(self, split: str | None = None) -> list[Example]:
        """A split's questions, in the source's order. By default, those that `test` scores."""
        return self.splits.examples(split or self.split)

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._prompts, self._training = tokenizer, {}, []

    def fit_to(self, context: int | None, reserve: int) -> None:
        """Take a model's context, unless one was given, and leave room for its answers."""
        self.context = self.context if self._context_given or context is None else context
        self.reserve, self._prompts, self._training = reserve, {}, []

    def vocabulary(self) -> int:
        return DEFAULT_VOCABULARY if self._tokenizer is None else len(self._tokenizer)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            texts = (f"Q: {one.question}\nA: {' '.join(one.answers[:1])}\n" for one in self.examples("train"))
            self._tokenizer = Tokenizer.train(texts, DEFAULT_VOCABULARY)
        return self._tokenizer

    def setup(self, stage: str = "predict") -> None:
        """Reads the questions and writes their prompts. Every stage but `predict` needs gold answers."""
        BatchLayout.of(self.trainer, self.batch_size)  # Refuses an impossible batch before any long work.
        if stage == "fit" and self.thinking:
            raise DataError("The golds hold no thoughts to learn. Leave `data.thinking` out of a fit.")
        prompts = self.prompts("validation" if stage in ("fit", "validate") else None)
        if stage != "predict" and not prompts[0].example.answers:
            source = self.splits.source
            split = self.split if self.split in source.splits else self.splits.usual_name
            columns = next(record.values for record in source.records(str(split)) if record.values)
            raise DataError(
                f"{source.name} has no answers to learn or score. Its columns are {listed(columns)}. "
                "Name the one with the gold answers in `data.answer_column`, or use `predict`."
            )
        if stage == "fit":
            self.training_prompts()

    def prompts(self, split: str | None = None) -> list[Prompt]:
        """One for each of `examples(split)`, with room for `reserve` more tokens."""
        if split not in self._prompts:
            prompter = self._prompter(examples := self.examples(split))
            prompts = [prompter.encode(example, self.context, self.reserve) for example in examples]
            if None in prompts:
                raise DataError(
                    f"{self.reserve} new tokens leave no room for a prompt in a context of {self.context}. "
                    "Lower `model.max_new_tokens`, or raise `data.context`."
                )
            self._prompts[split] = [prompt for prompt in prompts if prompt]
        return self._prompts[split]

    def training_prompts(self) -> list[Prompt]:
        """Each with room for its whole answer. Those whose answer alone is too long are counted."""
        if not self._training:
            prompter = self._prompter(examples := self.examples("train"))
            if not examples[0].answers:
                raise DataError("The training questions have no answers. Check `data.train`.")
            self._training = [one for example in examples if (one := prompter.encode(example, self.context))]
            self._skipped = len(examples) - len(self._training)
            if not self._training:
                raise DataError(
                    f"Nothing is left to learn: no answer fits {self.context} tokens. Raise `data.context`."
                )
        return self._training

    def summary(self) -> dict[str, Any]:
        """What was read, left out and shortened, and the first prompt."""
        prompts = [prompt for split in self._prompts.values() for prompt in split]
        summary = {"set": self.name, "source": self.splits.source.name, **self.splits.counts}
        summary["split"] = self.split or self.splits.usual_name if None in self._prompts else "validation"
        summary |= {"shortened": sum(one.shortened for one in prompts), "first_prompt": prompts[0].text}
        scored = [one.example for one in self._prompts.get(None) or self._prompts.get("validation", prompts)]
        texts = sorted((one.question, one.answers, one.context or "", one.prompt or "") for one in scored)
        summary["validation_digest"] = digest(texts)
        if self._training:
            shortened = sum(one.shortened for one in self._training)
            summary |= {"train_examples": len(self._training), "train_shortened": shortened}
            summary |= {"train_skipped": self._skipped}
        return summary

    def fingerprint(self) -> str:
        sides = (self._training, self._prompts.get("validation", []))
        return digest([[(prompt.ids, prompt.answer) for prompt in side] for side in sides])

    def train_dataloader(self) -> TrainingLoader[int, QuestionBatch]:
        rows = PromptRows(prompts := self.training_prompts(), range(len(prompts)))
        seed = global_seed()
        return TrainingLoader(rows, BatchLayout.of(self.trainer, self.batch_size), seed, self.trainer)

    def val_dataloader(self) -> EvaluationLoader[int, QuestionBatch]:
        return self._loader("validation")

    def test_dataloader(self) -> EvaluationLoader[int, QuestionBatch]:
        return self._loader(None)

    def predict_dataloader(self) -> EvaluationLoader[int, QuestionBatch]:
        return self._loader(None)

    def _loader(self, split: str | None) -> EvaluationLoader[int, QuestionBatch]:
        return EvaluationLoader(
            PromptRows.by_length(self.prompts(split)), BatchLayout.of(self.trainer, self.batch_size)
        )

    def _prompter(self, examples: list[Example]) -> Prompter:
        if self.paragraphs and not any(example.context for example in examples):
            raise DataError(
                f"{self.splits.source.name} has no paragraphs to show. Leave `data.paragraphs` out."
            )
        turn_end = None if self.chat is False else end_of_turn(self.tokenizer)
        if self.chat and turn_end is None:
            turn_end = self.tokenizer.eos_id
        paragraphs = not self.closed_book if self.paragraphs is None else self.paragraphs
        return Prompter(
            self.tokenizer, turn_end, self.template, paragraphs, self.splits.shots, bool(self.thinking)
        )
