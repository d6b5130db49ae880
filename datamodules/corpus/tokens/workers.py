"""Other processes that work ahead on the parts of a corpus.

A task stores its results, and finds them again when asked. So the main process goes through all tasks itself,
in order: it finds what a worker has finished, and does the rest. That is also how it meets a worker's error.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Protocol, TypeVar

from datamodules.cluster import Queue, Request, Slurm
from datamodules.errors import DataError
from datamodules.progress import say


class Task(Protocol):
    @property
    def folder(self) -> Path: ...

    def is_done(self) -> bool: ...

    def work(self) -> object: ...


SomeTask = TypeVar("SomeTask", bound=Task)


def work_ahead(task: Task) -> None:
    with suppress(DataError, OSError):
        task.work()


class Workers:
    """None but this process."""

    def ahead(self, tasks: Sequence[SomeTask]) -> Generator[SomeTask, None, None]:
        """Yields the tasks in order, each once its worker has ended. Closing it stops the workers."""
        yield from tasks

    def close(self) -> None:
        pass


class Processes(Workers):
    """So many processes on this machine."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool: ProcessPoolExecutor | None = None

    def ahead(self, tasks: Sequence[SomeTask]) -> Generator[SomeTask, None, None]:
        due = [task for task in tasks if not task.is_done()]
        futures = {task.folder: self._started().submit(work_ahead, task) for task in due if len(due) > 1}
        try:
            for task in tasks:
                try:
                    if task.folder in futures:
                        futures[task.folder].result()
                except BrokenExecutor:
                    say("A worker was killed, perhaps for lack of memory. This process goes on alone.")
                    futures = {}
                    self.close()
                yield task
        finally:
            if not all(future.done() for future in futures.values()):
                self.close()

    def _started(self) -> ProcessPoolExecutor:
        if self._pool is None:
            # Not forked, since the threads of tokenizers, Arrow and HTTP clients would not survive that.
            context = multiprocessing.get_context("spawn")
            theirs, self._lifeline = context.Pipe(duplex=False)
            threads = max((os.cpu_count() or 1) // self.count, 1)
            self._pool = ProcessPoolExecutor(self.count, context, _start_worker, (theirs, threads))
        return self._pool

    def close(self) -> None:
        if self._pool is not None:
            self._lifeline.close()
            self._pool.shutdown()
            self._pool = None


class ClusterJobs(Workers):
    """A job for each task, and at most `most` of them at once."""

    def __init__(self, slurm: Slurm, most: int = 16) -> None:
        self._queue = Queue(slurm, most)

    def ahead(self, tasks: Sequence[SomeTask]) -> Generator[SomeTask, None, None]:
        requests = [
            Request(
                partial(work_ahead, task), task.folder / "submitit", {"name": "attnlab-prepare"}, task.is_done
            )
            for task in tasks
            if not task.is_done()
        ]
        running = {request.folder.parent for request in requests}
        with closing(self._queue.run(requests)) as ended:
            for task in tasks:
                while task.folder in running:
                    job = next(ended)
                    running.remove(job.request.folder.parent)
                    if job.state != "COMPLETED":
                        say(f"Job {job.id} ended as {job.state}. This process does what it left.")
                yield task


def _start_worker(lifeline: Connection, threads: int) -> None:
    """The main process holds the other end of `lifeline`, which closes however that process ends."""

    def stop_with_it() -> None:
        lifeline.poll(None)
        os._exit(0)

    os.environ.setdefault("RAYON_NUM_THREADS", str(threads))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=stop_with_it, daemon=True).start()
