"""Evaluation and fine-tuning on questions."""

from typing import Any, cast

import torch

from attention import require
from attention.plugins.policies import Policy
from datamodules import IGNORE
from datamodules.interface import TokenData
from datamodules.qa import QuestionSet
from datamodules.qa.batches import QuestionBatch
from datamodules.qa.scoring import METRICS
from decoder import Decoder
from lightning_modules.decoder_module import DecoderModule
from lightning_modules.distributed.fsdp import gathered
from lightning_modules.inference.answering import Answer, ScoredAnswers, answer
from lightning_modules.loggers import log_table
from lightning_modules.reporting.metrics import TextLikelihood

HEADLINES = (*METRICS, "answer_ppl")
COUNTS = ("trained_on", "empty", "unfinished_thoughts")


class QuestionAnswering(DecoderModule):
    """Answers greedily up to the end of a line, and learns from answer tokens only.

    Args:
        max_new_tokens: The most tokens in an answer.
        kv_cache: A cache policy for answering, as in "h2o budget=128". `test` also takes --kv_cache.

    Attributes:
        results: Of the latest `validate`, `test` or `predict`, on every rank.
    """

    results: ScoredAnswers

    def __init__(
        self, *args: Any, max_new_tokens: int = 32, kv_cache: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        require(max_new_tokens > 0, f"`model.max_new_tokens` must be at least 1, not {max_new_tokens}.")
        self.max_new_tokens, self.cache_policy = max_new_tokens, Policy.parse(kv_cache)
        self.save_hyperparameters({"max_new_tokens": max_new_tokens, "kv_cache": kv_cache}, logger=False)
        self.likelihood = TextLikelihood()
        self._pass: _Pass | None = None

    def bind(self, data: TokenData) -> None:
        require(
            isinstance(data, QuestionSet),
            "QuestionAnswering needs questions. Add --config qa/popqa, qa/triviaqa, qa/hotpotqa, qa/nq or "
            "qa/questions.",
        )
        cast(QuestionSet, data).fit_to(
            self.longest_context if self.pretrained or self._built else None, self.max_new_tokens
        )
        super().bind(data)

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        require(isinstance(data, QuestionSet), "QuestionAnswering needs a QuestionSet, which has the golds.")
        super().setup(stage)

    def _is_bound_to(self, data: TokenData) -> bool:
        return super()._is_bound_to(data) and self.questions.reserve == self.max_new_tokens

    @property
    def questions(self) -> QuestionSet:
        return cast(QuestionSet, self.data)

    def on_train_start(self) -> None:
        self.trained_on |= {prompt.example.digest for prompt in self.questions.training_prompts()}

    def on_validation_epoch_start(self) -> None:
        self._begin("validation")

    def validation_step(self, batch: QuestionBatch, batch_idx: int = 0) -> None:
        prompts = self.questions.prompts("validation")
        seen = [
            row
            for row, n in enumerate(batch["indices"].tolist())
            if prompts[n].example.digest in self.trained_on
        ]
        targets = batch["targets"].clone()
        targets[seen] = IGNORE
        self.likelihood.update(*self.summed_loss({**batch, "targets": targets}), batch["bytes"].sum())
        self._answer(batch)

    def on_validation_epoch_end(self) -> None:
        likelihood, summary = self.likelihood.compute(), self._conclude().summary()
        self.likelihood.reset()
        scores = {name: likelihood[name] for name in ("loss", "ppl", "tokens")} | self._headlines(summary)
        self.report({f"val_{name}": value for name, value in scores.items()})
        self.scores["val_examples"] = summary["examples"]
        self.scores |= {f"val_{name}": summary[name] for name in COUNTS}

    def on_test_epoch_start(self) -> None:
        self._begin(None)

    def test_step(self, batch: QuestionBatch, batch_idx: int = 0) -> None:
        self._answer(batch)

    def on_test_epoch_end(self) -> None:
        self.report(self._headlines(self._conclude().summary()))

    def on_predict_epoch_start(self) -> None:
        self._begin(None)

    def predict_step(self, batch: QuestionBatch, batch_idx: int = 0) -> dict[int, str]:
        """Each prediction by its question's place in the set."""
        return {index: said.prediction for index, said in self._answer(batch).items()}

    def on_predict_epoch_end(self) -> None:
        self._conclude()

    def _begin(self, split: str | None) -> None:
        self._pass = _Pass(gathered(self.decoder), split)
        self._pass.decoder.cache_policy = self.cache_policy

    def _answer(self, batch: QuestionBatch) -> dict[int, Answer]:
        assert self._pass is not None
        indices, prompts = batch["indices"].tolist(), self.questions.prompts(self._pass.split)
        with self.uncompiled():
            said = answer(
                self._pass.decoder, self.tokenizer, [prompts[i] for i in indices], self.max_new_tokens
            )
        self._pass.answers |= (found := dict(zip(indices, said, strict=True)))
        return found

    def _conclude(self) -> ScoredAnswers:
        assert self._pass is not None
        prompts, answers, self._pass = self.questions.prompts(self._pass.split), self._pass.answers, None
        self.results = ScoredAnswers.of_all_ranks(prompts, answers, self.questions.rule, self.trained_on)
        shown = ("id", "question", "prediction", "answers", *METRICS)
        rows = [{key: row[key] for key in shown if key in row} for row in self.results.rows]
        log_table(self.trainer, "predictions", rows)
        return self.results

    def _headlines(self, summary: dict[str, Any]) -> dict[str, torch.Tensor]:
        names = [name for name in HEADLINES if name in summary]
        return {name: torch.tensor(summary[name], dtype=torch.float64, device=self.device) for name in names}


class _Pass:
    """One evaluation. It is no module, so that a gathered copy of the decoder is never taken for a part."""

    def __init__(self, decoder: Decoder, split: str | None) -> None:
        self.decoder, self.split = decoder, split
        self.answers: dict[int, Answer] = {}
