import os
import threading
from contextlib import contextmanager

import pytest
import torch

from lightning_modules.hardware import cores
from tests.processes import eventually

pytestmark = pytest.mark.skipif(not cores.THREADS.is_dir(), reason="reads Linux's /proc")


@pytest.fixture(autouse=True)
def _two_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    monkeypatch.setattr(cores, "SECONDS", 0.01)
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)


def test_threads_spin_briefly_only_while_they_queue_for_cores(monkeypatch):
    queued, crowded, brief = {"1": 0.0}, threading.Event(), threading.Event()

    def seconds_queued():
        queued["1"] += cores.SECONDS * (0.5 if crowded.is_set() else 0.05)
        return dict(queued)

    @contextmanager
    def spinning_briefly():
        brief.set()
        yield
        brief.clear()

    monkeypatch.setattr(cores, "_seconds_queued", seconds_queued)
    monkeypatch.setattr(cores, "spinning_briefly", spinning_briefly)
    with cores.sharing_cores():
        assert eventually(lambda: queued["1"] > 0.3 * cores.SECONDS, 30)
        assert not brief.is_set()
        for change in (crowded.set, crowded.clear, crowded.set):
            change()
            assert eventually(lambda: brief.is_set() == crowded.is_set(), 30)
    assert eventually(lambda: not brief.is_set(), 30)


@pytest.mark.parametrize("chosen", [None, "GOMP_SPINCOUNT", "OMP_WAIT_POLICY"])
def test_the_users_own_setting_wins(monkeypatch, chosen):
    if chosen:
        monkeypatch.setenv(chosen, "1")
    before = set(threading.enumerate())
    with cores.sharing_cores():
        assert bool(set(threading.enumerate()) - before) == (chosen is None)


def test_a_sleeping_team_as_large_as_the_machine_comes_and_goes():
    before = {thread.name for thread in cores.THREADS.iterdir()}

    def added():
        return len({thread.name for thread in cores.THREADS.iterdir()} - before)

    with cores.spinning_briefly():
        assert eventually(lambda: added() >= len(os.sched_getaffinity(0)), 30)
    assert eventually(lambda: added() == 0, 30)
