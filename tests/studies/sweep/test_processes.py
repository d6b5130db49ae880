from contextlib import closing
from pathlib import Path

import pytest

from lightning_modules.experiment.run_folder import RunFolder
from studies.sweep.file import read_sweep
from studies.sweep.planning import make_plan
from studies.sweep.running.processes import side_by_side
from studies.sweep.worker import Run
from tests.processes import eventually
from tests.runs import summary
from tests.studies.sweep.files import written

pytestmark = pytest.mark.slow

PLUGIN = """
import os, sys
from attention import register
from attention.variants.gqa import MultiHeadAttention

@register("telling")
class Telling(MultiHeadAttention):
    def output(self, heads, x):
        if x.requires_grad:
            print("process", os.getpid(), flush=True)
            if "crashing" in sys.argv[-1]:
                os._exit(3)
        return super().output(heads, x)
"""


def test_a_process_takes_further_runs_until_it_crashes_or_the_sweep_ends(monkeypatch, tmp_path, tiny):
    monkeypatch.chdir(tmp_path)
    Path("telling.py").write_text(PLUGIN)
    written({"telling": {"model.attention": "telling"}})
    (point,) = make_plan(read_sweep("sweep.yaml", [*tiny, "--plugin=telling.py"]), Path("out")).points

    def run(name, seed=0, steps=2):
        own = {"run_dir": name, "seed_everything": seed}
        own["trainer"] = point.settings["trainer"] | {"max_steps": steps}
        return Run(point.settings | own, point.record.content, point.checked)

    def processes(name):
        return {line for line in Path(name, "log.txt").read_text().splitlines() if line.startswith("process")}

    due = [run("crashing"), run("first", seed=1), run("second"), run("endless", steps=10**6)]
    with closing(side_by_side(due, 1)) as ended:
        assert [next(ended) for _ in range(3)] == [(due[0], 3), (due[1], None), (due[2], None)]
        assert eventually(Path("endless/metrics.csv").exists, 60)
    assert RunFolder(Path("endless")).checkpoint.exists()
    assert processes("first") == processes("second") == processes("endless") != processes("crashing")
    assert len(processes("first")) == 1
    run("here")()
    assert summary("second")["val_loss"] == summary("here")["val_loss"] != summary("first")["val_loss"]
