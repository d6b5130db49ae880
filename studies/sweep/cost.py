"""About how much training a plan holds, in FLOPs and in time."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch

from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.state import state_of
from lightning_modules.hardware.devices import gpu_has_bf16
from lightning_modules.hardware.matmul import matmul_library, using_library
from lightning_modules.hardware.memory import cpu_memory
from studies.bench import seconds
from studies.sweep.plan import Plan
from studies.sweep.worker import Job

# The share of a large product's speed that a run reaches, and the seconds that it and a step take besides.
EFFICIENCY, OVERHEAD, STEP_OVERHEAD = 0.4, 4.0, 0.01
PROBE_SECONDS = 0.1
# The FLOPs of a step too small to keep several threads busy, and the memory to allow for such a run.
SMALL_STEP, SMALL_RUN_BYTES = 2e10, 2e9
MOST_JOBS = 8


@dataclass(frozen=True)
class Cost:
    """Of the runs that are planned so far.

    Attributes:
        flops: Each run's, by its folder.
        final: The folders of those that have ended for good.
        extensions: The most tuning runs that may yet be added.
        steps: Each run's.
    """

    flops: dict[Path, float]
    final: frozenset[Path] = frozenset()
    extensions: int = 0
    steps: dict[Path, int] = field(default_factory=dict)

    @classmethod
    def of(cls, plan: Plan, folder: Path | None) -> "Cost":
        flops, steps, extensions = dict[Path, float](), dict[Path, int](), 0
        for part, place in plan.with_parts(folder or Path()):
            for point in part.points:
                runs = (*point.trials.values(), *point.runs.values())
                flops |= {place / run: float(point.tokens * point.sizes["flops_per_token"]) for run in runs}
                steps |= {place / run: point.settings["trainer"]["max_steps"] for run in runs}
                if part.tuning and not part.is_ready(point):
                    extensions += len(part.tuning.factors) + part.tuning.extend - len(point.trials)
        final = (run for run in flops if folder and state_of(RunFolder(run)).is_final)
        return cls(flops, frozenset(final), extensions, steps)

    def left(self, tried: Collection[Path] = ()) -> "Cost":
        due = {run: flops for run, flops in self.flops.items() if run not in self.final and run not in tried}
        return Cost(due, steps=self.steps)

    def seconds(self, run: Path | None = None, jobs: int = 1) -> float:
        """On this machine, for one run or for all. Jobs share its cores, and have a GPU each if they can."""
        speed = EFFICIENCY * _product_speed() * min(jobs, torch.cuda.device_count() or 1)
        return sum(
            (OVERHEAD + STEP_OVERHEAD * self.steps.get(folder, 0)) / jobs + flops / speed
            for folder, flops in self.flops.items()
            if run in (None, folder)
        )


def suitable_jobs(plan: Plan) -> int:
    """How many runs to train at once. Small ones on a CPU finish sooner with a core each than with all."""
    for point in (point for part, _ in plan.with_parts(Path()) for point in part.points):
        flops, steps = point.tokens * point.sizes["flops_per_token"], point.settings["trainer"]["max_steps"]
        if flops > SMALL_STEP * steps or not Job(point.settings).is_on_one_cpu:
            return 1
    return max(min(torch.get_num_threads(), int(cpu_memory() / SMALL_RUN_BYTES), MOST_JOBS), 1)


def in_words(duration: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if duration >= 2 * size:
            return f"{duration / size:,.0f} {unit}"
    return f"{duration:.0f} seconds"


@cache
def _product_speed() -> float:
    """FLOPs per second of a large matrix product."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    size = 4096 if device.type == "cuda" else 512
    matrix = torch.ones(size, size, device=device, dtype=torch.bfloat16 if gpu_has_bf16() else torch.float32)
    times: list[float] = []
    end = time.monotonic() + PROBE_SECONDS
    with using_library(matmul_library(device)):
        while len(times) < 3 or time.monotonic() < end:
            times.append(seconds(lambda: matrix @ matrix, device))
    return 2 * size**3 / min(times)
