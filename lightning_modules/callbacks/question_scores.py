"""Scores QA sets while a model is pretrained."""

from collections.abc import Sequence
from typing import cast

from lightning.pytorch import Callback, LightningModule, Trainer

from attention import require
from datamodules.qa import named_sets
from datamodules.qa.batches import PromptRows
from lightning_modules.decoder_module import DecoderModule
from lightning_modules.inference.answering import ScoredAnswers, answer
from lightning_modules.question_answering import COUNTS, HEADLINES


class QuestionScores(Callback):
    """At each validation, adds `NAME/em`, `f1`, `accuracy` and `answer_ppl` to the run's scores.

    Args:
        sets: Each is `NAME` for a set on the hub, or `NAME=FILE`.
        limit: How many questions to take from each set. Every run takes the same ones.
        max_new_tokens: The most tokens in an answer.
        batch_size: Questions that a rank answers at once.
    """

    def __init__(
        self, sets: Sequence[str], limit: int = 256, max_new_tokens: int = 8, batch_size: int = 32
    ) -> None:
        self.sets = named_sets(sets, limit=limit, chat=False)
        self.max_new_tokens, self.batch_size = max_new_tokens, batch_size
        for (
            name,
            questions,
        ) in self.sets.items():  # Read now, so that a broken file is refused before training.
            require(
                questions.examples()[0].answers, f"The QA set {name} has no answers, so it cannot be scored."
            )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_validation_start(trainer, pl_module)  # Refuses too short a context before training.

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(DecoderModule, pl_module)
        for questions in self.sets.values():
            questions.use_tokenizer(module.data.tokenizer)
            questions.fit_to(module.longest_context, self.max_new_tokens)
            questions.prompts()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(DecoderModule, pl_module)
        with module.generating() as decoder:
            for name, questions in self.sets.items():
                prompts = questions.prompts()
                ours = PromptRows.by_length(prompts).order[trainer.global_rank :: trainer.world_size]
                asked = [prompts[index] for index in ours]
                answers = answer(decoder, questions.tokenizer, asked, self.max_new_tokens, self.batch_size)
                found = dict(zip(ours, answers, strict=True))
                summary = ScoredAnswers.of_all_ranks(
                    prompts, found, questions.rule, module.trained_on
                ).summary()
                keys = (*HEADLINES, *COUNTS, "examples")
                module.scores |= {f"{name}/{key}": summary[key] for key in keys}
                module.scores[f"{name}/shortened"] = sum(prompt.shortened for prompt in prompts)
