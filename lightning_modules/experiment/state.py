"""How a run ended. `fit`, sweeps and reports all ask here."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason as Reason

from attention import ConfigError
from datamodules.io.atomic import write_text
from datamodules.io.secrets import conceal
from lightning_modules.errors import DivergedError, InterruptedRun
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.migrations import folders

FINISHED, STOPPED_EARLY, INTERRUPTED = "finished", "stopped_early", "interrupted"
DIVERGED, FAILED, WAITING = "diverged", "failed", "waiting"
# Why a run has no summary.
STATE_FILE = "state.json"
MAX_REASON = 2000


@dataclass(frozen=True)
class RunState:
    """One of the names above, and why the run is not finished. A run that is under way is `interrupted`."""

    name: str
    reason: str = ""

    @property
    def has_result(self) -> bool:
        """Whether the run's summary may be compared with others."""
        return self.name in (FINISHED, STOPPED_EARLY)

    @property
    def is_final(self) -> bool:
        """Whether running it again would change nothing."""
        return self.has_result or self.name == DIVERGED


def state_of(folder: RunFolder) -> RunState:
    if folder.summary.exists():
        try:
            summary = folder.read_summary()
        except ConfigError as error:
            return RunState(INTERRUPTED, str(error))
        return RunState(summary.get("state", FINISHED), summary.get("reason", ""))
    return recorded_state(folder) or RunState(INTERRUPTED if folder.config.exists() else WAITING)


def recorded_state(folder: RunFolder) -> RunState | None:
    """Why the last attempt in this folder gave no result."""
    for name in (STATE_FILE, folders.STATE_FILE):
        with suppress(OSError, ValueError, LookupError, TypeError):  # The run is then simply tried again.
            stored = json.loads((folder.path / name).read_bytes())
            return RunState(stored["status"], stored["message"])
    return None


def state_after(trainer: Trainer, planned_steps: int) -> RunState:
    """Of a `fit` that has returned. Only the planned last step, or `EarlyStopping`, gives a result."""
    callbacks, step = trainer.callbacks, trainer.global_step  # type: ignore[attr-defined]
    reasons = {one.stopping_reason for one in callbacks if isinstance(one, EarlyStopping)}
    if step >= planned_steps:
        return RunState(FINISHED)
    where = f"at step {step} of {planned_steps}"
    if reasons & {Reason.DIVERGENCE_THRESHOLD, Reason.NON_FINITE_METRIC}:
        return RunState(DIVERGED, f"EarlyStopping found that training had diverged {where}.")
    if reasons - {Reason.NOT_STOPPED}:
        return RunState(STOPPED_EARLY, f"EarlyStopping ended it {where}.")
    timed = any(isinstance(one, Timer) and (one.time_remaining() or 0) < 0 for one in callbacks)
    return RunState(INTERRUPTED, f"{'Its time limit' if timed else 'The Trainer'} stopped it {where}.")


def state_from(error: BaseException) -> RunState:
    if isinstance(error, DivergedError):
        return RunState(DIVERGED, str(error))
    if isinstance(error, InterruptedRun) or not isinstance(error, Exception):
        return RunState(INTERRUPTED, "It was stopped by a signal.")
    return RunState(FAILED, conceal(f"{type(error).__name__}: {error}")[:MAX_REASON])


def record_state(folder: RunFolder, state: RunState) -> None:
    write_text(folder.path / STATE_FILE, json.dumps({"status": state.name, "message": state.reason}) + "\n")


def forget_state(folder: RunFolder) -> None:
    for name in (STATE_FILE, folders.STATE_FILE):
        (folder.path / name).unlink(missing_ok=True)


@contextmanager
def recording_state(folder: RunFolder) -> Iterator[None]:
    """Leave the cause in the folder if the work ends in an exception."""
    forget_state(folder)
    try:
        yield
    except BaseException as error:
        with suppress(OSError):  # The first error is the one to report, such as a full disk.
            record_state(folder, state_from(error))
        raise
