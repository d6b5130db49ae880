"""Lets idle OpenMP threads spin while this process has its cores to itself, and sleep while it shares them.

Spinning saves a wake-up for each operation, which can halve a small model's step. On a core that another
run is waiting for, it doubles the steps of both. Neither changes a result.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

THREADS = Path("/proc/self/task")
# How often to look, and the share of that time which threads may spend queueing for a core.
SECONDS, MOST_QUEUEING = 0.5, 0.15
# The sleeping team has a thread for each CPU. Far more than torch's own could exceed a limit on threads.
LARGEST_TEAM = 32


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Watch for other work on this process's cores, unless the user has said how threads wait."""
    chosen = {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys()
    done, threads = threading.Event(), torch.get_num_threads()
    can_watch = THREADS.is_dir() and len(os.sched_getaffinity(0)) <= max(LARGEST_TEAM, 2 * threads)
    if can_watch and threads > 1 and not chosen:
        threading.Thread(target=_watch, args=(done,), daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _watch(done: threading.Event) -> None:
    while not done.is_set():
        if _is_crowded(done):
            with spinning_briefly():
                while not done.is_set() and _is_crowded(done):
                    pass


def _is_crowded(done: threading.Event) -> bool:
    """Over the next `SECONDS`. Never, where the kernel does not say."""
    before = _seconds_queued()
    done.wait(SECONDS)
    queued = sum(now - before.get(thread, now) for thread, now in _seconds_queued().items())
    return queued > MOST_QUEUEING * SECONDS


def _seconds_queued() -> dict[str, float]:
    """How long each thread has been ready to run and without a core."""
    seconds = {}
    for thread in THREADS.iterdir():
        with suppress(OSError):  # It has ended.
            seconds[thread.name] = int((thread / "schedstat").read_text().split()[1]) / 1e9
    return seconds


@contextmanager
def spinning_briefly() -> Iterator[None]:
    """GNU OpenMP reads GOMP_SPINCOUNT once, but it spins only 100 times while it has more threads than CPUs.

    So this keeps a team of sleeping threads, which lasts as long as the thread that began it.
    """
    libraries, over = ctypes.CDLL(torch._C.__file__), threading.Event()

    def keep_a_team() -> None:
        if hasattr(libraries, "GOMP_parallel"):
            libraries.GOMP_parallel(libraries.getpid, None, len(os.sched_getaffinity(0)), 0)
        over.wait()

    threading.Thread(target=keep_a_team, daemon=True).start()
    try:
        yield
    finally:
        over.set()
