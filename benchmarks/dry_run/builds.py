"""The stage `builds`: the kernels that a run's self-test launches, built for an H100 and not run."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

from triton.runtime import autotuner
from triton.runtime.jit import JITFunction

from attention.kernels import BACKENDS
from attention.kernels.self_test import forgetting_test, self_test, step_test
from attention.kernels.xformers.split import SplitKeys
from attention.operations.recurrence import Form
from benchmarks.dry_run.fake_gpu import SHARED_BYTES
from benchmarks.dry_run.values import CPU, DTYPE, FORMS
from benchmarks.gpu.stage import Row, expect

HEADS, HEAD_DIM = 12, 64
STEPS = {"mha": (12, 12, 64), "gqa": (32, 8, 128), "mla": (12, 1, 224), "the widest head": (16, 1, 512)}


def rows() -> dict[str, Callable[[], Row]]:
    """At the sizes of `scale/124m`. DeltaNet has the operator of Gated DeltaNet."""
    fla, tests = BACKENDS["fla"], dict[str, Callable[[], str | None]]()
    for name, sizes in STEPS.items():
        tests[f"split keys, {name}"] = partial(step_test, SplitKeys(), CPU, DTYPE, *sizes)
    for name, small in FORMS.items():
        decays, extra = small.decays if small.decays < 2 else HEAD_DIM, small.value_size - small.key_size
        form = Form(HEADS, HEAD_DIM, HEAD_DIM + extra, decays, small.delta, small.general)
        tests[f"fla, {name}"] = partial(self_test, fla, CPU, DTYPE, HEAD_DIM, "recurrence", form)
    tests["fla, forgetting"] = partial(forgetting_test, fla, CPU, DTYPE, HEAD_DIM)
    return {name: partial(_built, test) for name, test in tests.items() if name != "fla, deltanet"}


def _built(test: Callable[[], str | None]) -> Row:
    """A launch only builds its kernel, so the test stops at its first case, on values that mean nothing."""
    kernels, run = dict[str, int](), JITFunction.run

    def build(function: Any, *arguments: Any, **options: Any) -> Any:
        kernel = run(function, *arguments, **options | {"warmup": True})
        kernels[kernel.name] = max(kernel.metadata.shared, kernels.get(kernel.name, 0))
        return kernel

    with (
        patch.object(JITFunction, "run", build),
        patch.object(autotuner.Autotuner, "_bench", lambda *_, **__: [0.0] * 3),
    ):
        fault = test()
    expect("raised" not in (fault or ""), f"{fault}.")
    return summary_of(kernels)


def summary_of(kernels: dict[str, int]) -> Row:
    """From each kernel's shared memory, in bytes."""
    expect(kernels, "No kernel was built.")
    name, most = max(kernels.items(), key=lambda item: item[1])
    expect(most <= SHARED_BYTES, f"{name} needs {most:,} bytes of shared memory, and has {SHARED_BYTES:,}.")
    return {"found": f"{len(kernels)} kernels", "shared_bytes": most, "kernels": kernels}
