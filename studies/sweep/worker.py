"""Carries out one job of a sweep, here or as `python -m studies.sweep.worker FILE`."""

import json
import os
import signal
import sys
import threading
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from attention import load_plugin
from lightning_modules.checkpoints.loading import open_model
from lightning_modules.errors import InterruptedRun, RunError
from lightning_modules.experiment import Experiment, fit
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.runs import quieten_lightning
from lightning_modules.experiment.state import DIVERGED, RunState, record_state, state_from, state_of
from lightning_modules.hardware.cores import sharing_cores
from lightning_modules.hardware.devices import best_device, device_count
from studies.bench import Bench, run_bench
from studies.evaluation import Evaluation, evaluate_models
from studies.sweep.identity import inputs_of, released_inputs_of

# For SLURM to requeue or kill a job that it has signalled.
GRACE_SECONDS = 600


@dataclass(frozen=True)
class Job:
    """Work that fills one folder. Calling it leaves any failure in that folder.

    Attributes:
        settings: As `fit`'s. Every job has `run_dir`, and the accelerator, devices and nodes under `trainer`.
    """

    settings: dict[str, Any]

    @property
    def folder(self) -> Path:
        return Path(self.settings["run_dir"])

    @property
    def state(self) -> RunState:
        return state_of(RunFolder(self.folder))

    @property
    def devices(self) -> int | None:
        """On each node. None for all that are there."""
        return device_count(self.settings["trainer"]["devices"])

    @property
    def device(self) -> str:
        accelerator = str(self.settings["trainer"]["accelerator"]).replace("gpu", "cuda")
        return best_device() if accelerator == "auto" else accelerator

    @property
    def is_on_one_cpu(self) -> bool:
        return self.devices == 1 and self.device == "cpu"

    def work(self) -> None:
        raise NotImplementedError

    def __call__(self) -> None:
        quieten_lightning()
        try:
            self.work()
        except InterruptedRun:
            raise
        except Exception as error:  # Whatever ended this job must not end the others.
            print(error if isinstance(error, RunError) else traceback.format_exc(), file=sys.stderr)
            if int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_PROCID", 0))):
                raise  # The launcher then ends the ranks that would wait for this one.
            if self.state.name != DIVERGED:
                record_state(RunFolder(self.folder), state_from(error))


@dataclass(frozen=True)
class Run(Job):
    """A `fit`."""

    inputs: str
    checked: dict[str, str] = field(default_factory=dict)

    def work(self) -> None:
        experiment = Experiment(overrides=self.settings)
        experiment.datamodule.setup("fit")
        # A run may start hours after it was planned.
        if self.inputs != inputs_of(experiment) and self.inputs not in released_inputs_of(experiment):
            raise RunError("Its plugin, text or pretrained model has changed since the sweep began.")
        experiment.checked |= getattr(self, "checked", {})  # A job that a release queued has none.
        fit(experiment)


@dataclass(frozen=True)
class Scoring(Job):
    """An `evaluate` of the run in the folder above."""

    evaluation: dict[str, Any]

    def work(self) -> None:
        for plugin in self.settings["plugin"]:
            load_plugin(plugin)
        open_model(self.folder.parent, unchanged=True)
        model, skip_check = str(self.folder.parent), self.settings["skip_check"]
        evaluate_models(
            [model], Evaluation(**self.evaluation), self.folder, self.device, 1, skip_check, figures=False
        )


@dataclass(frozen=True)
class Timing(Job):
    """A `bench` of these settings, by label."""

    points: dict[str, dict[str, Any]]
    bench: dict[str, Any]

    def work(self) -> None:
        experiments = {label: Experiment((), "bench", settings) for label, settings in self.points.items()}
        run_bench(experiments, Bench(**self.bench, device=self.device), self.folder)


KINDS = {kind.__name__: kind for kind in (Run, Scoring, Timing)}


@dataclass(frozen=True)
class Submitted:
    """A job as submitit takes it."""

    run: Job

    def __call__(self) -> None:
        try:
            with sharing_cores():
                self.run()
        except InterruptedRun as stop:
            # The run has saved, and submitit has its handlers back. Ending now would count as a result.
            os.kill(os.getpid(), stop.status - 128)
            time.sleep(GRACE_SECONDS)
            raise

    def checkpoint(self) -> Any:
        """For a job that a release queued, without `Requeued` around it."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def carry_out(file: Path) -> None:
    """Do the job that this file holds, and exit if a signal stops it."""
    stored = json.loads(file.read_bytes())
    try:
        with sharing_cores():
            KINDS[stored.pop("kind", "Run")](**stored)()
    except InterruptedRun as stop:
        sys.exit(stop.status)


def _stop_with_the_sweep() -> None:
    """The sweep holds the other end of stdin, which closes however it ends."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    carry_out(Path(sys.argv[1]))
