"""Puts runs that were made separately into one plan, and finds the settings in which points differ."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from attention import require
from decoder import Description, Shape
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.state import RECORD, state_of
from lightning_modules.settings.assignments import DERIVED
from studies.sweep.identity import decisive
from studies.sweep.plan import PLAN_FILE, Plan, Point, axis_name, spelled

# How a run was made or watched, which leaves its result the same but for rounding.
PROCEDURE = (
    *(
        "ckpt_path",
        "sample_prompts",
        "sample_tokens",
        "micro_batch_size",
        "fsdp_reduce_once",
        "qa",
        "qa_limit",
    ),
    *("model.kernel", "model.compile", "model.activation_checkpointing"),
)
DECISIVE_OF_TRAINER = (
    "max_steps",
    "precision",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "limit_val_batches",
)
MAX_IN_LABEL = 2
# Points without a value for a key, as for another attention's argument, have this.
ABSENT = ""


def experiment_of(settings: dict[str, Any], summary: dict[str, Any]) -> dict[str, Any]:
    """What a run's result depends on but its seed, by dotted key. Texts and plugins count by content."""
    found = {
        key: value
        for key, value in decisive(settings).items()
        if key not in PROCEDURE
        and (not key.startswith("trainer.") or key.removeprefix("trainer.") in DECISIVE_OF_TRAINER)
    }
    data = summary.get("data", {})
    found |= {"trainer.precision": summary.get("precision"), "plugin's code": summary.get("plugin_digest")}
    found |= {
        f"{side} {unit}": data.get(f"{key}_{unit}")
        for side, key in (("training", "train"), ("validation", "validation"))
        for unit in ("bytes", "tokens")
    }
    found |= {
        "training text": data.get("train_digest"),
        "validation text": data.get("validation_digest", "")[:10] or None,
    }
    for key in ("model.seed", "data.seed"):
        found[key] = None if found.get(key) == settings.get("seed_everything") else found.get(key)
    return {key: value for key, value in found.items() if value is not None}


def differing(experiments: Sequence[dict[str, Any]]) -> list[str]:
    """The keys that do not have one value in all."""
    keys = dict.fromkeys(key for one in experiments for key in one)
    return [key for key in keys if len({repr(one.get(key, ABSENT)) for one in experiments}) > 1]


def gather(references: Sequence[Path], baseline: Path | None = None) -> tuple[Plan, list[tuple[str, ...]]]:
    """Runs that differ only in their seed become one point. By default the first is the baseline.

    Also returns the runs that are left out, as rows of a folder, a seed, a state and a cause.
    """
    groups: list[tuple[dict[str, Any], Point]] = []
    left_out: list[tuple[str, ...]] = []
    given = [*([baseline] if baseline else []), *references]
    for run in {run.path.resolve(): run for reference in given for run in _runs_in(reference)}.values():
        state, settings = state_of(run), run.read_config()
        seed = int((settings or {}).get("seed_everything", 0))
        if not state.has_result or not settings:
            left_out.append(
                (str(run.path), str(seed), state.name, state.reason or "It has no result, or no config.")
            )
            continue
        experiment = experiment_of(settings, summary := run.read_summary())
        point = next((point for other, point in groups if not differing([other, experiment])), None)
        if point is None:
            groups.append((experiment, point := _point(settings, summary)))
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
    if not all(point.validation for point in points):  # Released runs have only their settings to go by.
        points = [replace(point, validation="") for point in points]
    return Plan(points, points[0].arm, None, False), left_out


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
    return folder.is_dir() and (RunFolder(folder).holds_training() or (folder / RECORD).exists())


def _point(settings: dict[str, Any], summary: dict[str, Any]) -> Point:
    shape, data = Shape(**settings["model"]["shape"]), settings["data"]
    sizes = {"layers": shape.layers, "width": shape.width, "heads": shape.heads, "head_dim": shape.head_size}
    sizes |= {"ffn_width": shape.ffn_size} | {
        field.name: summary.get(field.name, 0) for field in fields(Description)
    }
    sizes["vocab_size"] = summary.get("vocab_size") or data.get("vocab_size")
    context = data.get("context") or summary["data"].get("context")
    tokens = summary["steps"] * data["batch_size"] * context if context else summary["tokens"]
    own = {key: value for key, value in settings.items() if key != DERIVED}
    return Point("", {}, own, sizes, tokens, validation=summary["data"].get("validation_digest", ""))


def _named(groups: list[tuple[dict[str, Any], Point]]) -> list[Point]:
    """By the attention. Points that share one add the few settings that tell them apart, or a folder."""
    names: list[str] = []
    for experiment, point in groups:
        keys = differing([one for one, other in groups if other.attention == point.attention])
        settings = [f"{axis_name(key)}={spelled(experiment.get(key))}" for key in keys if "." in key]
        name = " ".join([point.attention, *settings])
        if keys and (not 0 < len(settings) <= MAX_IN_LABEL or name in names):
            name = f"{point.attention} ({Path(next(iter(point.runs.values()))).name})"
        names.append(f"{name} {len(names) + 1}" if name in names else name)
    return [replace(point, arm=name) for name, (_, point) in zip(names, groups, strict=True)]
