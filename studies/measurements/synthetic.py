"""`synthetic`: each point's mechanism on small generated tasks, as a sweep for each task."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas

from attention import ConfigError, PluginError, require
from lightning_modules.experiment import Experiment
from lightning_modules.recall import ACCURACY, BEYOND
from lightning_modules.reporting.figures import literal, new_figure
from lightning_modules.settings.config_files import read_config
from lightning_modules.settings.plain import as_list, flatten
from studies.measurements.base import Findings, Measurement, Settings
from studies.measurements.recall import recall_sweep
from studies.page import Section, Table
from studies.report.evidence import Evidence
from studies.report.results import SweepResults
from studies.sweep.file import SweepFile
from studies.sweep.plan import Plan
from studies.sweep.planning import make_plan
from studies.sweep.running.training import training_jobs
from studies.sweep.sections import read_section
from studies.sweep.worker import Job

STATE_TRACKING = ("parity", "s3")
SOLVED = 0.95
TEXT = (
    "Each attention trains a small model of its own on each task, and the picture gives its mean accuracy. "
    "State tracking is scored beyond the training length. A seed tends to learn a task or not, so the table "
    f"gives each, and how many reached {SOLVED}."
)


class SyntheticTasks(Measurement):
    @classmethod
    def read(cls, given: Any, origin: str) -> Settings:
        given = {"tasks": given} if isinstance(given, list | str) else given
        settings = read_section(given, ("tasks", "set", "seeds", "tune", "arms"), origin)
        tasks = as_list(settings.get("tasks", list(STATE_TRACKING)))
        require(
            tasks
            and all(isinstance(one, str) for one in tasks)
            and len(set(map(_name, tasks))) == len(tasks),
            f"{origin}: tasks lists different names, such as parity, or config files of your own.",
        )
        return {"tune": False} | settings | {"tasks": tasks}

    def planned(
        self, plan: Plan, sweep: SweepFile, experiments: Sequence[Experiment], folder: Path | None
    ) -> Plan:
        parts, arms = dict(plan.parts), {}
        for task in self.settings["tasks"]:
            base, name = task if Path(task).suffix or "/" in task else f"synthetic/{task}", _name(task)
            try:
                layers = flatten(read_config(base)).get("model.shape.layers", 2)
                own, arms[name] = recall_sweep(self.settings, sweep, plan.points, base, layers)
                parts[_part(name)] = make_plan(own, folder and folder / _part(name))
            except PluginError:
                raise
            except ConfigError as error:
                remedy = "The sweep's synthetic section can set the shape, and each arm's arguments."
                raise ConfigError(f"The task {name}: {str(error).replace('`', '')} {remedy}") from error
        return replace(self.added_to(plan, arms_of=arms), parts=parts)

    def jobs(self, plan: Plan, folder: Path) -> Iterator[Job]:
        for part in map(_part, self.settings["arms_of"]):
            yield from training_jobs(plan.parts[part], folder / part, f"{folder.resolve().name}-{part}")

    def findings(self, results: SweepResults) -> Findings:
        plan, rows, failed = results.plan, [], False
        problems: list[Sequence[str]] = []
        tasks = {name: (_part(name), arms) for name, arms in self.settings["arms_of"].items()}
        recall = (
            {"recall": ("recall", plan.measurements["recall"].get("arms_of", {}))}
            if "recall" in plan.parts
            else {}
        )
        for name, (part, arms) in (recall | tasks).items():
            own = SweepResults.drafted(plan.parts[part], results.folder / part, results.draft)
            by_arm = {one.point.arm: one for one in own.points}
            for point in plan.points:
                found = by_arm.get(arms.get(point.label, point.arm))
                for seed, run in found.summaries.items() if found else ():
                    task = f"{name}, beyond" if BEYOND in run else name
                    rows.append(
                        {
                            "attention": point.label,
                            "task": task,
                            "seed": seed,
                            "accuracy": run.get(BEYOND, run[ACCURACY]),
                        }
                    )
            if name in tasks:
                evidence = Evidence.of(own)
                problems, failed = [*problems, *evidence.problems(f"{name}: ")], failed or evidence.failed
        if not rows:
            return Findings(problems=problems, failed=failed)
        numbers = pandas.DataFrame(rows)
        figures = results.drawn("tasks", _draw, results, numbers)
        section = Section(
            "Synthetic tasks",
            [TEXT],
            figures,
            [_table(numbers, [one.point.label for one in results.highlighted])],
        )
        return Findings([section], {self.key: rows}, problems, failed)


MEASUREMENT = SyntheticTasks


def _name(task: str) -> str:
    return Path(task).stem


def _part(name: str) -> str:
    return f"synthetic-{name}"


def _by_task(numbers: pandas.DataFrame, how: Any) -> pandas.DataFrame:
    return numbers.pivot_table("accuracy", "attention", "task", how, sort=False)


def _table(numbers: pandas.DataFrame, highlighted: list[str]) -> Table:
    def spelled(each: pandas.Series) -> str:
        return f"{' '.join(f'{one:.2f}' for one in each)} ({(each >= SOLVED).sum()} of {len(each)})"

    cells = _by_task(numbers, spelled).fillna("")
    return Table(("attention", *cells.columns), list(cells.itertuples(name=None)), "tasks", highlighted)


def _draw(results: SweepResults, numbers: pandas.DataFrame) -> Path:
    means = _by_task(numbers, "mean")
    figure, (axes,) = new_figure(size=(2.6 + 1.1 * means.shape[1], 1.0 + 0.4 * len(means)))
    axes.imshow(means.to_numpy(dtype=float), cmap="Blues", vmin=0, vmax=1.15, aspect="auto")
    for row, values in enumerate(means.to_numpy(dtype=float)):
        for column, value in enumerate(values):
            said, colour = "" if pandas.isna(value) else f"{value:.2f}", "white" if value > 0.7 else "black"
            axes.text(column, row, said, ha="center", va="center", color=colour)
    axes.set_xticks(range(means.shape[1]), [literal(one).replace(", ", ",\n") for one in means.columns])
    axes.set_yticks(range(len(means)), list(map(literal, means.index)))
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.grid(False)
    axes.spines[:].set_visible(False)
    return results.save(figure, numbers, "tasks")
