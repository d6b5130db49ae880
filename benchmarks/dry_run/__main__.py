"""Runs, builds and lowers the code for a GPU on a CPU, and writes report.json, report.html and log.txt."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.gpu.report import GpuReport, Kind
from datamodules.progress import say

DRY_RUN = Kind(
    "attnlab GPU dry run",
    ("values", "builds", "lowering"),
    "This is no GPU result: kernels were interpreted, built or lowered on a CPU. It shows no race, no "
    "miscompilation and no speed.",
)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.dry_run", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"Of {', '.join(DRY_RUN.stages)}. By default all.")
    add("--only", default="", metavar="PATTERN", help="Only the rows whose names match this expression.")
    add("--run_dir", type=Path, default=Path("runs/gpu-dry-run"), help="Folder of the report.")
    options = parser.parse_args()
    if unknown := [name for name in options.stages if name not in DRY_RUN.stages]:
        parser.error(f"Unknown stage {unknown[0]!r}. Choose from: {', '.join(DRY_RUN.stages)}.")
    stages = [name for name in DRY_RUN.stages if name in (options.stages or DRY_RUN.stages)]
    report = GpuReport(options.run_dir, "cpu", stages, DRY_RUN)
    with TemporaryDirectory() as scratch:
        for name in stages:
            say(f"{name}...")
            with report.running(name) as result, report.log.open("a") as log:
                (rows := Path(scratch, name)).touch()
                command = [sys.executable, "-m", "benchmarks.dry_run.worker", name, options.only, str(rows)]
                status = subprocess.run(command, stdout=log, stderr=log, check=False).returncode
                result.add([json.loads(line) for line in rows.read_text().splitlines()])
                result.conclude(status)
            report.tell(name)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
