"""Carries out one job of a sweep, here or as `python -m studies.sweep.worker FILE`."""

import json
import os
import pkgutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attention import load_plugin
from datamodules.progress import say
from lightning_modules.errors import InterruptedRun, RunError
from lightning_modules.experiment import Experiment, fit
from lightning_modules.experiment.recording import record_of
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.runs import quieten_lightning
from lightning_modules.experiment.state import DIVERGED, RunState, record_state, state_from, state_of
from lightning_modules.hardware.devices import best_device, device_count
from studies.sweep.plan import Point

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

    def load_plugins(self) -> None:
        for plugin in self.settings["plugin"]:
            load_plugin(plugin)

    def __call__(self) -> None:
        quieten_lightning()
        try:
            self.work()
        except InterruptedRun:
            raise
        except Exception as error:  # Whatever ended this job must not end the others.
            say(str(error) if isinstance(error, RunError) else traceback.format_exc())
            if int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_PROCID", 0))):
                raise  # The launcher then ends the ranks that would wait for this one.
            if self.state.name != DIVERGED:
                record_state(RunFolder(self.folder), state_from(error))


@dataclass(frozen=True)
class Run(Job):
    """A `fit`. `content` is that of the record that it was planned with."""

    content: str
    checked: dict[str, str]

    def work(self) -> None:
        experiment = Experiment(overrides=self.settings)
        experiment.datamodule.setup("fit")
        if record_of(experiment).content != self.content:  # A run may start hours after it was planned.
            raise RunError("Its code, text or pretrained model has changed since the sweep began.")
        experiment.checked |= self.checked
        fit(experiment)


def on_one_device(points: Sequence[Point], folder: Path) -> dict[str, Any]:
    """The settings of a job that measures these points."""
    return {
        "run_dir": str(folder),
        "plugin": list(dict.fromkeys(name for point in points for name in point.settings["plugin"])),
        "skip_check": any(point.settings["skip_check"] for point in points),
        "trainer": {
            "accelerator": points[0].settings["trainer"]["accelerator"],
            "devices": 1,
            "num_nodes": 1,
        },
    }


@dataclass(frozen=True)
class Submitted:
    """A job as submitit takes it."""

    run: Job

    def __call__(self) -> None:
        try:
            self.run()
        except InterruptedRun as stop:
            # The run has saved, and submitit has its handlers back. Ending now would count as a result.
            os.kill(os.getpid(), stop.status - 128)
            time.sleep(GRACE_SECONDS)
            raise


def carry_out(file: Path) -> None:
    """Do the job that this file holds, and exit if a signal stops it."""
    stored = json.loads(file.read_bytes())
    try:
        pkgutil.resolve_name(stored.pop("kind"))(**stored)()
    except InterruptedRun as stop:
        sys.exit(stop.status)


def _stop_with_the_sweep() -> None:
    """The sweep holds the other end of stdin, which closes however it ends."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    carry_out(Path(sys.argv[1]))
