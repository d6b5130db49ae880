"""The QA sets, posed and scored as `test` does with each set's packaged config."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from datamodules import QuestionSet, Tokenizer
from datamodules.cache import digest
from datamodules.qa import named_sets
from datamodules.qa.scoring import METRICS
from decoder.generation.scoring import batches_of
from lightning_modules.inference.answering import Answer, ScoredAnswers, answer
from lightning_modules.records.caveats import of_results
from lightning_modules.settings.config_files import read_config
from studies.evaluation.pairing import perplexity_terms
from studies.evaluation.settings import Evaluation
from studies.evaluation.task import LoadedModel, Score, TaskResult


@dataclass(frozen=True)
class QuestionTask:
    name: str
    questions: QuestionSet
    trained_on: Collection[int]

    @classmethod
    def all_of(
        cls, tokenizer: Tokenizer, trained_context: int, trained_on: Collection[int], settings: Evaluation
    ) -> list["QuestionTask"]:
        sets = named_sets(settings.qa_sets, limit=settings.limit, shots=settings.shots or 0)
        for questions in sets.values():
            room = read_config(f"qa/{questions.name}")["model"]["max_new_tokens"]
            questions.use_tokenizer(tokenizer)
            questions.fit_to(settings.usual_context(trained_context), room)
            questions.setup("test")
        return [cls(name, questions, trained_on) for name, questions in sets.items()]

    def __call__(self, model: LoadedModel) -> list[TaskResult]:
        prompts, room = self.questions.prompts(), self.questions.reserve

        def ask(batch: Sequence[int]) -> list[Answer]:
            return answer(model.decoder, model.tokenizer, [prompts[index] for index in batch], room)

        batches = batches_of(
            [one.ids for one in prompts], [one.answer for one in prompts], model.batch_tokens
        )
        answers = model.in_batches(self.name, batches, ask)
        scored = ScoredAnswers(prompts, answers, self.questions.rule, self.trained_on)
        summary, data = scored.summary(), self.questions.summary()
        unseen = [row for row in scored.rows if not row["trained_on"]]
        terms = {name: [row[name] for row in unseen] for name in METRICS}
        nats, sizes = ([row[key] for row in unseen] for key in ("answer_nats", "answer_tokens"))
        terms["answer_ppl"] = perplexity_terms(nats, sizes).tolist() if unseen else []
        scores = [
            Score(
                name,
                summary.pop(name),
                tuple(summary.pop(f"{name}_ci95")),
                higher_is_better=name in METRICS,
                per_token=name not in METRICS,
                terms=terms[name],
            )
            for name in terms
        ]
        # A perplexity is for each token, so the golds' tokens count too.
        posed = [data["validation_digest"], self.questions.shots, [one.answer for one in prompts]]
        if altered := [
            [n, one.shortened, row["trained_on"]]
            for n, (one, row) in enumerate(zip(prompts, scored.rows, strict=True))
            if one.shortened or row["trained_on"]
        ]:
            posed += [altered, self.questions.context]
        details = summary | {"data": data}
        return [
            TaskResult(
                self.name,
                summary["examples"],
                digest(posed),
                self.questions.context,
                scores,
                details,
                scored.rows,
                of_results(details),
            )
        ]
