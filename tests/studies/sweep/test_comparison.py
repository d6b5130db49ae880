import re
import shutil
from pathlib import Path

import pytest
import yaml

from tests.processes import Job
from tests.runs import ROOT, forget_plugins, stories, summary

pytestmark = pytest.mark.slow

LATENT = ROOT / "examples/latent.py"
QUICK = {
    "seeds": [0, 1],
    "match": {"params": "non_embedding", "vary": "ffn_width"},
    "tune": {"factors": [1, 2], "extend": 0},
    "evaluate": ["position"],
    "recall": {
        "set": {
            "data.pairs": [2],
            "data.validation_size": 8,
            "trainer.max_steps": 2,
            "model.shape.width": 32,
        },
        "seeds": [0],
        "tune": False,
    },
    "synthetic": {"tasks": ["s3"], "seeds": [0], "set": {"trainer.max_steps": 2, "data.validation_size": 8}},
    "bench": {"contexts": [16], "repeats": 1},
}


def test_one_command_gives_all_the_evidence_even_if_it_is_killed(lightning, tiny, drafts):
    Path("quick.yaml").write_text(yaml.safe_dump(QUICK))
    flags = ["compare", LATENT, "--against", "mha", "--config=quick.yaml", *tiny, "--run_dir=out"]
    flags += ["--trainer.max_steps=2", "--sample_tokens=0"]
    Job(*flags).until(lambda: len(list(Path("out").glob("tuning/*/summary.json"))) >= 3).kill()
    assert int(re.search(r"12 runs, of which (\d+) are still", lightning(*flags).err)[1]) <= 9

    found = summary("out")
    mha, latent = found["points"]
    assert (latent["attention"], latent["n"], latent["reference"]) == ("latent", 2, "mha")
    assert latent["params_non_embedding"] == pytest.approx(mha["params_non_embedding"], rel=0.01)
    assert latent["lr_factor"] in (1, 2)
    for name in ("differences", "learning_rates", "loss_curves", "recall", "tasks", "position", "bench"):
        assert Path(f"out/{name}.csv").stat().st_size
    for name in ("results", "learning_rates", "recall", "scores", "cost", "speed"):
        assert r"\textbf{latent" in Path(f"out/tables/{name}.tex").read_text()
    assert Path("out/tables/recall.md").read_text().count("1 on the plateau") == 2
    assert [(row["attention"], row["task"]) for row in found["synthetic"]] == [
        (name, task) for task in ("recall", "s3, beyond") for name in ("mha", "latent")
    ]
    page = Path("out/report.html").read_text()
    for fact in ("train.txt", "Muon", "latent.py", "def query", "torch"):
        assert fact in page
    assert "of which 0 are still" in lightning("sweep", "--config=out/sweep.yaml", "--run_dir=out").err


def test_a_dry_run_writes_a_sweep_file_whose_edits_count(lightning):
    flags = ["compare", "{name: lrkv, rank: 2}", "--against", "mqa", "--dry_run", "--run_dir=out"]
    assert "takes roughly" in lightning(*flags).out
    file = Path("out/sweep.yaml")
    content = yaml.safe_load(file.read_text())
    assert (content["baseline"], content["highlight"]) == ("mqa", ["lrkv"])
    assert not list(Path("out").glob("*/*-seed*"))

    file.write_text(file.read_text().replace("arms:\n", "arms:\n  mine: {model.attention: gla}\n"))
    assert "mine" in lightning(*flags).out
    assert "mine" not in lightning(*flags, "--seeds", "4").out
    assert any("mine" in one.read_text() for one in Path("out").glob("*.yaml"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["mha", "--against", "mha"], "nothing to compare"),
        (["mhaa"], "mha"),
        (["mqa", "--model.attention=gqa"], "Name the attentions before"),
        (["missing.py"], "missing.py"),
        (["mqa", "--reuse=nowhere"], "nowhere is not a sweep's folder"),
    ],
)
def test_a_mistake_leaves_no_folder(lightning, flags, cause):
    assert cause in lightning("compare", *flags, "--run_dir=out", status=2).err
    assert not Path("out").exists()


def test_a_killed_comparison_finishes_in_another_place_with_the_same_numbers(
    lightning, tiny, unrendered, shared_data
):
    lines = (shared_data / "corpus/wikitext2_raw_valid.txt").read_text().splitlines(keepends=True)
    Path("wikitext.txt").write_text("".join(lines[:600]))
    Path("quick.yaml").write_text(yaml.safe_dump(QUICK | {"bench": False}))
    shutil.copy(LATENT, "latent.py")
    flags = [
        "compare",
        "latent.py",
        "--against",
        "mha",
        "--config=quick.yaml",
        *tiny[2:],
        "--sample_tokens=0",
    ]
    flags += ["--data.source=wikitext.txt", "--data.validation_bytes=4000"]
    lightning(*flags, "--run_dir=whole")
    Job(*flags, "--run_dir=out").until(lambda: list(Path("out").glob("runs/*/summary.json"))).kill()
    assert not Path("out/summary.json").exists()
    finished = {path.parent.name: path.read_bytes() for path in Path("out").glob("*/*/summary.json")}

    Path("far/away").mkdir(parents=True)
    Path("out").rename("far/away/moved")
    Path("latent.py").unlink()
    forget_plugins()
    lightning("sweep", "--config=far/away/moved/sweep.yaml", "--run_dir=far/away/moved")
    now = {path.parent.name: path.read_bytes() for path in Path("far/away/moved").glob("*/*/summary.json")}
    assert finished.items() <= now.items()
    for name in (
        "tables/results.md",
        "tables/scores.md",
        "tables/recall.md",
        "differences.csv",
        "position.csv",
    ):
        assert Path("far/away/moved", name).read_text() == Path("whole", name).read_text()


def test_a_config_changes_only_what_it_says(lightning):
    Path("mine.yaml").write_text("seeds: [4, 5]\nrecall: false\n")
    lightning("compare", "mqa", "--against", "mha", "--config=mine.yaml", "--dry_run", "--run_dir=out")
    content = yaml.safe_load(Path("out/sweep.yaml").read_text())
    assert (content["seeds"], content["match"]["vary"], content["recall"]) == ([4, 5], "ffn_width", False)


def test_a_second_comparison_trains_only_its_own_runs(lightning, tiny, unrendered):
    Path("quick.yaml").write_text(yaml.safe_dump(QUICK | {"bench": False}))
    flags = ["--against", "mha", "--config=quick.yaml", *tiny, "--trainer.max_steps=2", "--sample_tokens=0"]
    lightning("compare", "mqa", *flags, "--run_dir=first")
    before = {path: path.stat().st_mtime_ns for path in Path("first").rglob("*")}
    said = lightning("compare", LATENT, *flags, "--reuse=first", "--run_dir=second").err
    assert "Took 6 runs" in said
    assert said.count("Training latent") == said.count("Training ") == 6
    assert before == {path: path.stat().st_mtime_ns for path in Path("first").rglob("*")}
    lightning("compare", LATENT, *flags, "--run_dir=alone")
    for name in ("tables/results.md", "tables/scores.md", "tables/recall.md"):
        assert Path("second", name).read_text() == Path("alone", name).read_text()

    # Recall and S3 read no text, so only their runs are the same experiments.
    Path("other.txt").write_text(stories(120, seed=4))
    other = ["compare", LATENT, *flags, "--data.source=other.txt", "--reuse=first", "--run_dir=third"]
    assert "Took 2 runs" in lightning(*other).err


def test_the_same_command_continues_a_comparison_as_version_0_2_began_it(lightning):
    Path("out").mkdir()
    Path("out/sweep.yaml").write_bytes(stored := (ROOT / "tests/fixtures/comparison_0.2.yaml").read_bytes())
    assert "56 runs" in lightning("compare", "forgetting", "--dry_run", "--run_dir=out").out
    assert Path("out/sweep.yaml").read_bytes() == stored
