"""Runs jobs side by side, in processes that share this machine's cores and GPUs."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import asdict
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from queue import SimpleQueue

import torch

from attention.plugins.registry import class_path
from datamodules.cluster import SAFE_PATH
from datamodules.io.atomic import write_text
from lightning_modules.errors import RunError
from studies.sweep.worker import Job, carry_out

POLL_SECONDS = 0.05
JOB_FILE, LOG_FILE = "job.json", "log.txt"
ROOT = Path(__file__).parents[3]


class Worker:
    """A process that saves and stops when its stdin closes, and so never outlives the sweep.

    Starting one takes as long as a small run, so on the CPU it stays for further jobs. Other jobs get a
    process each: an error on a GPU can spoil it, and Lightning starts ranks by repeating its command.
    """

    def __init__(self, job: Job, environment: dict[str, str]) -> None:
        self.job, file = job, _written(job)
        self._connection, theirs = Pipe()
        if job.is_on_one_cpu:
            self._connection.send(file)
            arguments = ["-c", f"from {__name__} import serve; serve()"]
        else:
            arguments = ["-m", Job.__module__, file]
        with theirs, (job.folder / LOG_FILE).open("ab") as log:
            # In a session of its own, so that Ctrl-C reaches it once, through the sweep.
            self.process = subprocess.Popen(
                [sys.executable, *arguments],
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                env=os.environ | SAFE_PATH | environment,
                start_new_session=True,
            )

    def has_ended_its_job(self) -> bool:
        with suppress(EOFError, ConnectionError):  # It is exiting.
            if self._connection.poll():
                return bool(self._connection.recv())
        return self.process.poll() is not None

    def take(self, job: Job) -> bool:
        """Start another job, if this process may. After a failure it may not, lest that spread."""
        if not (job.is_on_one_cpu and self.job.state.is_final and self.process.poll() is None):
            return False
        try:
            self._connection.send(_written(job))
        except ConnectionError:  # It has just been killed.
            return False
        self.job = job
        return True

    def stop(self) -> None:
        self._connection.close()


def side_by_side(due: Sequence[Job], jobs: int) -> Generator[tuple[Job, int | None], None, None]:
    """Yields each job once it has ended, with the status of its process if that has ended too."""
    waiting, environments = list(due), _environments(jobs, due)
    active: dict[int, Worker] = {}
    stopped: list[Worker] = []
    try:
        while waiting or active:
            for slot in sorted(set(range(jobs)) - set(active))[: len(waiting)]:
                active[slot] = Worker(waiting.pop(0), environments[slot])
            time.sleep(POLL_SECONDS)
            for slot, worker in list(active.items()):
                if not worker.has_ended_its_job():
                    continue
                job, status = worker.job, worker.process.returncode
                if status in (128 + signal.SIGINT, 128 + signal.SIGTERM):
                    raise RunError(
                        f"{job.folder.name} was told to stop. The same command continues the sweep."
                    )
                if waiting and worker.take(waiting[0]):
                    del waiting[0]
                else:
                    stopped.append(active.pop(slot))
                    worker.stop()
                yield job, status
    finally:
        for worker in active.values():
            worker.stop()
        for worker in (*active.values(), *stopped):
            worker.process.wait()


def serve() -> None:
    """The process of a staying `Worker`. It receives job files, and answers when each job has ended."""
    sweep, files, busy = Connection(0), SimpleQueue[str | None](), threading.Event()

    def listen() -> None:
        with suppress(EOFError, ConnectionError):
            while file := sweep.recv():
                busy.set()
                files.put(file)
        files.put(None)
        if busy.is_set():
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=listen, daemon=True).start()
    gc.freeze()  # The libraries' objects last, and need no scanning.
    while file := files.get():
        with Path(file).with_name(LOG_FILE).open("ab") as log:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(log.fileno(), stream.fileno())
        sys.argv = ["worker.py", file]  # The run's summary records it.
        carry_out(Path(file))
        sys.stdout.flush()
        busy.clear()
        with suppress(ConnectionError):
            sweep.send(True)


def _written(job: Job) -> str:
    write_text(path := job.folder / JOB_FILE, json.dumps({"kind": class_path(type(job))} | asdict(job)))
    return str(path)


def _environments(jobs: int, due: Sequence[Job]) -> list[dict[str, str]]:
    """The variables that divide the CPU threads and the GPUs between the jobs."""
    shared = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // jobs, 1))}
    if {"site-packages", "dist-packages"}.isdisjoint(ROOT.parts):  # A clone need not be the installed one.
        shared["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environments = [dict(shared) for _ in range(jobs)]
    if jobs > 1 and (count := torch.cuda.device_count()):
        names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        each = max((job.devices or count for job in due), default=1)
        for slot, environment in enumerate(environments):
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(
                names[(slot * each + n) % count] for n in range(each)
            )
    return environments
