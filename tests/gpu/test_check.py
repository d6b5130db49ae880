"""The GPU check itself, on a CPU."""

import json
import os
import signal
import subprocess
import sys
import time
from zipfile import ZipFile

import pytest
import torch

from benchmarks.gpu import check
from benchmarks.gpu.kit import use_kit
from benchmarks.gpu.models import Scale
from benchmarks.gpu.plan import SHARES, deadlines, fitting
from benchmarks.gpu.stage import expect
from tests.runs import ROOT


def read(folder):
    report = json.loads((folder / "report.json").read_text())
    stages = report["stages"]
    return report, {name: {row["name"]: row for row in stage["rows"]} for name, stage in stages.items()}


@pytest.mark.slow
def test_every_stage_passes_on_a_cpu_without_wandb_and_datasets(tmp_path):
    script = "import sys; sys.modules.update(wandb=None, datasets=None); "
    script += "from benchmarks.gpu.__main__ import main; sys.exit(main())"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-c", script, "--device=cpu", "--minutes=20", f"--run_dir={tmp_path}"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr

    report, rows = read(tmp_path)
    assert {name: stage["status"] for name, stage in report["stages"].items()} == dict.fromkeys(
        SHARES, "passed"
    )
    assert "no GPU result" in report["finding"]
    assert "no GPU result" in (tmp_path / "report.html").read_text()
    ran = {name.partition("::")[0] for name, row in rows["tests"].items() if row["status"] == "passed"}
    assert ran >= {f"tests/gpu/test_{name}.py" for name in ("generation", "questions", "training")}
    assert rows["fit"]["learns"]["summary"]["precision"] == "bf16-mixed"
    assert rows["training"]["compile caches"]["found"].startswith("2 of 2")
    compiled = rows["training"]["mha, sdpa, compiled"]
    assert compiled["tokens_per_second"] > 0 < compiled["peak_bytes"]
    assert (compiled["mfu"], compiled["waits"]) == (None, None)
    assert rows["decoding"]["mha, sdpa, compiled"]["decode_tokens_per_second"] > 0
    assert rows["profile"]["aten::mm"]["calls"] > 0


def wrong(stage):
    stage.measure({"first": lambda: expect(False, "It is wrong."), "second": dict})


def crashing(stage):
    print("Last words.")
    stage.measure({"first": dict, "second": lambda: signal.raise_signal(signal.SIGKILL)})


def hanging(stage):
    stage.measure({"first": dict, "second": signal.pause})


@pytest.mark.slow
def test_a_stage_that_fails_crashes_or_hangs_loses_nothing_else(tmp_path, monkeypatch):
    stages = {
        "environment": hanging,
        "tests": crashing,
        "fit": wrong,
        "training": lambda stage: None,
        "profile": lambda stage: stage.measure({"first": dict}),
    }
    monkeypatch.setattr(check, "STAGES", stages)
    assert check.run_check(list(stages), "cpu", None, tmp_path, tmp_path, end=time.monotonic() + 40) == 1

    report, rows = read(tmp_path)
    found = {
        name: (stage["status"], [row["status"] for row in stage["rows"]])
        for name, stage in report["stages"].items()
    }
    assert found == {
        "environment": ("out of time", ["passed", "not reached"]),
        "tests": ("failed", ["passed", "not reached"]),
        "fit": ("failed", ["failed", "passed"]),
        "training": ("failed", []),
        "profile": ("passed", ["passed"]),
    }
    assert "It is wrong." in rows["fit"]["first"]["error"]
    assert report["stages"]["tests"]["output"] == "Last words.\n"
    assert "Not asked for: decoding, kernels." in (tmp_path / "report.html").read_text()

    monkeypatch.setitem(
        stages, "environment", lambda stage: stage.measure({"first": signal.pause, "second": dict})
    )
    check.run_check(list(stages), "cpu", None, tmp_path, tmp_path, time.monotonic() + 40, resume=True)
    report, continued = read(tmp_path)
    assert report["stages"]["environment"]["status"] == "passed"
    assert continued | {"environment": None} == rows | {"environment": None}


def test_a_gpu_is_timed_on_the_124m_config():
    scale = Scale.on(torch.device("cuda"))
    assert (scale.shape.width, scale.context, scale.rows, scale.accumulation) == (768, 2048, 16, 16)


def test_a_stage_inherits_the_time_that_earlier_ones_leave():
    assert deadlines(["training"], 10, 70) == {"training": pytest.approx(70)}
    whole = deadlines(list(SHARES), 0, sum(SHARES.values()))
    assert whole["fit"] == pytest.approx(SHARES["environment"] + SHARES["fit"])


def test_the_first_call_has_the_self_test_a_fit_and_the_training_speed():
    assert fitting(list(SHARES), 8.75 * 60) == ["environment", "fit", "training"]
    assert fitting(["tests"], 1) == ["tests"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["", "scale", "bias"])
def test_the_dry_run_passes_a_real_kernel_and_fails_a_broken_wrapper(tmp_path, fault):
    pytest.importorskip("triton")
    script = f"""
import pathlib
from benchmarks.dry_run import worker
from attention.kernels.xformers import split
whole = split._attend
def attend(query, keys, values, bias, scale):
    bias, scale = bias.roll({int(fault == "bias")}, -1), scale * {1.1 if fault == "scale" else 1}
    return whole(query, keys, values, bias, scale)
split._attend = attend
worker.work("values", "split keys, mla", pathlib.Path("{tmp_path}/rows"))
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, check=True)
    row = json.loads((tmp_path / "rows").read_text().splitlines()[-1])
    assert (row["status"], "differed" in row.get("error", "")) == (
        ("failed", True) if fault else ("passed", False)
    )


def test_the_kit_adds_only_what_is_lacking(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "")
    for name in ("lacking_package", "pytest"):
        with ZipFile(tmp_path / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
    use_kit(tmp_path / "unpacked", kit=tmp_path)
    assert [path.name for path in (tmp_path / "unpacked").iterdir()] == ["lacking_package.py"]
    subprocess.run([sys.executable, "-S", "-c", "import lacking_package, cli"], cwd=tmp_path, check=True)
