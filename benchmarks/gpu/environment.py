"""The stage `environment`: what the other stages run on."""

import platform
import shutil
import subprocess
from functools import partial
from importlib import metadata

import torch

from attention.kernels import choose_kernel
from benchmarks.gpu.kit import ROOT
from benchmarks.gpu.stage import Host, Row, Stage, expect

PACKAGES = (
    "torch",
    "triton",
    "xformers",
    "fla-core",
    "lightning",
    "jsonargparse",
    "transformers",
    "wandb",
    "datasets",
)
GPU_FIELDS = "name,memory.total,compute_cap,driver_version,power.limit"


def run(stage: Stage) -> None:
    host = stage.host
    stage.measure(
        {
            "machine": partial(_machine, host),
            "packages": _packages,
            "commit": lambda: {"found": _output("git", "-C", str(ROOT), "describe", "--always", "--dirty")},
            "driver": lambda: {"found": _output("nvidia-smi", f"--query-gpu={GPU_FIELDS}", "--format=csv")},
            "device": partial(_device, host),
            "kernel in bf16": partial(_kernel, host, torch.bfloat16),
            "kernel in fp32": partial(_kernel, host, torch.float32),
        }
    )


def _machine(host: Host) -> Row:
    found = f"{platform.platform()}, {host.cores} cores, Python {platform.python_version()}"
    return {"found": found, "start_method": host.start_method}


def _packages() -> Row:
    versions = {name: next((d.version for d in metadata.distributions(name=name)), None) for name in PACKAGES}
    found = ", ".join(f"{name} {version or 'absent'}" for name, version in versions.items())
    return {"found": found, "versions": versions}


def _output(program: str, *arguments: str) -> str:
    if shutil.which(program) is None:
        return f"{program} is absent"
    done = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=10, check=False)
    return (done.stdout or done.stderr).strip()


def _device(host: Host) -> Row:
    if not host.is_gpu:
        return {"found": f"a CPU with {torch.backends.cpu.get_cpu_capability()}"}
    name, count = torch.cuda.get_device_name(), torch.cuda.device_count()
    expect(torch.cuda.is_bf16_supported(including_emulation=False), f"The {name} has no bf16.")
    return {"found": f"{count} x {name}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"}


def _kernel(host: Host, dtype: torch.dtype) -> Row:
    choice = choose_kernel("xformers" if host.is_gpu else "auto", host.device, dtype)
    return {"found": f"{choice.name}: {choice.reason}"}
