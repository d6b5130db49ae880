"""`bench`: each point's speed and memory, timed in turns once nothing else runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pandas import DataFrame

from attention import require
from datamodules.cache import digest
from lightning_modules.experiment import Experiment
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.state import FAILED, state_of
from studies.bench import Bench, run_bench
from studies.bench.figure import draw
from studies.bench.study import require_precision
from studies.measurements.base import Findings, Measurement, Settings
from studies.page import Section, Table
from studies.report.prose.answer import Measure
from studies.report.results import SweepResults
from studies.report.tables import table_of, with_interval
from studies.sweep.file import SweepFile
from studies.sweep.plan import Plan
from studies.sweep.sections import read_section
from studies.sweep.worker import Job, on_one_device


@dataclass(frozen=True)
class Timing(Job):
    """A `bench` of these settings, by label."""

    points: dict[str, dict[str, Any]]
    bench: dict[str, Any]

    def work(self) -> None:
        experiments = {label: Experiment((), "bench", settings) for label, settings in self.points.items()}
        run_bench(experiments, Bench(**self.bench, device=self.device), self.folder)


class Speed(Measurement):
    """The plan adds the `folder` of its results."""

    alone = True

    @classmethod
    def read(cls, given: Any, origin: str) -> Settings:
        settings = read_section(given, ("contexts", "decode_batch", "repeats"), origin)
        for key, value in settings.items():
            values = value if isinstance(value, list) else [value]
            require(
                values
                and isinstance(value, list) == (key == "contexts")
                and all(type(n) is int and n > 0 for n in values),
                f"{origin}: contexts is a list of positive whole numbers, and the others are one each.",
            )
        return {"bench": settings}

    def planned(
        self, plan: Plan, sweep: SweepFile, experiments: Sequence[Experiment], folder: Path | None
    ) -> Plan:
        """The points take turns, so any change to one of them times all again."""
        for experiment in experiments:
            require_precision(experiment)
        earlier = Plan.begun_in(folder)
        stored = earlier.measurements.get(self.key, {}) if earlier else {}
        if earlier and stored.get("bench") == self.settings["bench"] and _timed(earlier) == _timed(plan):
            return self.added_to(plan, folder=stored["folder"])
        timed = [(one.label, one.record.digest(one.record.rounding)) for one in plan.points]
        return self.added_to(plan, folder=f"bench/{digest([self.settings, timed])[:10]}")

    def jobs(self, plan: Plan, folder: Path) -> Iterator[Job]:
        points = {point.label: point.settings for point in plan.points}
        yield Timing(
            on_one_device(plan.points, folder / self.settings["folder"]), points, self.settings["bench"]
        )

    def findings(self, results: SweepResults) -> Findings:
        state = state_of(folder := RunFolder(results.folder / self.settings["folder"]))
        if not state.has_result:
            return Findings(
                problems=[("speed", "", state.name, state.reason)] * bool(state.reason),
                failed=state.name == FAILED,
            )
        timed = folder.read_summary()
        text = (
            f"The points took turns on one {timed['device']} device, on random tokens. A speed is the "
            "median, with the range of the turns. Prefill and decoding are for a batch of "
            f"{timed['decode_batch']}."
        )
        missing = [f"Out of memory: {', '.join(timed['out_of_memory'])}."] if timed["out_of_memory"] else []
        frames = [DataFrame(timed[name]) for name in ("training", "decoding")]
        figures = results.drawn("bench", draw, *frames, results.draft.path, results.styles())
        summary = {key: timed[key] for key in ("training", "decoding", "out_of_memory")}
        section = Section("Speed", [text, *missing], figures, [_table(results, timed)])
        return Findings([section], {self.key: summary}, measures=_measures(results, timed))


MEASUREMENT = Speed


def _timed(plan: Plan) -> list[object]:
    """Points with the same runs are the same experiment, but may differ in what makes it fast."""
    return [
        (
            one.label,
            one.runs,
            one.trials,
            one.settings["model"],
            one.settings.get("micro_batch_size"),
            one.settings["trainer"],
        )
        for one in plan.points
    ]


def _measures(results: SweepResults, timed: dict[str, Any]) -> list[Measure]:
    points, context = {one.point.label: one for one in results.points}, _longest(timed)

    def measure(title: str, work: str, rows: list[dict[str, Any]], key: str) -> Measure:
        own = {points[row["label"]]: row for row in rows if row.get(key)}
        speeds = {one: row[key] for one, row in own.items()}
        ranges = {one: (row[f"{key}_low"], row[f"{key}_high"]) for one, row in own.items()}
        return Measure(
            title, (f"slower {work}", f"faster {work}"), speeds, True, "{:,.0f}".format, ranges=ranges
        )

    decoding = [row for row in timed["decoding"] if row["context"] == context]
    return [
        measure("training tokens/s", "training", timed["training"], "tokens_per_second"),
        measure(f"decoding tokens/s at {context:,}", "decoding", decoding, "decode_tokens_per_second"),
    ]


def _longest(timed: dict[str, Any]) -> int:
    return int(max(row["context"] for row in timed["decoding"]))


def _table(results: SweepResults, timed: dict[str, Any]) -> Table:
    """Training, and the longest context that was timed."""

    def speed(row: dict[str, Any], key: str) -> str:
        return with_interval(row[key], (row[f"{key}_low"], row[f"{key}_high"]), ",.0f") if row else ""

    context = _longest(timed)
    longest = {row["label"]: row for row in timed["decoding"] if row["context"] == context}
    rows = []
    for row in timed["training"]:
        decoding = longest.get(row["label"], {})
        speeds = [speed(decoding, f"{stage}_tokens_per_second") for stage in ("prefill", "decode")]
        cache = f"{decoding['cache_bytes'] / 1e6:,.2f}" if decoding else ""
        rows.append(
            [row["label"], speed(row, "tokens_per_second"), f"{row['peak_bytes'] / 1e6:,.0f}", *speeds, cache]
        )
    at_context = (f"{name} at {context:,}" for name in ("prefill tokens/s", "decoding tokens/s", "cache MB"))
    return table_of(results, "speed", ("point", "training tokens/s", "training peak MB", *at_context), rows)
