import os
import platform
import subprocess
import sys

import pytest

from tests.runs import ROOT


@pytest.mark.parametrize(
    ("given", "spins"),
    [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "None")],
)
def test_idle_threads_spin_briefly_unless_the_user_says_otherwise(given, spins):
    # Importing torch ends the script, with the value that OpenMP would have read.
    script = (
        "import os, sys, cli.main\n"
        "def watch(event, details):\n"
        "    if event == 'import' and details[0] == 'torch':\n"
        "        print(os.environ.get('GOMP_SPINCOUNT'), flush=True), os._exit(0)\n"
        "sys.addaudithook(watch), cli.main.main(['fit'])"
    )
    clean = {key: value for key, value in os.environ.items() if not key.startswith(("GOMP_", "OMP_WAIT"))}
    found = subprocess.check_output([sys.executable, "-c", script], env=clean | given, cwd=ROOT, text=True)
    assert found.strip() == spins


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's allocator")
@pytest.mark.parametrize(("given", "kept"), [({}, True), ({"MALLOC_TRIM_THRESHOLD_": "0"}, False)])
def test_a_started_process_keeps_freed_memory_too_unless_the_user_says_otherwise(given, kept):
    child = (
        "import resource\n"
        "def step():\n"
        "    tensors = [b'x' * 2**22 for _ in range(8)]\n"
        "    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt\n"
        "*_, before, after = (step() for _ in range(4))\n"
        "print(after - before)"
    )
    parent = (
        "import subprocess, sys, cli.process\n"
        "cli.process.keep_freed_memory(), subprocess.run([sys.executable, '-c', sys.argv[1]])"
    )
    clean = {key: value for key, value in os.environ.items() if not key.startswith(("MALLOC_", "GLIBC_"))}
    faults = subprocess.check_output([sys.executable, "-c", parent, child], env=clean | given, cwd=ROOT)
    assert (int(faults) < 8) == kept
