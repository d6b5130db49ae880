"""What would give a meaningless number, or never end, gets one line that names the cause."""

import json
import resource
import subprocess
import sys

import pytest
from filelock import FileLock
from safetensors.torch import load_file, save_file

from tests.pretrained import save_pretrained
from tests.questions import write_jsonl
from tests.studies.sweep.files import written


@pytest.mark.parametrize("command", ["generate", "validate", "test", "evaluate", "convert"])
def test_logits_that_are_not_finite_end_a_command(lightning, tiny, tmp_path, command):
    save_pretrained(tmp_path / "model", max_position_embeddings=128)
    weights = load_file("model/model.safetensors")
    weights["model.layers.0.mlp.down_proj.weight"][0, 0] = float("inf")
    save_file(weights, "model/model.safetensors")
    write_jsonl(tmp_path / "questions.jsonl", [{"question": "Who?", "answers": ["cat"]}])
    text = [*tiny[:2], "--data.context=16", "--wandb=false"]
    flags = {
        "generate": ["model"],
        "validate": ["--model.pretrained=model", *text],
        "test": ["--model.pretrained=model", "--config=qa/nq", "--data.source=questions.jsonl"],
        "evaluate": ["model", "--tasks=needle", "--limit=1"],
        "convert": ["model", "--model.attention=mqa", "--calibration_tokens=1024", *text],
    }
    assert "not finite" in lightning(command, *flags[command], status=2).err


def test_sizes_in_the_hundreds_of_millions_are_refused_at_once(lightning, trained, tiny):
    for command in (
        ["evaluate", trained(), "--tasks=needle", "--limit=300000000"],
        ["convert", trained(), "--model.attention=mqa", "--calibration_tokens=300000000"],
        ["fit", *tiny, "--data.batch_size=300000000"],
    ):
        assert "at most" in lightning(*command, status=2).err


def test_an_export_replaces_what_a_killed_one_left_and_waits_for_no_other(lightning, trained, tmp_path):
    (partial := tmp_path / ".out.partial").mkdir()
    (partial / "model.safetensors").write_text("cut")
    with FileLock(tmp_path / ".out.lock"):
        assert "Another export" in lightning("export", trained(), "--out=out", status=2).err
    assert partial.exists()
    lightning("export", trained(), "--out=out")
    assert [one.name for one in tmp_path.iterdir()] == ["out"]
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "llama"


@pytest.mark.slow
def test_a_file_that_grows_too_large_is_named(tiny, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    command = [sys.executable, "-B", "-m", "cli", "fit", *tiny, f"--run_dir={tmp_path}"]
    done = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True, check=False)
    assert done.returncode
    assert str(tmp_path) in done.stderr.splitlines()[-1]
    assert "File too large" in done.stderr.splitlines()[-1]


def test_a_label_is_any_one_line(lightning, tiny):
    for label, status in (("3\u00a0heads", 0), ("a\u2028b", 2), ("a\u202eb", 2)):
        lightning(*written({"mha": {"label": label}}), *tiny, "--dry_run", status=status)
