"""`recall`: each point's mechanism on MQAR, as a sweep of its own."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from attention import ConfigError, PluginError, Recipe, require
from datamodules.progress import say
from lightning_modules.experiment import Experiment
from lightning_modules.records.record import differing
from lightning_modules.reporting.figures import write_csv
from lightning_modules.settings.plain import as_list, flatten
from studies.measurements.base import Findings, Measurement, Settings
from studies.page import Section
from studies.report.evidence import Evidence
from studies.report.outcome import ACCURACY
from studies.report.prose.answer import Measure
from studies.report.prose.setup import setup
from studies.report.prose.wording import listed
from studies.report.results import SweepResults
from studies.report.sections import recall_section
from studies.report.tables import results_table, rivals_table
from studies.sweep.file import Arm, SweepFile, read_seeds, read_settings, require_sound
from studies.sweep.plan import PAIRS, Plan, Point, axis_name, spelled
from studies.sweep.planning import make_plan
from studies.sweep.running.training import training_jobs
from studies.sweep.sections import Tuning, read_match, read_section, read_tuning, require_known
from studies.sweep.worker import Job

# What makes a point's mechanism, under `model`, beside the settings of its shape in which the points differ.
MECHANISM = ("attention", "window", "layer_groups", "kernel")
# These stay those of the recall config, unless an arm sets them.
SIZES = tuple(f"model.shape.{name}" for name in ("layers", "width", "heads", "head_dim", "ffn_width"))
INHERITED = ("plugin", "skip_check", "wandb", "wandb_project")
MIXED, SINGLE = "recall/mixed", "recall/mqar"


class Recall(Measurement):
    @classmethod
    def read(cls, given: Any, origin: str) -> Settings:
        return read_section(given, ("base", "set", "seeds", "match", "tune", "arms"), origin)

    def planned(
        self, plan: Plan, sweep: SweepFile, experiments: Sequence[Experiment], folder: Path | None
    ) -> Plan:
        earlier = Plan.begun_in(folder)
        # A sweep that began on one number of pairs stays with it.
        default = (earlier.measurements if earlier else {}).get(self.key, {}).get("default_base", MIXED)
        try:
            recall, arms = recall_sweep(self.settings, sweep, plan.points, default)
            own = make_plan(recall, folder and folder / self.key)
        except PluginError:
            raise
        except ConfigError as error:
            remedy = "The sweep's recall section can set the shape, and each arm's arguments."
            raise ConfigError(f"Recall: {str(error).replace('`', '')} {remedy}") from error
        return replace(
            self.added_to(plan, default_base=default, arms_of=arms), parts=plan.parts | {self.key: own}
        )

    def jobs(self, plan: Plan, folder: Path) -> Iterator[Job]:
        return training_jobs(plan.parts[self.key], folder / self.key, f"{folder.resolve().name}-{self.key}")

    def findings(self, results: SweepResults) -> Findings:
        own = SweepResults.drafted(results.plan.parts[self.key], results.folder / self.key, results.draft)
        evidence = replace(Evidence.of(own), answer=None)  # Its finding is about recall alone.
        write_csv(evidence.table(), results.draft.path / self.key / "results.csv")
        tables = [results_table(own, self.key), rivals_table(own, "recall_rivals")]
        return Findings(
            [recall_section(own, [evidence.finding], tables), Section("", [" ".join(setup(own)[:3])])],
            {self.key: evidence.summary()},
            evidence.problems("recall: "),
            evidence.failed,
            measures=[self._measure(results, own)],
        )

    def _measure(self, results: SweepResults, own: SweepResults) -> Measure:
        """Where the number of pairs is an axis, at its last value."""
        arms, last = self.settings.get("arms_of", {}), {one.point.arm: one for one in own.points}
        named = {one: arms.get(one.point.label, one.point.arm) for one in results.points}
        twin = {one: last[arm] for one, arm in named.items() if arm in last}
        tests = {
            (one, rival): gap
            for one, rival in results.pairs
            if one in twin and rival in twin and (gap := own.tests.get((twin[one], twin[rival])))
        }
        values = {one: theirs.mean(ACCURACY.key) for one, theirs in twin.items()}
        stuck = listed([one.point.label for one, theirs in twin.items() if theirs.on_plateau])
        caveat = stuck and f"Recall runs of {stuck} are still on the plateau, and may only need more steps"
        pairs = own.points[-1].point.axes.get(PAIRS)
        title = "recall" + (f" of {spelled(pairs)} pairs" if pairs else "")
        return Measure(title, ("lower recall", "higher recall"), values, True, tests=tests, caveat=caveat)


MEASUREMENT = Recall


def recall_sweep(
    given: Settings, sweep: SweepFile, points: Sequence[Point], base: str = MIXED, fewest_layers: int = 2
) -> tuple[SweepFile, dict[str, str]]:
    """An arm for each of the points' mechanisms, and for each point's label the name of its arm."""
    overrides, origin = given.get("arms") or {}, "recall"
    require(isinstance(overrides, dict), "Its arms hold an arm's name and its settings on each line.")
    require_known(map(str, overrides), [arm.name for arm in sweep.arms], f"{origin}, arms")
    carried, arms, highlight = _carried(sweep, points), list[Arm](), []
    arms_of = dict[str, str]()
    for arm in sorted(sweep.arms, key=lambda arm: arm.name != sweep.baseline):
        own = read_settings({str(name): one for name, one in overrides.items()}.get(arm.name), origin)
        seeds = read_seeds(given.get("seeds", arm.seeds), origin)
        groups = defaultdict(list)
        for one in (one for one in points if one.arm == arm.name):
            groups[repr(_mechanism(one, carried))].append(one)
        distinct = [alike[-1] for alike in groups.values()]
        for point, alike in zip(distinct, groups.values(), strict=True):
            axes = [key for key in point.axes if len({repr(one.axes[key]) for one in distinct}) > 1]
            place = "".join(f" {axis_name(key)}={spelled(point.axes[key])}" for key in axes)
            new = Arm(
                arm.name + place, _mechanism(point, carried) | own, seeds, arm.label and arm.label + place
            )
            same = [one.name for one in arms if _without_plugins(one) == _without_plugins(new)]
            arms_of |= {one.label: (*same, new.name)[0] for one in alike}
            if same:
                say(f"{new.name} has the mechanism of {same[0]}, so it gets no recall runs of its own.")
                continue
            arms.append(new)
            highlight += [new.name] if arm.name in sweep.highlight else []
    first = points[0].settings
    shared = {"trainer.accelerator": first["trainer"]["accelerator"], "trainer.val_check_interval": None}
    if (layers := math.lcm(fewest_layers, *map(_period, points))) > fewest_layers:
        shared["model.shape.layers"] = layers
    own = read_settings(given.get("set"), f"{origin}, set")
    recall = SweepFile(
        origin,
        [str(name) for name in as_list(given.get("base", SINGLE if PAIRS in own else base))],
        shared | own,
        arms,
        arms[0].name,
        read_match(given.get("match"), origin),
        read_tuning(given["tune"], origin) if "tune" in given else Tuning(extend=1),
        highlight=highlight,
    )
    require_sound(recall)
    return recall, arms_of


def _carried(sweep: SweepFile, points: Sequence[Point]) -> list[str]:
    """The further settings in which the points differ, and which act on a network of any size."""
    named = {key for arm in sweep.arms for key in _keys_of(arm)}
    return [
        key
        for key in differing([point.record for point in points])
        if key == "trainer.callbacks"
        or (key.startswith("model.shape.") and (key not in SIZES or key in named))
    ]


def _keys_of(arm: Arm) -> Iterator[str]:
    for key, value in arm.settings.items():
        for one in value if isinstance(value, list) else [value]:
            yield from flatten({key: one})
        yield from ("model.shape.heads", "model.shape.head_dim") if key == "shape.head_dim" else ()


def _mechanism(point: Point, carried: Sequence[str]) -> dict[str, Any]:
    settings, flat = point.settings, flatten(point.settings)
    model = {key: settings["model"][key] for key in MECHANISM if key in settings["model"]}
    # A stored model's rule for first weights says nothing of how a new network should start.
    if settings["model"].get("init") and not (
        settings["model"].get("pretrained") or settings["model"].get("source")
    ):
        model["init"] = settings["model"]["init"]
    further = {
        key: settings["trainer"]["callbacks"] if key == "trainer.callbacks" else flat[key] for key in carried
    }
    # In a sweep, a plain list would be an axis.
    model["shape"] = {key.rpartition(".")[2]: further.pop(key) for key in carried if key.startswith("model.")}
    return {"model": model} | further | {key: settings[key] for key in INHERITED}


def _without_plugins(arm: Arm) -> dict[str, Any]:
    return {key: value for key, value in arm.settings.items() if key not in INHERITED}


def _period(point: Point) -> int:
    """The layers that one turn of its patterns takes."""
    model = point.settings["model"]
    return math.lcm(len(Recipe.parse(model["attention"]).pattern), len(as_list(model.get("window"))) or 1)
