"""Runs the tasks on each model, and fills a run folder."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas
import torch

from attention.plugins.policies import FULL, Policy
from datamodules.io.atomic import write_text
from decoder import Decoder, describe
from decoder.check.gate import BATCHED_DECODING, BATCHES
from decoder.check.policies import require_policies
from lightning_modules.distributed.launch import launch
from lightning_modules.experiment.publishing import publishing
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.hardware.matmul import matmul_library, using_library
from lightning_modules.models import StoredModel, open_model
from lightning_modules.records.caveats import UNCHECKED, Caveats, footnote, other_tokens, unchecked
from lightning_modules.reporting.figures import write_csv
from studies.evaluation.against_bytes import draw_against_bytes, panels_of
from studies.evaluation.examples import examinee_of, pose
from studies.evaluation.figures import draw_needles, draw_position
from studies.evaluation.pairing import paired_interval
from studies.evaluation.settings import NEEDLES, POSITION, Evaluation
from studies.evaluation.task import LoadedModel, Row, TaskResult
from studies.style import line_styles

SAMPLES, SCORES = "samples.jsonl", "scores.csv"
SCORE_KEYS = ("metric", "value", "ci95", "higher_is_better")
COLUMNS = (
    *("model", "task", "metric", "value", "higher_is_better", "examples", "low", "high"),
    *("delta", "delta_low", "delta_high", "context", "dtype", "caveats", "kv_cache", "cache_bytes"),
)
BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}


@dataclass(frozen=True)
class Line:
    """One model under one policy.

    Attributes:
        cache_bytes: What its cache holds for one sequence, by the contexts of its results.
    """

    model: str
    policy: Policy | None
    results: list[TaskResult]
    cache_bytes: dict[int, int]

    @property
    def name(self) -> str:
        return self.model if self.policy is None else f"{self.model}, {self.policy.label}"

    @property
    def about(self) -> Row:
        return {"model": self.model, "kv_cache": self.policy.label if self.policy else FULL}


Results = list[Line]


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
    models = {name: open_model(name).changed(settings.model) for name in dict.fromkeys(references)}
    policies = settings.policies
    checks = BATCHES + (BATCHED_DECODING if set(settings.tasks) != {POSITION} or any(policies) else ())
    found = {name: model.check(checks, skip_check) for name, model in models.items()}
    for model in models.values():
        require_policies(model.architecture, list(filter(None, policies)), skip_check)
    examples = pose(settings, {name: examinee_of(model, context) for name, model in models.items()})
    fabric, dtypes = launch(device, devices), {}

    def measure() -> Results:
        results: Results = []
        size = settings.batch_tokens or BATCH_TOKENS[fabric.device.type]
        for name, stored in models.items():
            ranks = fabric.global_rank, fabric.world_size
            decoder = stored.load(fabric.device, dtype=settings.dtype)
            dtypes[name] = str(decoder.head_weight.dtype).removeprefix("torch.")
            for policy in policies:
                decoder.cache_policy, line = policy, Line(name, policy, [], {})
                about = stored.tokenizer, examples.context, size, *ranks, stored.source_files
                with using_library(matmul_library(fabric.device)):
                    for work in examples.works[name]:
                        line.results.extend(work(LoadedModel(line.name, decoder, *about)))
                    line.cache_bytes.update(
                        {n: _held(decoder, n) for n in {one.context for one in line.results}}
                    )
                results.append(line)
            del decoder  # Before the next one is loaded.
        return results

    if not fabric.is_global_zero:
        measure()
        return None
    with run.lock():
        results = measure()
        with publishing(folder) as draft:
            scores = _scores(results, models, dtypes, found, skip_check)
            facts = {
                "text": examples.text,
                "trained_context": examples.context,
                "settings": asdict(settings),
                "dtypes": dtypes,
                "check_skipped": any(UNCHECKED in row["caveats"] for row in scores),
                "world_size": fabric.world_size,
            }
            summary = draft.run.write_summary(_write(results, scores, draft.path) | facts, fabric.device)
            with draft.drawing("The evaluation's figures"):
                attentions = {one.name: models[one.model].architecture.attention.name for one in results}
                shown = (row for row in scores if row["task"] in (POSITION, *NEEDLES))
                caveats = footnote((row["model"], row["caveats"]) for row in shown)
                _draw(results if figures else [], attentions, draft.path, caveats)
                if figures and not (numbers := panels_of(scores)).empty:
                    draw_against_bytes(numbers, draft.path, caveats)
    return summary


@torch.no_grad()
def _held(decoder: Decoder, context: int) -> int:
    """The bytes of a cache that one sequence has filled. A policy's are measured, and the others counted."""
    if decoder.cache_policy is None:
        size = describe(decoder.architecture, context)
        return size.cache_bytes if decoder.head_weight.itemsize == 4 else size.cache_bytes_16bit
    cache, eviction = decoder.new_cache(context), decoder.cache_policy.eviction
    # Under an eviction it stops growing at the budget.
    length = min(context, eviction.budget + decoder.cache_policy.chunk) if eviction else context
    decoder.hidden(torch.zeros(1, length, dtype=torch.long, device=decoder.head_weight.device), cache=cache)
    return cache.nbytes


def _scores(
    results: Results,
    models: Mapping[str, StoredModel],
    dtypes: Mapping[str, str],
    found: Mapping[str, Caveats],
    skip_check: bool,
) -> list[Row]:
    """Each with its record: digests of the model and the examples, the context, the type and the caveats."""
    rows, first, weights = [], results[0].model, {name: model.digest() for name, model in models.items()}
    firsts = {(one.task, score.metric): score for one in results[0].results for score in one.scores}
    for line in results:
        name, policy = line.model, line.policy
        other = (
            other_tokens(first) if models[name].tokenizer.digest() != models[first].tokenizer.digest() else {}
        )
        code = policy.plugin_digests if policy else []
        record = {"model_digest": weights[name], "policy": policy and policy.to_dict() | {"digests": code}}
        for result, score in ((one, score) for one in line.results for score in one.scores):
            unlike = other if score.per_token else {}
            row = line.about | {"task": result.task} | {key: getattr(score, key) for key in SCORE_KEYS}
            row |= {"examples": result.examples, "context": result.context, "dtype": dtypes[name]}
            theirs = None if line is results[0] or unlike else firsts.get((result.task, score.metric))
            row["delta"] = theirs and score.value - theirs.value
            row["delta_ci95"] = theirs and paired_interval(score, theirs)
            row["caveats"] = found[name] | unchecked(skip_check and bool(code)) | result.caveats | unlike
            rows.append(
                row | {"cache_bytes": line.cache_bytes[result.context], "digest": result.digest} | record
            )
    return rows


def _write(results: Results, scores: list[Row], folder: Path) -> dict[str, Any]:
    nested: dict[str, dict[str, Row]] = {line.name: {} for line in results}
    lines = []
    for line, result in ((one, result) for one in results for result in one.results):
        entry = Row(examples=result.examples)
        for score in result.scores:
            entry |= {score.metric: score.value, f"{score.metric}_ci95": score.ci95}
        nested[line.name][result.task] = entry | result.details
        about = line.about | {"task": result.task}
        lines += [json.dumps(about | sample, default=_plain) + "\n" for sample in result.samples]
    write_text(folder / SAMPLES, "".join(lines))
    write_csv(pandas.DataFrame(score_rows(scores), columns=list(COLUMNS)), folder / SCORES)
    return {"results": nested, "scores": scores}


def score_rows(scores: Sequence[Row]) -> list[Row]:
    """Those of `scores.csv`."""
    flat = (
        row
        | _bounds(row["ci95"])
        | _bounds(row["delta_ci95"], "delta_")
        | {"caveats": " ".join(row["caveats"].values())}
        for row in scores
    )
    return [{column: row[column] for column in COLUMNS} for row in flat]


def _plain(value: Any) -> Any:
    """The harness's tasks return NumPy's numbers, and objects of their own."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _bounds(interval: Sequence[float] | None, prefix: str = "") -> Row:
    return dict(zip((f"{prefix}low", f"{prefix}high"), interval or (None, None), strict=True))


def _draw(results: Results, attentions: Mapping[str, str], folder: Path, caveats: str) -> None:
    positions, needles = [], []
    for name, result in ((line.name, result) for line in results for result in line.results):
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
