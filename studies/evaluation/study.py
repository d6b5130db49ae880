"""Runs the tasks on each model, and fills a run folder."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas
import torch

from attention import require
from datamodules import Corpus, Tokenizer
from datamodules.io.atomic import write_text
from datamodules.progress import say
from decoder.check.gate import BATCHED_DECODING, BATCHES
from lightning_modules.checkpoints.format import KEY
from lightning_modules.checkpoints.loading import StoredModel, open_model
from lightning_modules.distributed.launch import launch
from lightning_modules.experiment.evaluation import warn_if_unfinished
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.hardware.matmul import matmul_library, using_library
from lightning_modules.reporting.figures import figure_files, skipping_figure, write_csv
from studies.evaluation.figures import FIGURES, draw_needles, draw_position
from studies.evaluation.harness import HarnessTasks
from studies.evaluation.needle import Needles
from studies.evaluation.position import LossByPosition
from studies.evaluation.questions import QuestionTask
from studies.evaluation.settings import NEEDLES, POSITION, Evaluation
from studies.evaluation.task import LoadedModel, Row, TaskResult, Work
from studies.style import line_styles

SAMPLES, SCORES = "samples.jsonl", "scores.csv"
BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}

Results = dict[str, list[TaskResult]]


def evaluate_models(
    references: Sequence[str],
    settings: Evaluation,
    folder: Path,
    device: str = "cpu",
    devices: int = 1,
    skip_check: bool = False,
    figures: bool = True,
) -> dict[str, Any] | None:
    """Write the scores, the samples and the figures. The first rank returns the summary.

    Args:
        references: Run folders, checkpoints or Hugging Face models.
        devices: How many devices share the work. Lightning starts the others by repeating the command.
        skip_check: Go on without checking plugins, and mark the summary.
        figures: A sweep draws its own.
    """
    run = RunFolder(folder)
    run.require_unused_or("scores")
    models = {reference: open_model(reference) for reference in dict.fromkeys(references)}
    skipped = [_check(model, settings, skip_check) for model in models.values()]
    works = {name: _prepare_stored(name, model, settings) for name, model in models.items()}
    fabric, dtypes = launch(device, devices), {}

    def measure() -> Results:
        results: Results = {}
        size = settings.batch_tokens or BATCH_TOKENS[fabric.device.type]
        for name, stored in models.items():
            ranks = fabric.global_rank, fabric.world_size
            decoder = stored.load(fabric.device, dtype=settings.dtype)
            decoder.stack_projections()
            model = LoadedModel(name, decoder, stored.tokenizer, stored.context, size, *ranks)
            dtypes[name] = str(decoder.head_weight.dtype).removeprefix("torch.")
            with using_library(matmul_library(fabric.device)):
                results[name] = [result for work in works[name] for result in work(model)]
            del model, decoder  # Before the next one is loaded.
        return results

    if not fabric.is_global_zero:
        measure()
        return None
    with run.lock():
        for model in models.values():
            warn_if_unfinished(model)
        results = measure()
        with run.keeping_earlier([SAMPLES, SCORES, *figure_files(FIGURES)]):
            facts = {
                "settings": asdict(settings),
                "dtypes": dtypes,
                "check_skipped": any(skipped),
                "world_size": fabric.world_size,
            }
            summary = _write(results, facts, run, fabric.device)
            with skipping_figure("The evaluation's figures"):
                attentions = {name: one.architecture.attention.name for name, one in models.items()}
                _draw(results if figures else {}, attentions, folder)
    return summary


def prepare_tasks(
    settings: Evaluation,
    tokenizer: Tokenizer,
    context: int,
    data: Mapping[str, Any] | None,
    trained_on: Collection[int] = (),
) -> list[Work]:
    """Read and pose every example.

    Args:
        context: That the model was trained on.
        data: The settings of the corpus that it was trained on, if there is one.
    """
    works: list[Work] = []
    if POSITION in settings.tasks:
        on_corpus = data is not None and "class_path" not in data
        require(
            settings.text or on_corpus,
            "Loss by position needs `text`, since the model is no run on a corpus.",
        )
        given: dict[str, Any] = {"validation": settings.text} if settings.text else dict(data or {})
        given["tuning_split"] = False
        corpus = Corpus(**given)
        corpus.use_tokenizer(tokenizer)
        corpus.setup("validate")
        works.append(LossByPosition.of(corpus, context, settings))
    works += [Needles.of(task, tokenizer, context, settings) for task in NEEDLES if task in settings.tasks]
    works += QuestionTask.all_of(tokenizer, context, trained_on, settings)
    return [*works, HarnessTasks.of(settings)] if settings.harness_tasks else works


def within_positions(settings: Evaluation, context: int, limit: int | None) -> Evaluation:
    """A model with learned positions cannot read beyond them."""
    if limit is None or settings.long_context(context) <= limit:
        return settings
    require(not settings.context, f"The model has learned {limit:,} positions. Lower `context` to that.")
    return replace(settings, context=limit)


def _prepare_stored(name: str, model: StoredModel, settings: Evaluation) -> list[Work]:
    data = model.checkpoint.get(KEY, {}).get("config", {}).get("data")
    settings = within_positions(settings, model.context, model.architecture.shape.learned_positions)
    works = prepare_tasks(settings, model.tokenizer, model.context, data, model.trained_on)
    for work in works:
        if isinstance(work, LossByPosition) and (found := work.rows.shape[1]) < settings.long_context(
            model.context
        ):
            say(f"{name}: the documents are short, so loss by position ends at {found:,} tokens.")
    return works


def _check(model: StoredModel, settings: Evaluation, skip: bool) -> bool:
    generates = set(settings.tasks) != {POSITION}
    return model.check(BATCHES + (BATCHED_DECODING if generates else ()), skip)


def _write(results: Results, facts: Row, run: RunFolder, device: torch.device) -> dict[str, Any]:
    scores: list[Row] = []
    nested: dict[str, dict[str, Row]] = {name: {} for name in results}
    lines = []
    for name, result in ((name, result) for name, tasks in results.items() for result in tasks):
        about, entry = {"model": name, "task": result.task}, Row(examples=result.examples)
        for score in result.scores:
            scores.append(about | asdict(score) | {"examples": result.examples, "digest": result.digest})
            entry |= {score.metric: score.value, f"{score.metric}_ci95": score.ci95}
        nested[name][result.task] = entry | result.details
        lines += [json.dumps(about | sample, default=_plain) + "\n" for sample in result.samples]
    write_text(run.path / SAMPLES, "".join(lines))
    table = pandas.DataFrame(row | _bounds(row["ci95"]) for row in scores)
    write_csv(table.drop(columns=["ci95", "digest"], errors="ignore"), run.path / SCORES)
    return run.write_summary({"results": nested, "scores": scores} | facts, device)


def _plain(value: Any) -> Any:
    """The harness's tasks return NumPy's numbers, and objects of their own."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _bounds(interval: Sequence[float] | None) -> Row:
    return dict(zip(("low", "high"), interval or (None, None), strict=True))


def _draw(results: Results, attentions: Mapping[str, str], folder: Path) -> None:
    positions, needles = [], []
    for name, result in ((name, result) for name, tasks in results.items() for result in tasks):
        about = {"line": name, "trained_context": result.details.get("trained_context")}
        for one in result.details["bins"] if result.task == POSITION else ():
            place = {"start": one["start"], "end": one["end"], "quantity": "loss (nats per token)"}
            positions.append(about | place | {"mean": one["loss"]} | _bounds(one["ci95"]))
        for one in result.details["lengths"] if result.task in NEEDLES else ():
            place = {"task": result.task, "length": one["length"]}
            needles.append(about | place | {"mean": one["accuracy"]} | _bounds(one["ci95"]))
    for rows, draw in ((positions, draw_position), (needles, draw_needles)):
        if rows:
            draw(pandas.DataFrame(rows), line_styles(attentions), folder)
