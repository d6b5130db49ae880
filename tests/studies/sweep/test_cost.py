import pytest
import torch

from studies.sweep import cost
from studies.sweep.file import read_sweep
from studies.sweep.planning import make_plan
from tests.studies.sweep.files import written


@pytest.mark.parametrize(
    ("flags", "threads", "gigabytes", "jobs"),
    [
        ([], 4, 64, 4),
        ([], 64, 64, 8),
        ([], 4, 5, 2),
        ([], 4, 1, 1),
        (["--trainer.devices=2"], 4, 64, 1),
        (["--data.batch_size=65536"], 4, 64, 1),
    ],
)
def test_small_runs_on_a_cpu_get_a_core_each(monkeypatch, tmp_path, tiny, flags, threads, gigabytes, jobs):
    monkeypatch.chdir(tmp_path)
    written({"mha": {}})
    plan = make_plan(read_sweep("sweep.yaml", [*tiny, *flags]), None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(cost, "cpu_memory", lambda: gigabytes * 10**9)
    assert cost.suitable_jobs(plan) == jobs
