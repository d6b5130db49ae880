import os
import platform
import subprocess
import sys

import pytest

from cli.process import is_the_command
from tests.runs import ROOT


@pytest.mark.parametrize(
    ("script", "expected"),
    [("bin/lightning", True), ("bin/attnlab", True), (ROOT / "cli/__main__.py", True), ("mine.py", False)],
)
def test_the_command_is_told_from_a_program_that_calls_it(monkeypatch, script, expected):
    monkeypatch.setattr(sys, "argv", [str(script), "compare"])
    assert is_the_command() == expected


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
