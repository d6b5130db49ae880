"""One stage in a process of its own, since each needs Triton or torch set up in another way."""

import json
import math
import os
import re
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.dry_run import fake_gpu


def work(stage: str, pattern: str, output: Path) -> None:
    """Append the rows whose names match to `output`, one JSON object on each line."""
    if stage == "lowering":
        fake_gpu.load_device(output.parent)
    if stage == "values":
        import_module("benchmarks.dry_run.interpreter").interpret()
    else:
        os.environ.update(XFORMERS_ENABLE_TRITON="1", FLA_CACHE_RESULTS="0")
        fake_gpu.pose_as_h100()

    import torch

    from benchmarks.gpu.stage import Host, Stage

    rows = import_module(f"benchmarks.dry_run.{stage}").rows()
    with output.open("a") as file:
        host = Host(torch.device("cpu"), "spawn", 1, None)
        sender = Stage(
            host, [], output.parent, math.inf, lambda row: print(json.dumps(row), file=file, flush=True)
        )
        sender.measure({name: one for name, one in rows.items() if re.search(pattern, name)})


if __name__ == "__main__":
    work(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
