"""Runs jobs: in this process, in several at once, or on a SLURM cluster."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import torch

from attention import ConfigError, require
from datamodules.cluster import SAFE_PATH, Queue, Request, Slurm, SubmissionError
from datamodules.io.atomic import write_text
from lightning_modules.errors import InterruptedRun, RunError
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.state import FAILED, RECORD, RunState, forget_state, record_state
from studies.sweep.worker import Job, Submitted

POLL_SECONDS = 0.2


def launch(due: Sequence[Job], folder: Path, jobs: int | None, slurm: Slurm | None) -> Iterator[Job]:
    """Yields each job once it has ended."""
    for job in due:
        forget_state(RunFolder(job.folder))
    if slurm:
        return _on_cluster(due, folder, jobs, slurm)
    if (jobs := jobs or 1) > 1 or any(job.devices != 1 for job in due):
        # Lightning starts further ranks by repeating the command, which must be that of one run.
        return _in_subprocesses(due, jobs)
    return _in_this_process(due)


def _in_this_process(runs: Sequence[Job]) -> Iterator[Job]:
    for run in runs:
        try:
            run()
        except InterruptedRun as stop:
            stop.args = (f"Stopped, and saved {run.folder.name}. The same command continues the sweep.",)
            raise
        yield run


def _in_subprocesses(runs: Sequence[Job], jobs: int) -> Iterator[Job]:
    waiting, environments = list(runs), _job_environments(jobs, runs)
    active: dict[int, tuple[Job, subprocess.Popen[bytes]]] = {}
    try:
        while waiting or active:
            for slot in set(range(jobs)) - set(active):
                if waiting:
                    active[slot] = (run := waiting.pop(0)), _start(run, environments[slot])
            time.sleep(POLL_SECONDS)
            for slot, (run, process) in list(active.items()):
                if process.poll() is None:
                    continue
                active.pop(slot)[1].communicate()
                if process.returncode - 128 in (signal.SIGINT, signal.SIGTERM):
                    raise RunError(
                        f"{run.folder.name} was told to stop. The same command continues the sweep."
                    )
                _record_crash(run, f"Its process ended with status {process.returncode}. See log.txt.")
                yield run
    finally:
        for _, process in active.values():
            process.communicate()  # This closes its stdin, at which it saves and stops.


def _job_environments(jobs: int, runs: Sequence[Job]) -> list[dict[str, str]]:
    """The variables that divide the CPU threads and the GPUs between the jobs."""
    environments = [{"OMP_NUM_THREADS": str(max(torch.get_num_threads() // jobs, 1))} for _ in range(jobs)]
    if jobs > 1 and (count := torch.cuda.device_count()):
        names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        each = max((run.devices or count for run in runs), default=1)
        for job, environment in enumerate(environments):
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(
                names[(job * each + n) % count] for n in range(each)
            )
    return environments


def _start(run: Job, environment: dict[str, str]) -> "subprocess.Popen[bytes]":
    write_text(path := run.folder / "job.json", json.dumps({"kind": type(run).__name__} | asdict(run)))
    command = [sys.executable, "-m", "studies.sweep.worker", str(path)]
    with (run.folder / "log.txt").open("ab") as log:
        # In a session of its own, so that Ctrl-C reaches it once, through the sweep.
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ | SAFE_PATH | environment,
            start_new_session=True,
        )


def _on_cluster(runs: Sequence[Job], folder: Path, jobs: int | None, slurm: Slurm) -> Iterator[Job]:
    def request(run: Job) -> Request:
        trainer = run.settings["trainer"]
        gpus = 0 if slurm.cluster == "local" or trainer["accelerator"] == "cpu" else run.devices
        wanted = {"nodes": trainer["num_nodes"], "tasks_per_node": run.devices, "gpus_per_node": gpus}
        own = folder / "submitit" / "-".join(run.folder.relative_to(folder).parts)
        wanted["name"] = folder.resolve().name
        return Request(Submitted(run), own, wanted, lambda: run.state.is_final)

    requests = list(map(request, runs))
    by_folder = {one.folder: run for one, run in zip(requests, runs, strict=True)}
    try:
        queue = Queue(slurm, jobs)
        require(all(run.devices for run in runs), "On a cluster, set `trainer.devices` to a number.")
        with closing(queue.run(requests)) as ended:
            for job in ended:
                run = by_folder[job.request.folder]
                _record_crash(run, f"Job {job.id} ended as {job.state}. See {job.log}.")
                yield run
    except SubmissionError as error:
        raise ConfigError(str(error)) from error


def _record_crash(run: Job, message: str) -> None:
    """Mark the run as failed if its process ended without recording an outcome."""
    if not (run.state.is_final or (run.folder / RECORD).exists()):
        record_state(RunFolder(run.folder), RunState(FAILED, message))
