"""Tasks of lm-evaluation-harness (Gao et al., 2024), run by the `lm_eval` package itself."""

import math
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from datamodules import Tokenizer
from datamodules.cache import digest
from datamodules.corpus.held_out import LOSSY_SHARE
from lightning_modules.inference.export import write_tokenizer
from lightning_modules.records import caveats
from studies.evaluation.harness.loading import task_manager
from studies.evaluation.pairing import perplexity_terms, ratio_terms
from studies.evaluation.settings import Evaluation
from studies.evaluation.task import LoadedModel, Row, Score, TaskResult
from studies.statistics import Interval, share_interval

SAMPLE_KEYS = ("doc_id", "filter", "arguments", "target", "filtered_resps")
PER_BYTE_OR_WORD = ("bits_per_byte", "byte_perplexity", "word_perplexity")


@dataclass(frozen=True)
class HarnessTasks:
    """`files` holds the tokenizer by which a task sizes its own examples, and lasts as long as this."""

    settings: Evaluation
    manager: Any
    files: TemporaryDirectory[str]

    @classmethod
    def of(cls, settings: Evaluation, trained_context: int, tokenizer: Tokenizer) -> "HarnessTasks":
        # A copy, since such tasks would run the code in a model's folder, or ask the hub about its id.
        files = TemporaryDirectory()
        write_tokenizer(Path(files.name), tokenizer)
        context = settings.usual_context(trained_context)
        return cls(settings, task_manager(settings, context, tokenizer, files.name), files)

    def __call__(self, model: LoadedModel) -> list[TaskResult]:
        from lm_eval import simple_evaluate

        from studies.evaluation.harness.model import HarnessModel

        settings = self.settings
        with redirect_stdout(sys.stderr):
            found = simple_evaluate(
                asked := HarnessModel(model, settings.usual_context(model.context)),
                tasks=settings.harness_tasks,
                task_manager=self.manager,
                num_fewshot=settings.shots,
                limit=settings.limit,
                bootstrap_iters=1000,
                confirm_run_unsafe_code=settings.confirm_run_unsafe_code,
            )
        # The harness returns results on the first rank only.
        results = [_result(task, found, asked) for task in (found["results"] if found else ())]
        return [result for result in results if result.scores]


def _result(task: str, found: dict[str, Any], asked: Any) -> TaskResult:
    """A task's or a group's scores. The harness spells a key as `acc,none`: a metric and its filter."""
    values, directions, scores = found["results"][task], found["higher_is_better"].get(task, {}), []
    members = _members(task, found)
    samples = [sample for member in members for sample in found["samples"][member]]
    cut = sum(len(asked.cut[member]) for member in members)
    lost = max((share for member in members if (share := asked.lost.get(member, 0)) > LOSSY_SHARE), default=0)
    for key, value in values.items():
        metric, comma, applied = key.partition(",")
        if lost and metric in PER_BYTE_OR_WORD:
            scores.append(Score(key.removesuffix(",none"), math.nan, None, directions.get(metric)))
        elif comma and not metric.endswith("_stderr") and isinstance(value, int | float):
            each = [one[metric] for one in samples if one["filter"] == applied and metric in one]
            if metric.isdecimal():  # RULER's metrics are lengths, and an example of another length has -1.
                each = [one for one in each if one != -1]
                if not each:
                    continue
            interval = _interval(value, values.get(f"{metric}_stderr,{applied}"), each)
            score = Score(key.removesuffix(",none"), float(value), interval, directions.get(metric))
            scores.append(replace(score, terms=_terms(metric, value, each)))
    posed = digest([[repr(sample["arguments"]), sample["target_hash"]] for sample in samples])
    details = {
        "shots": found["n-shot"].get(task),
        "version": found["versions"].get(task),
        "max_length": asked.max_length,
        "shortened": cut,
    }
    rows: list[Row] = [
        {key: one[key] for key in (*SAMPLE_KEYS, *one["metrics"])} for one in found["samples"].get(task, ())
    ]
    examples = sum(found["n-samples"][member]["effective"] for member in members)
    posed = digest([posed, asked.max_length]) if cut else posed
    return TaskResult(
        task, examples, posed, asked.max_length, scores, details, rows, caveats.cut(cut) | caveats.lossy(lost)
    )


def _interval(value: float, error: object, each: list[Any]) -> Interval | None:
    """Wilson's for a share of right answers, since the harness's error shrinks to nothing near 0 and 1."""
    binary = each and all(isinstance(one, Real) and one in (0, 1) for one in each)
    if binary and math.isclose(value, sum(each) / len(each)):
        return share_interval([bool(one) for one in each])
    if isinstance(error, float) and 0 < error < math.inf:
        return value - 1.96 * error, value + 1.96 * error
    return None


def _terms(metric: str, value: float, each: list[Any]) -> list[float]:
    """Empty for a metric such as BLEU, which is no function of means, and for a group of unequal weights."""
    with suppress(TypeError, ValueError, ZeroDivisionError):
        if metric in PER_BYTE_OR_WORD:
            nats, sizes = [-one for one, _ in each], [size for _, size in each]
            bits = ratio_terms(nats, sizes) / math.log(2)
            terms = bits if metric == "bits_per_byte" else perplexity_terms(nats, sizes)
        elif metric == "perplexity":
            terms = perplexity_terms([-one for one in each], [1] * len(each))
        else:
            terms = np.array(each, float)
        if terms.ndim == 1 and terms.size and math.isclose(terms.mean(), value, rel_tol=1e-6):
            return list(terms.tolist())
    return []


def _members(task: str, found: dict[str, Any]) -> list[str]:
    if task in found["samples"]:
        return [task]
    return [member for child in found["group_subtasks"].get(task, ()) for member in _members(child, found)]
