"""Runs the tasks on each model, and fills a run folder."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import pandas

from datamodules.io.atomic import write_text
from decoder.check.gate import BATCHED_DECODING, BATCHES
from lightning_modules.distributed.launch import launch
from lightning_modules.experiment.publishing import publishing
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.hardware.matmul import matmul_library, using_library
from lightning_modules.migrations.texts import whole_history
from lightning_modules.models import StoredModel, open_model
from lightning_modules.records.caveats import UNCHECKED, Caveats, footnote, other_tokens
from lightning_modules.reporting.figures import write_csv
from lightning_modules.settings.run_text import held_out_corpus
from studies.evaluation.examples import Examinee, pose
from studies.evaluation.figures import draw_needles, draw_position
from studies.evaluation.pairing import paired_interval
from studies.evaluation.settings import NEEDLES, POSITION, Evaluation
from studies.evaluation.task import LoadedModel, Row, TaskResult
from studies.style import line_styles

SAMPLES, SCORES = "samples.jsonl", "scores.csv"
SCORE_KEYS = ("metric", "value", "ci95", "higher_is_better")
COLUMNS = (
    *("model", "task", "metric", "value", "higher_is_better", "examples", "low", "high"),
    *("delta", "delta_low", "delta_high", "context", "dtype", "caveats"),
)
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
    context: int | None = None,
) -> dict[str, Any] | None:
    """Write the scores, the samples and the figures. The first rank returns the summary.

    Args:
        references: Run folders, checkpoints or Hugging Face models.
        devices: How many devices share the work. Lightning starts the others by repeating the command.
        skip_check: Go on without checking plugins, and mark the summary.
        figures: A sweep draws its own.
        context: The training context of a model that these are to be compared with, if it is shorter.
    """
    run = RunFolder(folder)
    run.require_unused_or("scores")
    models = {reference: open_model(reference) for reference in dict.fromkeys(references)}
    checks = BATCHES + (BATCHED_DECODING if set(settings.tasks) != {POSITION} else ())
    found = {name: model.check(checks, skip_check) for name, model in models.items()}
    examples = pose(settings, {name: _examinee(model, context) for name, model in models.items()})
    fabric, dtypes = launch(device, devices), {}

    def measure() -> Results:
        results: Results = {}
        size = settings.batch_tokens or BATCH_TOKENS[fabric.device.type]
        for name, stored in models.items():
            ranks = fabric.global_rank, fabric.world_size
            decoder = stored.load(fabric.device, dtype=settings.dtype)
            model = LoadedModel(
                name, decoder, stored.tokenizer, examples.context, size, *ranks, stored.source_files
            )
            dtypes[name] = str(decoder.head_weight.dtype).removeprefix("torch.")
            with using_library(matmul_library(fabric.device)):
                results[name] = [result for work in examples.works[name] for result in work(model)]
            del model, decoder  # Before the next one is loaded.
        return results

    if not fabric.is_global_zero:
        measure()
        return None
    with run.lock():
        results = measure()
        with publishing(folder) as draft:
            scores = _scores(results, models, dtypes, found)
            facts = {
                "text": examples.text,
                "trained_context": examples.context,
                "settings": asdict(settings),
                "dtypes": dtypes,
                "check_skipped": any(UNCHECKED in one for one in found.values()),
                "world_size": fabric.world_size,
            }
            summary = draft.run.write_summary(_write(results, scores, draft.path) | facts, fabric.device)
            with draft.drawing("The evaluation's figures"):
                attentions = {name: one.architecture.attention.name for name, one in models.items()}
                _draw(
                    results if figures else {},
                    attentions,
                    draft.path,
                    footnote(
                        (row["model"], row["caveats"])
                        for row in scores
                        if row["task"] in (POSITION, *NEEDLES)
                    ),
                )
    return summary


def _examinee(model: StoredModel, context: int | None) -> Examinee:
    return Examinee(
        model.tokenizer,
        min(model.context, context or model.context),
        model.architecture.shape.learned_positions,
        partial(held_out_corpus, model),
        model.trained_on,
        partial(whole_history, model),
    )


def _scores(
    results: Results,
    models: Mapping[str, StoredModel],
    dtypes: Mapping[str, str],
    found: Mapping[str, Caveats],
) -> list[Row]:
    """Each with its record: digests of the model and the examples, the context, the type and the caveats."""
    rows, first = [], next(iter(models))
    firsts = {(one.task, score.metric): score for one in results[first] for score in one.scores}
    for name, model in models.items():
        weights = model.digest()
        other = other_tokens(first) if model.tokenizer.digest() != models[first].tokenizer.digest() else {}
        for result, score in ((one, score) for one in results[name] for score in one.scores):
            unlike = other if score.per_token else {}
            row = {"model": name, "task": result.task} | {key: getattr(score, key) for key in SCORE_KEYS}
            row |= {"examples": result.examples, "context": result.context, "dtype": dtypes[name]}
            theirs = None if name == first or unlike else firsts.get((result.task, score.metric))
            row["delta"] = theirs and score.value - theirs.value
            row["delta_ci95"] = theirs and paired_interval(score, theirs)
            row["caveats"] = found[name] | result.caveats | unlike
            rows.append(row | {"digest": result.digest, "model_digest": weights})
    return rows


def _write(results: Results, scores: list[Row], folder: Path) -> dict[str, Any]:
    nested: dict[str, dict[str, Row]] = {name: {} for name in results}
    lines = []
    for name, result in ((name, result) for name, tasks in results.items() for result in tasks):
        entry = Row(examples=result.examples)
        for score in result.scores:
            entry |= {score.metric: score.value, f"{score.metric}_ci95": score.ci95}
        nested[name][result.task] = entry | result.details
        about = {"model": name, "task": result.task}
        lines += [json.dumps(about | sample, default=_plain) + "\n" for sample in result.samples]
    write_text(folder / SAMPLES, "".join(lines))
    table = pandas.DataFrame(
        row
        | _bounds(row["ci95"])
        | _bounds(row["delta_ci95"], "delta_")
        | {"caveats": " ".join(row["caveats"].values())}
        for row in scores
    )
    write_csv(table.reindex(columns=list(COLUMNS)), folder / SCORES)
    return {"results": nested, "scores": scores}


def _plain(value: Any) -> Any:
    """The harness's tasks return NumPy's numbers, and objects of their own."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _bounds(interval: Sequence[float] | None, prefix: str = "") -> Row:
    return dict(zip((f"{prefix}low", f"{prefix}high"), interval or (None, None), strict=True))


def _draw(results: Results, attentions: Mapping[str, str], folder: Path, caveats: str) -> None:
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
            draw(pandas.DataFrame(rows), line_styles(attentions), folder, caveats)
