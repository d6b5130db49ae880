"""Puts runs that were made separately into one plan, by their records."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from attention import require
from decoder import Description, Shape
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.state import STATE_FILE, state_of
from lightning_modules.migrations.folders import with_texts_told
from lightning_modules.migrations.sizes import with_later_sizes
from lightning_modules.records.record import SEED, Record, differing
from lightning_modules.settings.assignments import DERIVED
from studies.sweep.file import MAX_LABEL
from studies.sweep.plan import PLAN_FILE, Plan, Point, axis_name, spelled

MAX_IN_LABEL = 2


def gather(references: Sequence[Path], baseline: Path | None = None) -> tuple[Plan, list[tuple[str, ...]]]:
    """Runs that differ only in their seed become one point. By default the first is the baseline.

    Also returns the runs that are left out, as rows of a folder, a seed, a state and a cause.
    """
    groups: list[tuple[Record, Point]] = []
    left_out: list[tuple[str, ...]] = []
    given = [*([baseline] if baseline else []), *references]
    runs = list({run.path.resolve(): run for reference in given for run in _runs_in(reference)}.values())
    for run, record in zip(
        runs, with_texts_told([run.read_record() or Record() for run in runs]), strict=True
    ):
        state, settings, seed = state_of(run), run.read_config(), int(record.settings.get(SEED, 0))
        if not state.has_result or not settings:
            left_out.append(
                (str(run.path), str(seed), state.name, state.reason or "It has no result, or no config.")
            )
            continue
        point = next((point for other, point in groups if not other.differences(record, [SEED])), None)
        if point is None:
            groups.append((record, point := _point(settings, run.read_summary())))
        if seed in point.runs:
            left_out.append(
                (str(run.path), str(seed), "repeated", f"{point.runs[seed]} has the same settings and seed.")
            )
        point.runs.setdefault(seed, str(run.path.resolve()))
    require(groups, "None of these runs has finished, so there is nothing to compare.")
    require(
        not baseline
        or any(Path(run).is_relative_to(baseline.resolve()) for run in groups[0][1].runs.values()),
        f"The baseline {baseline} has no finished run.",
    )
    points = _named(groups)
    return Plan(points, points[0].arm), left_out


def _runs_in(folder: Path) -> Iterator[RunFolder]:
    """A run, the runs of a sweep, or those directly inside the folder."""
    require(folder.is_dir(), f"There is no folder {folder}.")
    if (folder / PLAN_FILE).is_file():
        plan = Plan.load(folder)
        points = sorted(plan.points, key=lambda point: point.arm != plan.baseline)
        paths = [folder / run for point in points for run in point.runs.values()]
    else:
        paths = [folder] if _is_run(folder) else sorted(filter(_is_run, folder.iterdir()))
    require(
        paths, f"{folder} is not a sweep's folder, since it has no {PLAN_FILE}, and it holds no run of `fit`."
    )
    return map(RunFolder, paths)


def _is_run(folder: Path) -> bool:
    return folder.is_dir() and (RunFolder(folder).holds_training() or (folder / STATE_FILE).exists())


def _point(settings: dict[str, Any], summary: dict[str, Any]) -> Point:
    shape, data = Shape(**settings["model"]["shape"]), settings["data"]
    sizes = {"layers": shape.layers, "width": shape.width, "heads": shape.heads, "head_dim": shape.head_size}
    sizes |= {"ffn_width": shape.ffn_size} | {
        field.name: summary.get(field.name, 0) for field in fields(Description)
    }
    sizes["vocab_size"] = summary.get("vocab_size") or data.get("vocab_size")
    context = data.get("context") or summary["data"].get("context")
    fork = summary.get("lineage", [{"step": 0, "tokens": 0}])[-1]
    steps = summary["steps"] - fork["step"]
    tokens = fork["tokens"] + steps * data["batch_size"] * context if context else summary["tokens"]
    own = {key: value for key, value in settings.items() if key != DERIVED}
    return Point("", {}, own, with_later_sizes(sizes, own, context or 1), tokens)


def _named(groups: list[tuple[Record, Point]]) -> list[Point]:
    """By the attention. Points that share one add the few settings that tell them apart, or a folder."""
    names: list[str] = []
    for record, point in groups:
        keys = [
            key
            for key in differing([one for one, other in groups if other.attention == point.attention])
            if key != SEED
        ]
        settings = [f"{axis_name(key)}={spelled(record.settings.get(key))}" for key in keys if "." in key]
        name = " ".join([point.attention, *settings])
        if keys and (not 0 < len(settings) <= MAX_IN_LABEL or name in names or len(name) > MAX_LABEL):
            name = f"{point.attention} ({Path(next(iter(point.runs.values()))).name})"
        names.append(f"{name} {len(names) + 1}" if name in names else name)
    return [replace(point, arm=name) for name, (_, point) in zip(names, groups, strict=True)]
