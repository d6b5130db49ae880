"""Runs the stages in turn, and keeps the report up to date."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from attention import available, resolve
from benchmarks.gpu import decoding, environment, fit, kernels, profile, tests, training
from benchmarks.gpu.models import BASELINE
from benchmarks.gpu.plan import deadlines, fitting
from benchmarks.gpu.process import StageProcess, find_host
from benchmarks.gpu.report import GpuReport
from benchmarks.gpu.stage import Stage
from datamodules.progress import say

# The estimates count the imports, which are over by then.
STARTUP_SECONDS = 30
STAGES = {
    "environment": environment.run,
    "fit": fit.run,
    "training": training.run,
    "decoding": decoding.run,
    "profile": profile.run,
    "kernels": kernels.run,
    "tests": tests.run,
}


def run_check(
    stages: Sequence[str],
    device: str,
    attentions: Sequence[str] | None,
    folder: Path,
    scratch: Path,
    end: float,
    resume: bool = False,
) -> int:
    """The exit status: 0 if every stage that was asked for has passed, else 1."""
    start = time.monotonic()
    names = [resolve(name)[0] for name in attentions or (available() if device == "cuda" else [BASELINE])]
    names.sort(key=lambda name: name != BASELINE)
    report, host = GpuReport(folder, device, stages, resume=resume), find_host(torch.device(device))
    stages = [name for name in stages if report.stages[name].status not in ("passed", "failed")]
    if host.is_gpu:
        stages = fitting(stages, end - start + STARTUP_SECONDS)
    if host.is_gpu and host.free_bytes is None:
        say("No GPU can be used, so only the environment is looked at. DEVICE=cpu runs without one.")
        stages = ["environment"]
    for name, deadline in deadlines(stages, time.monotonic(), end).items():
        say(f"{name}: at most {deadline - time.monotonic():.0f} s")
        done = frozenset(
            key for key, row in report.stages[name].rows.items() if row["status"] != "not reached"
        )
        with (
            report.running(name) as result,
            StageProcess(
                partial(_without, done, STAGES[name]), host, names, scratch, deadline, report.log
            ) as process,
        ):
            for rows in process.rows():
                result.add(rows)
                report.write()
            result.conclude(process.exit_status)
        report.tell(name)
    if any(result.status in ("not reached", "out of time") for result in report.stages.values()):
        say("To go on from here, repeat the command with --resume.")
    return report.finish()


def _without(done: frozenset[str], run: Callable[[Stage], None], stage: Stage) -> None:
    run(replace(stage, done=done))
