"""Jobs on a SLURM cluster, through submitit. Sweeps and the preparation of a corpus share this.

Each request has a folder of its own, where submitit stores the work as `ID_submitted.pkl` before the job can
start it. That name is the record of the job, so a later process finds what a killed one had submitted.
"""

import os
import re
import shutil
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from datamodules.errors import DataError, first_line
from datamodules.progress import say

# Without this, `python -m` would import a user's own attention.py from the working folder.
SAFE_PATH = {"PYTHONSAFEPATH": "1"}
TIMEOUT_MINUTES = 240
# Before the time limit: enough to finish a step, save, and close W&B.
WARNING_SECONDS = 300
POLL_SECONDS, LONGEST_PAUSE_SECONDS = 0.2, 60
# Any other state, such as SUSPENDED or REQUEUE_HOLD, is that of a job which will go on.
ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "OUT_OF_MEMORY", "TIMEOUT"}
# These usually pass, since accounting lags and SLURM requeues such jobs. If they last, the job is gone.
UNCLEAR, UNCLEAR_SECONDS = {"UNKNOWN", "PREEMPTED", "NODE_FAIL"}, 600
PASSING_REFUSAL = re.compile("SubmitJob|temporarily|timed out|Unable to contact")
SUBMITTED = "_submitted.pkl"


class SubmissionError(DataError):
    """The cluster will not take a job, and waiting would not change that."""


@dataclass(frozen=True)
class Slurm:
    """Where submitit sends the jobs.

    Attributes:
        cluster: `slurm`, or `local` to try the same path on this machine.
        parameters: For submitit's `update_parameters`, such as `slurm_partition` and `timeout_min`.
    """

    cluster: str = "slurm"
    parameters: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    """Work that continues by itself when it is called again, and submitit's parameters for it.

    Attributes:
        is_done: Whether the work needs no further job. An earlier command's job may finish it at any time.
    """

    work: Callable[[], object]
    folder: Path
    parameters: dict[str, Any]
    is_done: Callable[[], bool] = lambda: False


@dataclass
class ClusterJob:
    request: Request
    id: str
    state: str = "PENDING"
    since: float = field(default_factory=time.time)
    """When it was last known to be in the queue."""

    @property
    def log(self) -> Path:
        return self.request.folder / f"{self.id}_0_log.err"

    def forget(self) -> None:
        (self.request.folder / f"{self.id}{SUBMITTED}").unlink(missing_ok=True)

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED or (self.state in UNCLEAR and time.time() - self.since > UNCLEAR_SECONDS)


@dataclass(frozen=True)
class Requeued:
    """submitit calls `checkpoint` at a time limit or a preemption, and queues what that returns."""

    work: Callable[[], object]

    def __call__(self) -> None:
        self.work()

    def checkpoint(self) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


class Queue:
    """Keeps at most `most` jobs submitted, or as many as the cluster takes."""

    def __init__(self, slurm: Slurm, most: int | None = None) -> None:
        if slurm.cluster == "slurm" and not shutil.which("sbatch"):
            raise SubmissionError("There is no SLURM here: sbatch was not found.")
        self.slurm, self.most = slurm, most
        self._active: list[ClusterJob] = []
        self._changed = self._asked = 0.0
        self._told = False

    def run(self, requests: Sequence[Request]) -> Generator[ClusterJob, None, None]:
        """Yields each request's job once it has ended. Closing it, or an error, cancels the others."""
        self._adopt(requests)
        adopted = {job.request.folder for job in self._active}
        waiting = deque(request for request in requests if request.folder not in adopted)
        try:
            while waiting or self._active:
                while waiting and len(self._active) < (self.most or len(requests)):
                    if not self._submit(waiting[0]):
                        break
                    waiting.popleft()
                self._wait()
                for job in [job for job in self._active if job.has_ended]:
                    self._active.remove(job)
                    job.forget()
                    self._changed = time.time()
                    yield job
        finally:
            self._cancel()

    def _adopt(self, requests: Sequence[Request]) -> None:
        self._active = [
            ClusterJob(request, path.name.removesuffix(SUBMITTED), since=path.stat().st_mtime)
            for request in requests
            for path in request.folder.glob(f"[0-9]*{SUBMITTED}")
        ]
        self._changed = time.time()
        self._read_states()
        self._active = [job for job in self._active if not job.has_ended or job.request.is_done()]
        if self._active:
            say(f"Following the jobs of an earlier command: {', '.join(job.id for job in self._active)}")

    def _submit(self, request: Request) -> bool:
        """False if the cluster has no room now."""
        import submitit

        cluster = self.slurm.cluster
        wanted: dict[str, Any] = {"timeout_min": TIMEOUT_MINUTES, "cpus_per_task": 4} | request.parameters
        wanted[f"{cluster}_setup"] = [f"export {key}={value}" for key, value in SAFE_PATH.items()]
        for stale in request.folder.glob("*.pkl"):
            stale.unlink()
        try:
            minutes = float(self.slurm.parameters.get("timeout_min", TIMEOUT_MINUTES))
            wanted["slurm_signal_delay_s"] = min(WARNING_SECONDS, round(60 * minutes / 4))
            executor = submitit.AutoExecutor(request.folder, cluster=cluster, slurm_max_num_timeout=100)
            executor.update_parameters(**wanted | self.slurm.parameters)
            self._active.append(ClusterJob(request, executor.submit(Requeued(request.work)).job_id))
        except submitit.core.utils.FailedJobError as error:
            # Not every site names its limit, so a refusal counts only once none of our jobs is in the way.
            if not (self._active or PASSING_REFUSAL.search(str(error))):
                raise SubmissionError(f"submitit refused the job: {error}") from error
            if not self._told:
                say(f"SLURM takes no more jobs now, so the rest wait: {first_line(error)}")
            self._told = True
            return False
        except (NameError, TypeError, ValueError, AssertionError, RuntimeError) as error:
            raise SubmissionError(f"submitit refused the job: {error}") from error
        self._changed = time.time()
        return True

    def _wait(self) -> None:
        """Until a job has ended, or it is time to ask SLURM again: more rarely the longer nothing happens."""
        while True:
            time.sleep(POLL_SECONDS)
            pause = min(max((time.time() - self._changed) / 4, 10 * POLL_SECONDS), LONGEST_PAUSE_SECONDS)
            due = time.time() - self._asked > pause
            self._read_states(ask=due)
            if due or any(job.has_ended for job in self._active):
                return

    def _read_states(self, ask: bool = True) -> None:
        states: dict[str, str] = {}
        if ask:
            ids, self._asked = [job.id for job in self._active], time.time()
            states = _slurm_states(ids) if self.slurm.cluster == "slurm" else _local_states(ids)
        for job in self._active:
            job.state = states.get(job.id, job.state)
            if job.state not in UNCLEAR:
                job.since = time.time()
            if job.state not in ENDED and (job.request.folder / f"{job.id}_0_result.pkl").exists():
                job.state = "COMPLETED"

    def _cancel(self) -> None:
        for job in self._active:
            job.forget()
        ids, self._active = [job.id for job in self._active], []
        if self.slurm.cluster == "slurm":
            for number in ids:
                subprocess.run(["scancel", number], check=False)
            return
        for number in (number for number, state in _local_states(ids).items() if state == "RUNNING"):
            with suppress(ProcessLookupError):
                os.kill(int(number), signal.SIGINT)


def _slurm_states(ids: list[str]) -> dict[str, str]:
    """Nothing while sacct does not answer. submitit's watcher would count a suspended job as ended."""
    from submitit.slurm.slurm import SlurmInfoWatcher

    command = ["sacct", "-o", "JobID,State,NodeList", "--parsable2", *(x for n in ids for x in ("-j", n))]
    try:
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=60) if ids else b""
    except (OSError, subprocess.SubprocessError):
        return {}
    found = SlurmInfoWatcher().read_info(output)
    # A state may go on, as in "CANCELLED by 1000".
    return {one: (found.get(one, {}).get("State") or "UNKNOWN").split()[0] for one in ids}


def _local_states(ids: list[str]) -> dict[str, str]:
    """A local job's id is that of its process, which another program may have by now."""

    def is_running(process: str) -> bool:
        try:
            if Path("/proc").is_dir():
                return b"submitit" in Path("/proc", process, "cmdline").read_bytes()
            return b"submitit" in subprocess.check_output(["ps", "-o", "command=", "-p", process])
        except (OSError, subprocess.CalledProcessError):
            return False

    return {one: "RUNNING" if is_running(one) else "FAILED" for one in ids}
