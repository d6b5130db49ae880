"""Checks attnlab on this machine's GPU, and writes report.json, report.html and log.txt."""

import argparse
import os
import signal
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.gpu.kit import use_kit
from benchmarks.gpu.plan import SHARES


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"Of {', '.join(SHARES)}. By default all.")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="A CPU runs every stage at a tiny size.")
    add("--attentions", nargs="+", metavar="NAME", help="To time. By default all, and on a CPU one.")
    add("--minutes", type=float, default=8.75, help="The time limit, which the stages share.")
    add("--resume", action="store_true", help="Go on with what the report in the folder has not reached.")
    add("--run_dir", type=Path, default=Path("runs/gpu"), help="Folder of the report.")
    options = parser.parse_args()
    if unknown := [name for name in options.stages if name not in SHARES]:
        parser.error(f"Unknown stage {unknown[0]!r}. Choose from: {', '.join(SHARES)}.")
    if not options.minutes > 0:
        parser.error("--minutes must be positive.")
    return options


def main() -> int:
    options = parse()
    end = time.monotonic() + 60 * options.minutes
    # Unwinding ends the stage that is running, and records that in the report.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with TemporaryDirectory(prefix="gpu-check-") as name:
        scratch = Path(name)
        use_kit(scratch / "kit")
        os.environ.update(ATTNLAB_CACHE=str(scratch / "tokens"), HF_HUB_OFFLINE="1", WANDB_MODE="disabled")
        # Otherwise asking whether there is a GPU starts CUDA, which a forked stage could not use.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        try:
            from attention import ConfigError
            from benchmarks.gpu.check import run_check
        except ModuleNotFoundError as error:
            print(f"error: {error}. Run `make install`, or bring `make gpu-kit`'s wheels.", file=sys.stderr)
            return 2
        try:
            stages = [name for name in SHARES if name in (options.stages or SHARES)]
            return run_check(
                stages, options.device, options.attentions, options.run_dir, scratch, end, options.resume
            )
        except ConfigError as error:
            print(f"error: {error}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            return 130


if __name__ == "__main__":
    sys.exit(main())
