"""What a sweep's folder is to hold, as `plan.json` stores it."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from attention import ConfigError, require
from datamodules.io.atomic import write_text
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.state import state_of
from lightning_modules.migrations import FORMAT
from lightning_modules.migrations.plans import upgraded_plan
from lightning_modules.records.record import Record
from studies.sweep.file import ATTENTION
from studies.sweep.sections import Tuning
from studies.sweep.sizing import Match
from studies.verdicts import Looks

PLAN_FILE = "plan.json"
RUNS_FOLDER, TUNING_FOLDER = "runs", "tuning"
PAIRS = "data.pairs"


@dataclass(frozen=True)
class Point:
    """One arm at one place on its axes.

    Attributes:
        settings: All of `fit`'s, but the seed and the folder. The rates are those before `lr_factor`.
        sizes: `describe`'s counts, and the shape.
        tokens: Positions that one run trains on.
        runs: Each seed's folder, inside the sweep's.
        record: That of its runs, but for their seed and `lr_factor`. Without a folder it has no inputs.
        reference: The index of the baseline's point that this one is compared with.
        checked: What the plugin's checks found, so that no run repeats them.
        check_skipped: The plan was made without those checks.
        display: What the report calls the arm, if not by its name.
        shorter: For each seed, the folders of the same run with fewer steps, longest first.
        trials: The folder of the tuning run at each factor that has been planned so far.
        trial_record: The `record` of those.
        lr_factor: The factor that tuning chose. Until it has, `runs` holds names that no folder gets.
        lr_at_edge: No factor beyond that one was tried.
    """

    arm: str
    axes: dict[str, Any]
    settings: dict[str, Any]
    sizes: dict[str, int]
    tokens: int
    runs: dict[int, str] = field(default_factory=dict)
    record: Record = field(default_factory=Record)
    reference: int = 0
    checked: dict[str, str] = field(default_factory=dict)
    check_skipped: bool = False
    display: str = ""
    shorter: dict[int, list[str]] = field(default_factory=dict)
    trials: dict[float, str] = field(default_factory=dict)
    trial_record: Record = field(default_factory=Record)
    lr_factor: float | None = None
    lr_at_edge: bool | None = None

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Point":
        """JSON's keys are text."""
        kinds = {"runs": int, "shorter": int, "trials": float}
        keyed: dict[str, Any] = {
            name: {kind(key): one for key, one in stored.get(name, {}).items()}
            for name, kind in kinds.items()
        }
        keyed |= {name: Record(**stored.get(name, {})) for name in ("record", "trial_record")}
        return cls(**stored | keyed)

    def waiting(self, seeds: Iterable[int]) -> "Point":
        """With these seeds, before its learning rate is chosen."""
        return replace(self, runs={seed: f"{RUNS_FOLDER}/{self.folder_name}-seed{seed}" for seed in seeds})

    @property
    def folder_name(self) -> str:
        return re.sub(r"[^\w.=+-]+", "-", replace(self, display="").label)[:80]

    @property
    def attention(self) -> str:
        return str(self.settings["model"]["attention"]["name"])

    @property
    def family(self) -> str:
        """The arm, told apart by attention where that is an axis."""
        name = self.display or self.arm
        return f"{name} {self.attention}" if ATTENTION in self.axes else name

    @property
    def label(self) -> str:
        return self.label_without(None)

    def label_without(self, axis: str | None) -> str:
        """The name of the line that runs along this axis."""
        return " ".join(
            [
                self.display or self.arm,
                *(f"{axis_name(key)}={spelled(value)}" for key, value in self.axes.items() if key != axis),
            ]
        )


@dataclass(frozen=True)
class Plan:
    """Runs of a folder's earlier plans stay there, and are not reported.

    Attributes:
        highlight: The arms that stand out in the report. By default those with a plugin.
        measurements: The settings of each, by its key.
        parts: The plans of the sweeps that measurements add, by their subfolders.
    """

    points: list[Point]
    baseline: str
    match: Match | None = None
    tuning: Tuning | None = None
    highlight: list[str] = field(default_factory=list)
    measurements: dict[str, dict[str, Any]] = field(default_factory=dict)
    parts: dict[str, "Plan"] = field(default_factory=dict)
    looks: Looks | None = None

    def save(self, folder: Path) -> None:
        for plan, place in self.with_parts(folder):
            write_text(place / PLAN_FILE, json.dumps({"format": FORMAT, **asdict(plan)}, indent=1) + "\n")

    def with_parts(self, folder: Path) -> list[tuple["Plan", Path]]:
        """This plan and its parts, each with its folder."""
        return [(self, folder), *((part, folder / name) for name, part in self.parts.items())]

    def is_ready(self, point: Point) -> bool:
        """Whether the point's learning rate is known."""
        return self.tuning is None or point.lr_factor is not None

    def finished_runs(self, folder: Path) -> list[tuple[Point, RunFolder]]:
        runs = [(point, RunFolder(folder / name)) for point in self.points for name in point.runs.values()]
        return [(point, run) for point, run in runs if state_of(run).has_result]

    @classmethod
    def load(cls, folder: Path) -> "Plan":
        path = folder / PLAN_FILE
        require(path.is_file(), f"{folder} is not a sweep's folder: it has no {PLAN_FILE}.")
        try:
            return cls._from_dict(upgraded_plan(json.loads(path.read_bytes()), path))
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError) as error:
            raise ConfigError(f"{path} is damaged. Run the sweep's command again to rewrite it.") from error

    @classmethod
    def begun_in(cls, folder: Path | None) -> "Plan | None":
        """That of an earlier command, if the folder has one."""
        with suppress(ConfigError):
            return cls.load(folder) if folder else None
        return None

    @classmethod
    def _from_dict(cls, stored: dict[str, Any]) -> "Plan":
        return cls(
            [Point.from_dict(point) for point in stored["points"]],
            stored["baseline"],
            stored["match"] and Match(**stored["match"]),
            Tuning(**stored["tuning"]) if stored.get("tuning") else None,
            stored.get("highlight", []),
            stored["measurements"],
            {name: cls._from_dict(part) for name, part in stored["parts"].items()},
            Looks(**stored["looks"]) if stored.get("looks") else None,
        )


def axis_name(key: str) -> str:
    if key == PAIRS:
        return "pairs"
    return key.removesuffix(".name").removeprefix("model.").removeprefix("attention.").removeprefix("shape.")


def spelled(value: Any) -> str:
    if (
        isinstance(value, list)
        and value
        and all(isinstance(one, Mapping) and "class_path" in one for one in value)
    ):
        return "+".join(f"{one['class_path']}({spelled(one.get('init_args', {}))})" for one in value)
    if isinstance(value, Mapping):
        return ",".join(f"{key}:{spelled(inner)}" for key, inner in value.items())
    # A product of rates has noise in its last digits.
    return (
        value
        if isinstance(value, str)
        else json.dumps(float(f"{value:.15g}") if type(value) is float else value)
    )
