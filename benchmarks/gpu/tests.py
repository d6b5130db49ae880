"""The stage `tests`: the tests marked gpu, side by side, with a row for each."""

import os
from importlib.util import find_spec
from itertools import groupby

import pytest

from benchmarks.gpu.kit import ROOT
from benchmarks.gpu.models import BASELINE
from benchmarks.gpu.stage import Stage, expect

# A CUDA context and its libraries. The tests' models are tiny.
BYTES_OF_A_WORKER = 3e9


def run(stage: Stage) -> None:
    os.chdir(ROOT)
    # Other files are not even collected, since some import wandb or datasets.
    files = [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
    options = ["-m", "gpu", f"--gpu-device={stage.host.device}", f"--basetemp={stage.scratch / 'tests'}"]
    options += ["-p", "no:cacheprovider", "--continue-on-collection-errors", "--tb=short", "--durations=10"]
    options += [f"--deselect={name}" for name in stage.done if "::" in name]
    if stage.host.is_gpu and find_spec("xdist"):
        # Compiling is most of the work, and each worker has one core for it.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        options += [f"--numprocesses={stage.host.workers(BYTES_OF_A_WORKER)}", "--dist=worksteal"]
    status = pytest.main([*files, *options], plugins=[Rows(stage)])
    expect(status == pytest.ExitCode.OK, f"pytest exited with {status}.")


class Rows:
    """A pytest plugin."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.announced = stage, False

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """On a CPU, one case of each test shows that its body works: the baseline's, if it has one."""
        if not self.stage.host.is_gpu:
            tests = groupby(items, key=lambda item: item.nodeid.partition("[")[0])
            items[:] = [max(cases, key=lambda case: BASELINE in case.name) for _, cases in tests]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.stage.announce(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        if not self.announced:
            self.announced = True
            self.stage.announce(ids)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._send_failure(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._send_failure(report)
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "It is expected to fail."
            self.stage.send({"name": report.nodeid, "status": "skipped", "found": reason})
        elif report.when == "call":
            self.stage.send({"name": report.nodeid, "status": "passed", "seconds": report.duration})

    def _send_failure(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        """With the traceback, which pytest itself would print only if it reached its end."""
        trace = report.longreprtext
        error = next((line[1:].strip() for line in trace.splitlines() if line.startswith("E ")), trace[-200:])
        self.stage.send({"name": report.nodeid, "status": "failed", "error": error, "trace": trace[-4000:]})
