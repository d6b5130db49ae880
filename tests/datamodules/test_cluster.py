import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from datamodules import cluster as module
from datamodules.cluster import Queue, Request, Slurm, SubmissionError
from tests.processes import eventually
from tests.slurm import Cluster


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(module, "POLL_SECONDS", 0.005)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    return Cluster(tmp_path / "slurm", monkeypatch, limit=3)


@pytest.fixture
def requests(tmp_path):
    return [Request(print, tmp_path / f"job{number}", {}) for number in range(5)]


@pytest.fixture
def background(cluster):
    """Starts a queue. At the end, it is freed by ending whatever it waits for."""
    futures = []
    with ThreadPoolExecutor() as pool:
        yield lambda jobs: futures.append(pool.submit(list, jobs)) or futures[-1]
        while not all(future.done() for future in futures):
            for job in cluster.states:
                cluster.set(job, "FAILED")
            time.sleep(0.02)


def until(condition):
    assert eventually(condition, 60)


def asked_thrice(queue):
    for _ in range(3):
        before = queue._asked
        until(lambda: queue._asked > before)  # noqa: B023


@pytest.mark.parametrize(("most", "at_once"), [(2, 2), (None, 3)])
def test_jobs_wait_for_room(cluster, requests, background, most, at_once):
    queue = Queue(Slurm(), most)
    ended = background(queue.run(requests))
    asked_thrice(queue)
    assert cluster.states == dict.fromkeys(range(1, at_once + 1), "PENDING")
    assert (cluster.home / "refused").exists() == (most is None)
    for job in range(1, 6):
        until(lambda: job in cluster.states)  # noqa: B023
        cluster.set(job, "COMPLETED")
    assert sorted(job.request.folder for job in ended.result(60)) == [one.folder for one in requests]


@pytest.mark.parametrize("state", ["SUSPENDED", "REQUEUE_HOLD", "PREEMPTED", "NODE_FAIL"])
def test_a_job_that_will_go_on_has_not_ended(cluster, requests, background, state):
    queue = Queue(Slurm())
    ended = background(queue.run(requests[:1]))
    until(lambda: cluster.states)
    cluster.set(1, state)
    asked_thrice(queue)
    assert not ended.done()
    cluster.set(1, "CANCELLED by 1000")
    assert [job.state for job in ended.result(60)] == ["CANCELLED"]


def test_jobs_outlast_a_silent_sacct_and_a_queue_that_others_fill(cluster, requests, background, monkeypatch):
    monkeypatch.setattr(module, "UNCLEAR_SECONDS", 0)
    (cluster.home / "sbatch.error").write_text("sbatch: error: AssocMaxSubmitJobLimit")
    (cluster.home / "sacct.error").write_text("slurmdbd is down")
    queue = Queue(Slurm())
    ended = background(queue.run(requests[:1]))
    asked_thrice(queue)
    (cluster.home / "sbatch.error").unlink()
    until(lambda: cluster.states)
    asked_thrice(queue)
    assert not ended.done()
    (requests[0].folder / "1_0_result.pkl").touch()
    assert [job.state for job in ended.result(60)] == ["COMPLETED"]


def test_a_later_queue_adopts_live_jobs_and_replaces_the_others(cluster, requests, background):
    killed = Queue(Slurm())
    assert all(map(killed._submit, requests[:3]))
    cluster.set(2, "OUT_OF_MEMORY")
    (cluster.home / "3.state").unlink()  # Accounting has long forgotten it.
    os.utime(requests[2].folder / "3_submitted.pkl", (0, 0))
    ended = background(Queue(Slurm()).run(requests[:3]))
    until(lambda: 5 in cluster.states)
    for job in (1, 4, 5):
        cluster.set(job, "COMPLETED")
    found = {job.request.folder.name: job.id for job in ended.result(60)}
    assert found == {"job0": "1", "job1": "4", "job2": "5"}


def test_work_that_an_earlier_job_has_just_finished_is_not_submitted_again(cluster, requests, background):
    assert all(map(Queue(Slurm())._submit, requests[:2]))
    for job in (1, 2):
        cluster.set(job, "COMPLETED")
    ended = background(Queue(Slurm()).run([replace(requests[0], is_done=lambda: True), requests[1]]))
    until(lambda: 3 in cluster.states)
    cluster.set(3, "COMPLETED")
    assert {job.request.folder.name: job.id for job in ended.result(10)} == {"job0": "1", "job1": "3"}


def test_stopping_cancels_the_jobs(cluster, requests, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(Queue, "_wait", interrupt)
    with pytest.raises(KeyboardInterrupt):
        next(Queue(Slurm()).run(requests[:2]))
    assert list(cluster.states.values()) == ["CANCELLED by 1000"] * 2
    assert not list(requests[0].folder.glob("*.pkl"))


def test_a_lasting_refusal_is_an_error(cluster, requests):
    (cluster.home / "sbatch.error").write_text("sbatch: error: invalid partition specified: gpus")
    with pytest.raises(SubmissionError, match="invalid partition"):
        next(Queue(Slurm()).run(requests))


@pytest.mark.parametrize(("parameters", "seconds"), [({}, 300), ({"timeout_min": 4}, 60)])
def test_a_job_is_warned_in_time_to_save(cluster, requests, parameters, seconds):
    Queue(Slurm("slurm", parameters))._submit(requests[0])
    assert f"--signal=USR2@{seconds}\n" in cluster.script(1)
