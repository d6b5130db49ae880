"""Expands a sweep file into runs, and validates each before any starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from attention import ConfigError, LayerSpec, PluginError, Recipe, require
from datamodules import DataError
from datamodules.progress import progress, say
from decoder import Shape
from lightning_modules.experiment import Experiment
from lightning_modules.experiment.gate import check_plugin
from lightning_modules.experiment.recording import record_of, record_without_inputs
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.runs import check_settings
from lightning_modules.experiment.stages import set_up_data
from lightning_modules.records.caveats import UNCHECKED
from lightning_modules.records.record import INIT, Record
from lightning_modules.settings.plain import flatten
from studies.measurements.base import asked_in
from studies.sweep.file import ATTENTION, Arm, SweepFile
from studies.sweep.known_runs import KnownRuns
from studies.sweep.plan import RUNS_FOLDER, Plan, Point, spelled
from studies.sweep.running.rounds import advance
from studies.sweep.sections import Tuning
from studies.sweep.sizing import SHAPE_AXES, Match, Sizer
from studies.sweep.tuning import require_tunable


def make_plan(sweep: SweepFile, folder: Path | None, accelerator: str = "auto") -> Plan:
    """The plan for this folder. Without one, no text is read and the runs' names are not final.

    Args:
        accelerator: That of the runs that name none.
    """
    measurements, earlier = asked_in(sweep), Plan.begun_in(folder)
    begun_with = _first_weights(earlier, folder)
    places = [(arm, axes) for arm in sweep.arms for axes in sweep.grid(arm)]
    # One device unless more are asked for: the others are there for other runs.
    flags = [
        "--trainer.devices=1",
        f"--trainer.accelerator={accelerator}",
        *(f"--{INIT}={rule}" for rule in begun_with),
        *(f"--config={one}" for one in sweep.base),
    ]
    made: dict[str, Experiment] = {}
    cells = [
        _Cell(sweep, arm, axes, flags, made) for arm, axes in progress("Reading points", places, unit="point")
    ]
    points, experiments = [], []
    for cell in progress("Sizing points", cells, unit="point"):
        reference = cell.reference_among(cells)
        with cell.named():
            experiment = cell.sized(cells[reference])
            cell.require_axes_in(experiment)
            check_settings(experiment)
            check_plugin(experiment, experiment.precision)
            if sweep.tuning:
                require_tunable(experiment)
            if folder:
                set_up_data(experiment, "fit")
            record = record_of(experiment) if folder else record_without_inputs(experiment)
        points.append(_point(cell, experiment, reference, record))
        experiments.append(experiment)
    known = KnownRuns(folder, RUNS_FOLDER, points)
    points = [
        point.waiting(cell.arm.seeds) if sweep.tuning else known.place(point, experiment, cell.arm.seeds)
        for point, cell, experiment in zip(points, cells, experiments, strict=True)
    ]
    own = [one.config[INIT] for one in experiments if not one.model.predecessor and INIT not in sweep.shared]
    for rule in begun_with.intersection(own):
        say(
            f"{folder} was begun with --{INIT}={rule}, which its new runs take too. To train all again under "
            f"today's default, which is fairer to recurrent layers, pass --{INIT}={LayerSpec.init}."
        )
    tuning = _as_begun(sweep.tuning, earlier)
    plan = Plan(points, sweep.baseline, sweep.match, tuning, list(sweep.highlight), looks=sweep.looks)
    plan = advance(plan, folder)
    for measurement in measurements:
        plan = measurement.planned(plan, sweep, experiments, folder)
    return plan


def _first_weights(earlier: Plan | None, folder: Path | None) -> set[str]:
    """The rule that a sweep began with, if it had one for all its points, and that is not the default."""
    runs = folder.glob("*/*-seed*") if folder else ()  # They tell where the plan is lost.
    configs = (
        [one.settings for one in earlier.points]
        if earlier
        else [RunFolder(run).read_config() for run in runs]
    )
    rules = {config["model"].get("init") for config in configs if config}
    return rules - {None, LayerSpec.init} if len(rules) == 1 else set()


def _as_begun(tuning: Tuning | None, earlier: Plan | None) -> Tuning | None:
    if tuning is None or tuning.interpolate is not None:
        return tuning
    return replace(tuning, interpolate=earlier.tuning.interpolate if earlier and earlier.tuning else True)


class _Cell:
    """A point before its shape is solved. Those along a shape axis start from one experiment in `made`."""

    def __init__(
        self, sweep: SweepFile, arm: Arm, axes: dict[str, Any], flags: list[str], made: dict[str, Experiment]
    ) -> None:
        self.sweep, self.arm, self.axes, self.flags, self.made = sweep, arm, axes, flags, made
        moves = [(key, value) for key, value in axes.items() if key in SHAPE_AXES]
        with self.named():
            require(len(moves) < 2, "One shape axis moves at a time. Give each an arm of its own.")
            self.move = moves[0] if moves else None
            self.experiment = self._experiment({})

    @contextmanager
    def named(self) -> Iterator[None]:
        try:
            yield
        except PluginError:
            raise
        except (ConfigError, DataError) as error:
            place = "".join(f", {key}={spelled(value)}" for key, value in self.axes.items())
            raise ConfigError(f"Arm {self.arm.name}{place}: {error}") from error

    def reference_among(self, cells: list["_Cell"]) -> int:
        """The baseline's point that agrees on most axes. Along its own axes, the baseline has its first."""
        own = self.arm.settings if self.arm.name == self.sweep.baseline else {}
        settings = flatten(self.experiment.config.nested(derived=False)) | self.arm.settings | self.axes
        shared = [(key, value) for key, value in settings.items() if key not in own]
        candidates = [index for index, cell in enumerate(cells) if cell.arm.name == self.sweep.baseline]
        return max(candidates, key=lambda index: sum(pair in cells[index].axes.items() for pair in shared))

    def sized(self, reference: "_Cell") -> Experiment:
        match = self.sweep.match
        if not match and not self.move:
            return self.experiment
        sizer = self._sizer()
        owner = reference._sizer() if match and self.arm.name != self.sweep.baseline else sizer
        target = owner.size(owner.architecture.shape)
        shape = (
            sizer.moved(*self.move, target) if self.move else sizer.matched(target, (match or Match()).vary)
        )
        before = asdict(sizer.architecture.shape)
        changes = {key: value for key, value in asdict(shape).items() if value != before[key]}
        return self._experiment({"model.shape": changes}) if changes else self.experiment

    def require_axes_in(self, experiment: Experiment) -> None:
        """A point must be what its label says."""
        settings = flatten(experiment.config.nested(derived=False))
        for key, value in self.axes.items():
            if key.startswith(("model.shape.", "model.attention.")) and key != ATTENTION:
                require(
                    isinstance(value, dict) or settings.get(key) == value,
                    f"{key} does not reach the run, since `match`, a shape axis or the arm's attention "
                    "replaces it.",
                )

    def _sizer(self) -> Sizer:
        # Without derived sizes, which must follow the ones that move.
        model, given = self.experiment.model, self.experiment.config.nested(derived=False)["model"]
        architecture = replace(
            model.architecture, attention=Recipe.parse(given["attention"]), shape=Shape(**given["shape"])
        )
        return Sizer(architecture, model.context, (self.sweep.match or Match()).params)

    def _experiment(self, solved: dict[str, Any]) -> Experiment:
        shared = {key: value for key, value in self.sweep.shared.items() if key not in self.arm.settings}
        layers = [
            {key: self.axes.get(key, value)}
            for key, value in (*shared.items(), *self.arm.settings.items())
            if key not in SHAPE_AXES
        ]
        # Naming an attention discards earlier arguments, and those in `set` are then meant for the arm's.
        layers.sort(key=lambda layer: ATTENTION in self.sweep.shared or ATTENTION not in layer)
        if (key := repr([layers, solved])) not in self.made:
            self.made[key] = Experiment(self.flags, overrides=[*layers, solved])
        return self.made[key]


def _point(cell: _Cell, experiment: Experiment, reference: int, record: Record) -> Point:
    model, shape = experiment.model, experiment.model.architecture.shape
    sizes = {"layers": shape.layers, "width": shape.width, "heads": shape.heads, "head_dim": shape.head_size}
    sizes |= {
        "ffn_width": shape.ffn_size,
        "context": model.context,
        "vocab_size": model.architecture.vocab_size,
        **asdict(model.description),
    }
    tokens = experiment.config["trainer.max_steps"] * model.data.batch_size * model.data.context
    return Point(
        cell.arm.name,
        cell.axes,
        experiment.config.nested(derived=False),
        sizes,
        tokens,
        record=record,
        reference=reference,
        checked=experiment.checked,
        check_skipped=UNCHECKED in model.caveats,
        display=cell.arm.label,
    )
