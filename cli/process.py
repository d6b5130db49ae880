"""Settings of the interpreter and of the C libraries under torch. The user's own variables win."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

# For each of glibc's variables: its number in `mallopt`, and the bytes.
THRESHOLDS = {"MALLOC_MMAP_THRESHOLD_": (-3, 2**25), "MALLOC_TRIM_THRESHOLD_": (-1, 2**30)}


def keep_freed_memory() -> None:
    """Keep a step's freed activations for the next one, which would otherwise fault each page in again."""
    tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        for variable, (number, size) in THRESHOLDS.items():
            ctypes.CDLL(None).mallopt(number, size)
            os.environ[variable] = str(size)  # For the processes that this one starts, such as a sweep's.


def share_cores() -> None:
    """Have idle OpenMP threads spin only briefly. Longer spins double the time of runs that share cores."""
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def is_the_command() -> bool:
    """False in a program that calls `main`, whose own attentions another process would not know."""
    script = Path(sys.argv[0])
    return script.name in ("lightning", "attnlab") or script == Path(__file__).with_name("__main__.py")


def import_quickly(module: str) -> None:
    """Import without collecting garbage, unless a program has called `main` and the collector is its own."""
    if "torch" not in sys.modules:
        with making_lasting_objects():
            import_module(module)


@contextmanager
def making_lasting_objects() -> Iterator[None]:
    """The libraries make millions of lasting objects, which the garbage collector would keep scanning."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
