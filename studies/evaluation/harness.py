"""Tasks of lm-evaluation-harness (Gao et al., 2024), run by the `lm_eval` package itself."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from attention import ConfigError, require
from datamodules.cache import digest
from datamodules.corpus.held_out import LOSSY_SHARE
from datamodules.errors import first_line
from lightning_modules.records import caveats
from lightning_modules.settings.config_files import suggestion
from studies.evaluation.pairing import perplexity_terms, ratio_terms
from studies.evaluation.settings import NEEDLES, POSITION, QA_SETS, Evaluation
from studies.evaluation.task import LoadedModel, Row, Score, TaskResult
from studies.statistics import Interval, share_interval

OWN_TASKS = (POSITION, *NEEDLES, *QA_SETS)
SAMPLE_KEYS = ("doc_id", "filter", "arguments", "target", "filtered_resps")
PER_BYTE_OR_WORD = ("bits_per_byte", "byte_perplexity", "word_perplexity")


@dataclass(frozen=True)
class HarnessTasks:
    settings: Evaluation

    @classmethod
    def of(cls, settings: Evaluation) -> "HarnessTasks":
        _task_manager(tuple(settings.harness_tasks), tuple(settings.include_path))
        return cls(settings)

    def __call__(self, model: LoadedModel) -> list[TaskResult]:
        from lm_eval import simple_evaluate

        from studies.evaluation.harness_model import HarnessModel

        settings = self.settings
        found = simple_evaluate(
            asked := HarnessModel(model, settings.usual_context(model.context)),
            tasks=settings.harness_tasks,
            task_manager=_task_manager(tuple(settings.harness_tasks), tuple(settings.include_path)),
            num_fewshot=settings.shots,
            limit=settings.limit,
            bootstrap_iters=1000,
        )
        # The harness returns results on the first rank only.
        results = [_result(task, found, asked) for task in (found["results"] if found else ())]
        return [result for result in results if result.scores]


@cache
def _task_manager(tasks: tuple[str, ...], include_path: tuple[str, ...]) -> Any:
    """Also loads the tasks once, so that missing data shows before any model runs."""
    require(
        find_spec("lm_eval"),
        f"{tasks[0]} is not one of attnlab's tasks.{suggestion(tasks[0], OWN_TASKS)} Those of "
        "lm-evaluation-harness need its package: pip install 'attnlab[harness]'.",
    )
    from lm_eval.tasks import TaskManager

    folders = [str(Path(folder).expanduser()) for folder in include_path]
    manager = TaskManager(include_path=folders, include_defaults=False)
    if not set(tasks) <= set(manager.all_subtasks):  # Indexing the harness's own tasks takes many seconds.
        manager = TaskManager(include_path=folders)
    for task in tasks:
        hint = suggestion(task, [*OWN_TASKS, *manager.all_tasks]) if task not in manager.all_tasks else ""
        require(
            task in manager.all_tasks, f"Unknown task {task}.{hint} For one of your own, add `include_path`."
        )
        try:
            loaded = manager.load([task])["tasks"]
        except Exception as error:  # A task runs its own code, and reads from the hub.
            raise ConfigError(
                f"The harness cannot load {task}. {type(error).__name__}: {first_line(error)}."
            ) from error
        require(
            not any(
                getattr(one, flag, False) for one in loaded.values() for flag in ("UNSAFE_CODE", "MULTIMODAL")
            ),
            f"The task {task} runs the code that a model writes, or needs images or audio. attnlab does "
            "neither.",
        )
    return manager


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
            each = [sample.get(metric) for sample in samples if sample["filter"] == applied]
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
