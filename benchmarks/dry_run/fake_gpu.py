"""Lets Triton build, and Inductor write, the code for an H100 without running it."""

import ctypes
import os
import subprocess
from importlib import import_module, metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any

SHARED_BYTES = 232_448
H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    warp_size=32,
    regs_per_multiprocessor=2**16,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block=48 * 2**10,
    shared_memory_per_block_optin=SHARED_BYTES,
    L2_cache_size=50 * 2**20,
    total_memory=80 * 2**30,
)


def load_device(folder: Path) -> None:
    """Give a torch without CUDA a device for autograd to run on. It must come before torch is imported."""
    torch = Path(str(metadata.distribution("torch").locate_file("torch")))
    if (torch / "lib/libtorch_cuda.so").exists():
        return
    source, library = Path(__file__).with_name("device.cpp"), folder / f"device{os.getpid()}.so"
    flags = [
        "-std=c++20",
        "-shared",
        "-fPIC",
        f"-I{torch}/include",
        f"-L{torch}/lib",
        f"-Wl,-rpath,{torch}/lib",
    ]
    subprocess.run(["g++", source, *flags, "-lc10", "-ltorch_cpu", "-o", library], check=True)
    ctypes.CDLL(str(library))


def pose_as_h100() -> None:
    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    def always(value: object) -> Any:
        return lambda *_, **__: value

    vars(torch.cuda).update(
        get_device_properties=always(H100),
        get_device_capability=always((H100.major, H100.minor)),
        get_device_name=always(H100.name),
        current_device=always(0),
        is_bf16_supported=always(True),
    )
    vars(import_module("torch.utils._triton")).update(has_triton=always(True))  # Before Inductor imports it.
    properties = {"max_shared_mem": SHARED_BYTES, "multiprocessor_count": H100.multi_processor_count}
    driver = SimpleNamespace(
        get_current_target=always(GPUTarget("cuda", 90, H100.warp_size)),
        get_current_device=always(0),
        get_current_stream=always(0),
        get_active_torch_device=always(torch.device("cpu")),
        get_benchmarker=always(None),
        utils=SimpleNamespace(get_device_properties=always(properties)),
    )
    triton.runtime.driver.set_active(driver)
