"""`evaluate`: each run's loss by position, needles, questions and harness tasks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas
import yaml

from attention import require
from datamodules import Corpus, DataError
from datamodules.cache import digest, file_digest
from datamodules.io.files import find_files
from decoder.check.policies import require_policies
from lightning_modules.experiment import Experiment
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.state import FAILED, state_of
from lightning_modules.settings.plain import as_list, flatten
from studies.evaluation import Evaluation, evaluate_models
from studies.evaluation.against_bytes import FIGURE, draw_against_bytes, panels_of
from studies.evaluation.examples import Examinee, pose
from studies.evaluation.figures import draw_needles, draw_position
from studies.evaluation.settings import NEEDLES, POSITION
from studies.measurements.base import Findings, Measurement, Settings
from studies.page import Section
from studies.report.outcome import PointResults
from studies.report.results import SweepResults
from studies.report.scores import RunScore, RunScores
from studies.report.sections import BANDS
from studies.statistics import POSITIVE, SHARE, UNLIMITED, Interval, mean_interval
from studies.sweep.file import SweepFile
from studies.sweep.plan import Plan
from studies.sweep.sections import read_section, within
from studies.sweep.worker import Job, on_one_device

# Each evaluated run's details, by task.
Tasks = dict[tuple[PointResults, int], dict[str, Any]]


@dataclass(frozen=True)
class Scoring(Job):
    """An `evaluate` of the run in the folder above."""

    evaluation: dict[str, Any]
    context: int | None

    def work(self) -> None:
        self.load_plugins()
        settings, skip_check = Evaluation(**self.evaluation), self.settings["skip_check"]
        evaluate_models(
            [str(self.folder.parent)], settings, self.folder, self.device, 1, skip_check, False, self.context
        )


class Evaluate(Measurement):
    """The plan adds `folder`, for each run's scores, and the shortest `context` if the points' differ."""

    @classmethod
    def read(cls, given: Any, origin: str) -> Settings:
        given = {"tasks": given} if isinstance(given, list | str) else given
        settings = read_section(given, [field.name for field in fields(Evaluation)], origin)
        settings.setdefault("tasks", [POSITION])
        with within(origin):
            return {"evaluation": asdict(Evaluation(**settings))}

    def planned(
        self, plan: Plan, sweep: SweepFile, experiments: Sequence[Experiment], folder: Path | None
    ) -> Plan:
        saving = all(one.config["trainer.enable_checkpointing"] is not False for one in experiments)
        require(saving, "evaluate needs the runs' checkpoints.")
        if folder is None:
            return self.added_to(plan)
        evaluation = Evaluation(**self.settings["evaluation"])
        for architecture in {
            repr(one.model.architecture): one.model.architecture for one in experiments
        }.values():
            require_policies(
                architecture, list(filter(None, evaluation.policies)), experiments[0].run.skip_check
            )
        contexts = {one.model.longest_context for one in experiments}
        for one in {
            repr([point.record.inputs, one.model.architecture.shape.learned_positions]): one
            for point, one in zip(plan.points, experiments, strict=True)
        }.values():
            pose(evaluation, {one.attention: _examinee(one, min(contexts))})
        shortest = [min(contexts)] if len(contexts) > 1 else []
        name = f"evaluate-{digest([*_identity(evaluation), *shortest])[:10]}"
        return self.added_to(plan, folder=name, context=min(shortest, default=None))

    def jobs(self, plan: Plan, folder: Path) -> Iterator[Job]:
        for point, run in plan.finished_runs(folder):
            where = on_one_device([point], run.path / self.settings["folder"])
            yield Scoring(where, self.settings["evaluation"], self.settings["context"])

    def findings(self, results: SweepResults) -> Findings:
        scores, tasks, problems, rows = RunScores(), Tasks(), [], []
        for one, seed in [(point, seed) for point in results.points for seed in point.summaries]:
            folder = RunFolder(results.folder / one.point.runs[seed] / self.settings["folder"])
            if not (state := state_of(folder)).has_result:
                problems.append((one.point.label, str(seed), f"evaluation {state.name}", state.reason))
                continue
            summary = folder.read_summary()
            tasks[one, seed] = next(iter(summary["results"].values()))  # Those of the full cache.
            scores[one, seed] = {_name(row): _score(row) for row in summary["scores"]}
            rows += [row | {"model": one.point.label} for row in summary["scores"]]
        failed = any(row[2].endswith(FAILED) for row in problems)
        sections = [_length(results, tasks, scores)]
        if any(row.get("policy") for row in rows) and not (numbers := panels_of(_over_all_seeds(rows))).empty:
            figures = results.drawn(FIGURE, draw_against_bytes, numbers, results.draft.path, results.footnote)
            sections.append(Section("Cache policies", [BANDS], list(figures)))
        return Findings(sections, problems=problems, failed=failed, scores=scores)


MEASUREMENT = Evaluate


def _examinee(experiment: Experiment, context: int) -> Examinee:
    model, data = experiment.model, experiment.datamodule
    positions = model.architecture.shape.learned_positions
    return Examinee(model.tokenizer, context, positions, lambda: data if isinstance(data, Corpus) else None)


def _identity(evaluation: Evaluation) -> list[object]:
    """Its settings, with the content of each file in place of its name."""
    optional = ("dtype", "metadata", "confirm_run_unsafe_code", "kv_cache", "hide_question", "model")
    settings = {key: value for key, value in asdict(evaluation).items() if key not in optional or value}
    settings |= {"tasks": [task.partition("=")[0] for task in evaluation.tasks], "include_path": []}
    settings |= {"text": evaluation.text and Corpus(evaluation.text).source_digest(), "batch_tokens": None}
    if policies := [[one.to_dict(), one.plugin_digests] for one in evaluation.policies if one]:
        settings["kv_cache"] = policies
    # Scores on only the first passage of each document would not pair with these.
    settings |= {"passages": "all"} if POSITION in evaluation.tasks else {}
    folders = [Path(name).expanduser() for name in evaluation.include_path]
    files = [
        one
        for folder in folders
        for one in sorted(folder.rglob("*"))
        if one.is_file() and one.suffix != ".pyc"
    ]
    named = [task.partition("=")[2] for task in evaluation.qa_sets if "=" in task]
    for name in [*named, *(name for file in files for name in _data_files(file))]:
        with suppress(DataError):  # It is on the hub, or the task has been refused.
            files += find_files(name, "evaluate")
    return [settings, list(map(file_digest, files))]


def _data_files(task: Path) -> list[str]:
    """Those that a task file of the harness reads."""
    with suppress(yaml.YAMLError, AttributeError):
        settings = flatten(yaml.load(task.read_bytes(), yaml.BaseLoader) if task.suffix == ".yaml" else {})
        return [
            name
            for key, value in settings.items()
            if "data_files" in key or key.endswith("data_dir")
            for name in as_list(value)
        ]
    return []


def _name(row: dict[str, Any]) -> str:
    return f"{row['task']} {row['metric']}" + (f", {row['kv_cache']}" if row.get("policy") else "")


def _over_all_seeds(rows: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    seeds = defaultdict(list)
    for row in (row for row in rows if row["value"] is not None):
        seeds[row["model"], _name(row), row["digest"]].append(row)
    for alike in seeds.values():
        values = [row["value"] for row in alike]
        yield alike[0] | {"value": float(np.mean(values)), "ci95": mean_interval(values, UNLIMITED)}


def _score(row: dict[str, Any]) -> RunScore:
    return RunScore(row["value"], row["digest"], row["higher_is_better"], row["caveats"], row["examples"])


def _length(results: SweepResults, tasks: Tasks, scores: RunScores) -> Section:
    text = dict.fromkeys(
        f"Loss by position is over {one['context']:,} tokens of the same {one['examples']:,} "
        f"{one['unit']} at every position. The training context is {one['trained_context']:,}."
        for one in (run[POSITION] for run in tasks.values() if POSITION in run)
    )
    drawn = (
        ("position", draw_position, _losses(results, tasks, scores)),
        ("needle", draw_needles, _needles(results, tasks)),
    )
    figures = [
        path
        for name, draw, rows in drawn
        if rows
        for path in results.drawn(
            name, draw, pandas.DataFrame(rows), results.styles(), results.draft.path, results.footnote
        )
    ]
    return Section("Length", [*text, BANDS], figures)


def _losses(results: SweepResults, tasks: Tasks, scores: RunScores) -> list[dict[str, Any]]:
    losses, differences, within = [], [], f"{POSITION} loss_within"
    for one in results.points:
        reference = results.reference(one)
        ours, theirs = (_by_seed(tasks, point, POSITION) for point in (one, reference))
        shared = ours.keys() & theirs.keys() if one is not reference else ()
        paired = [
            seed
            for seed in shared
            if scores[one, seed][within].examples == scores[reference, seed][within].examples
        ]
        first: dict[str, Any] = next(iter(ours.values()), {"bins": []})
        for index, edges in enumerate(first["bins"]):
            place = {"line": one.point.label, "start": edges["start"], "end": edges["end"]}
            place["trained_context"] = first["trained_context"]
            values = {seed: run["bins"][index]["loss"] for seed, run in ours.items()}
            losses.append(
                place | {"quantity": "loss (nats per token)"} | _over_seeds(list(values.values()), POSITIVE)
            )
            if gaps := [values[seed] - theirs[seed]["bins"][index]["loss"] for seed in paired]:
                differences.append(
                    place | {"quantity": "difference from the baseline (nats)"} | _over_seeds(gaps, UNLIMITED)
                )
    return losses + differences


def _needles(results: SweepResults, tasks: Tasks) -> list[dict[str, Any]]:
    rows = []
    for one, task in ((one, task) for task in NEEDLES for one in results.points):
        runs = list(_by_seed(tasks, one, task).values())
        for index, at in enumerate(runs[0]["lengths"] if runs else ()):
            place = {"task": task, "line": one.point.label, "length": at["length"]}
            place["trained_context"] = runs[0]["trained_context"]
            rows.append(place | _over_seeds([run["lengths"][index]["accuracy"] for run in runs], SHARE))
    return rows


def _by_seed(tasks: Tasks, one: PointResults, task: str) -> dict[int, dict[str, Any]]:
    return {seed: run[task] for (point, seed), run in tasks.items() if point is one and task in run}


def _over_seeds(values: Sequence[float], limits: Interval) -> dict[str, Any]:
    low, high = mean_interval(values, limits) or (np.nan, np.nan)
    return {"n": len(values), "mean": float(np.mean(values)), "low": low, "high": high}
