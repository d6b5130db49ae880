"""Finds the runs with an experiment's record, so that a sweep trains none twice and reuses no stale one."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from datamodules.cache import digest
from lightning_modules.experiment import Experiment
from lightning_modules.experiment.recording import record_without_inputs
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.state import state_of
from lightning_modules.migrations.experiments import adopted, is_recovered
from lightning_modules.migrations.folders import adopt
from lightning_modules.records.record import SEED, STEPS, Record
from studies.sweep.plan import Point

RUN_NAME = re.compile(r"(.+)-seed(\d+)-(\w+)")


class KnownRuns:
    """The runs in one subfolder of a sweep's folder, and those that are planned so far.

    An experiment's runs share the digest that ends their names.

    Args:
        points: A setting of rounding or speed tells runs apart only if these differ in it.
        own: Whether the folder may be written to.
    """

    def __init__(
        self,
        folder: Path | None,
        subfolder: str,
        points: Collection[Point],
        planned: Iterable[str] = (),
        own: bool = True,
    ) -> None:
        self._subfolder, self._own = subfolder, own
        roundings = [point.record.rounding for point in points]
        self._varied = sorted({key for one in roundings for key in one if one[key] != roundings[0].get(key)})
        self._names = {found[3]: found[1] for run in planned if (found := RUN_NAME.fullmatch(Path(run).name))}
        self._runs: dict[str, dict[int, Path]] = defaultdict(dict)
        self._records: dict[str, dict[Path, Record]] = {}
        for run in sorted(folder.glob(f"{subfolder}/*")) if folder else ():
            if found := RUN_NAME.fullmatch(run.name):
                self._names[found[3]], self._runs[found[3]][int(found[2])] = found[1], run

    def place(self, point: Point, experiment: Experiment, seeds: Iterable[int]) -> Point:
        """The point with a folder for each seed. Those that an earlier command finished are kept."""
        identity = self.find(experiment, point.record, point.folder_name)
        final = [seed for seed, run in self._runs[identity].items() if state_of(RunFolder(run)).is_final]
        runs = {seed: self.run(identity, seed) for seed in (*seeds, *sorted(final))}
        shorter = self._shorter(experiment, _wanted(experiment, point.record))
        earlier = {seed: [self.run(one, seed) for one in shorter if seed in self._runs[one]] for seed in runs}
        return replace(point, runs=runs, shorter={seed: found for seed, found in earlier.items() if found})

    def find(self, experiment: Experiment, planned: Record, name: str) -> str:
        """The digest of this experiment's runs, whatever they are called. New ones get this name."""
        wanted = _wanted(experiment, planned)
        # Without inputs, the paths have to tell texts apart.
        identity = wanted.digest(self._varied) if wanted.inputs else digest(experiment.settings)[:10]
        if identity not in self._names:
            identity = next((one for one in list(self._runs) if self._is(one, experiment, wanted)), identity)
        self._names.setdefault(identity, name)
        return identity

    def ended(self, experiment: Experiment, planned: Record, seed: int) -> tuple[Path, Record | None] | None:
        """This experiment's run on this seed with its record, if it has come to an end."""
        identity = self.find(experiment, planned, "")
        run = self._runs[identity].get(seed)
        return (
            (run, self._records_of(identity).get(run)) if run and state_of(RunFolder(run)).is_final else None
        )

    def run(self, identity: str, seed: int) -> str:
        return f"{self._subfolder}/{self._names[identity]}-seed{seed}-{identity}"

    def _shorter(self, experiment: Experiment, wanted: Record) -> list[str]:
        """The same experiment with fewer steps, longest first."""
        steps = {
            one: record.settings[STEPS]
            for one in list(self._runs)
            for record in self._records_of(one).values()
        }
        fewer = [
            one
            for one in steps
            if steps[one] < wanted.settings[STEPS] and self._is(one, experiment, wanted, STEPS)
        ]
        return sorted(fewer, key=lambda identity: -steps[identity])

    def _is(self, identity: str, experiment: Experiment, wanted: Record, *ignoring: str) -> bool:
        records, defaults = self._records_of(identity), experiment.config.parser.default_values
        if old := {
            run: one.with_defaults(defaults, wanted) for run, one in records.items() if is_recovered(one)
        }:
            for run, record in adopted(old, identity, wanted, experiment.model, [SEED, *ignoring]).items():
                records[run] = record
                if self._own:
                    adopt(run, record)
        return bool(records) and not any(
            is_recovered(one)
            or one.with_defaults(defaults, wanted).differences(wanted, [SEED, *ignoring])
            or one.unanswered(wanted)
            or any(one.rounding.get(key) != wanted.rounding.get(key) for key in self._varied)
            for one in records.values()
        )

    def _records_of(self, identity: str) -> dict[Path, Record]:
        if identity not in self._records:
            read = {run: RunFolder(run).read_record() for run in self._runs[identity].values()}
            self._records[identity] = {run: record for run, record in read.items() if record}
        return self._records[identity]


def with_seed(run: str, seed: int) -> str:
    """The folder of the same experiment's run on another seed."""
    return RUN_NAME.sub(rf"\1-seed{seed}-\3", run)


def _wanted(experiment: Experiment, planned: Record) -> Record:
    """Its own settings, with the code and the inputs that its point was planned with."""
    return replace(planned, settings=record_without_inputs(experiment).settings)
