import csv
import shutil
import signal
from pathlib import Path

import pytest
from scipy import stats

from lightning_modules.experiment.run_folder import RunFolder
from studies.sweep.file import read_sweep
from studies.sweep.planning import make_plan
from studies.sweep.running.execution import execute
from tests import figures
from tests.processes import Job, eventually
from tests.runs import ROOT, summary
from tests.slurm import Cluster
from tests.studies.sweep.files import TWO_ARMS, written
from tests.wandb_files import offline_runs

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _quick_reports(monkeypatch):
    monkeypatch.setattr(figures, "UNRENDERED", "loss|loss_curves|quality_against_cache|axes")


def results(folder="out", without=("tokens_per_second",)):
    with Path(folder, "results.csv").open() as file:
        return [
            {key: value for key, value in row.items() if key not in without} for row in csv.DictReader(file)
        ]


def finished(folder="out"):
    return {path.parent.name: path.stat().st_mtime_ns for path in Path(folder).glob("runs/*/summary.json")}


def test_a_sweep_is_its_fits_with_scipys_paired_intervals(lightning, tiny):
    figures.UNRENDERED = "loss"
    arms = TWO_ARMS | {"lrkv": {"model.attention": "lrkv", "model.attention.rank": [2, 4], "seeds": [1]}}
    output = lightning(*written(arms, seeds=[0, 1, 2]), *tiny).out
    rows, points = results(), summary("out")["points"]
    assert [(row["arm"], row["seed"], row["model.attention.rank"]) for row in rows[-3:]] == [
        ("mqa", "2", ""),
        ("lrkv", "1", "2"),
        ("lrkv", "1", "4"),
    ]
    lightning(
        "fit",
        *tiny,
        "--model.attention=lrkv",
        "--model.attention.rank=4",
        "--seed_everything=1",
        "--run_dir=alone",
    )
    assert float(rows[-1]["val_loss"]) == summary("alone")["val_loss"]
    mha, mqa = ([float(row["val_loss"]) for row in rows if row["arm"] == arm] for arm in TWO_ARMS)
    low, high = stats.ttest_rel(mqa, mha).confidence_interval()
    assert points[1]["delta_ci95"] == pytest.approx([low, high])
    assert (points[1]["n"], points[1]["val_loss_mean"]) == (3, pytest.approx(sum(mqa) / 3))
    assert ("is within" in output) == (low < 0 < high)
    assert points[3]["delta_mean"] == pytest.approx(summary("alone")["val_loss"] - mha[1])
    assert (points[3]["model.attention.rank"], points[3]["delta_ci95"]) == (4, None)
    for name in ("loss_curves", "quality_against_cache", "axes"):
        assert all(Path(f"out/{name}.{kind}").stat().st_size for kind in ("png", "pdf", "csv"))


def test_only_what_is_new_or_changed_runs(lightning, tiny):
    Path("text.txt").write_text(Path(tiny[0].partition("=")[2]).read_text())
    flags = [*tiny, "--data.source=text.txt", "--trainer.max_steps=2"]

    def new_runs(*arguments):
        before = finished()
        lightning(*arguments)
        assert before.items() <= finished().items()
        return len(finished()) - len(before)

    one = {"mha": {}}
    assert new_runs(*written(one), *flags) == 1
    assert new_runs(*written({"renamed": {}}), *flags, "--checkpoint_every=1") == 0
    assert new_runs(*written(TWO_ARMS), *flags) == 1
    assert new_runs(*written(one), *flags, "--seeds", "0", "1") == 1
    old = results()[0]["val_loss"]
    assert new_runs(*written(one), *flags, "--model.optimizer.lr=0.001") == 1
    assert [row["val_loss"] != old for row in results()] == [True]
    Path("text.txt").write_text("Another story.\n" + Path("text.txt").read_text())
    assert new_runs(*written(one), *flags) == 1


def test_killed_midway_it_ends_with_the_same_results(lightning, tiny):
    flags = [*written(seeds=[0, 1]), *tiny, "--trainer.max_steps=16", "--checkpoint_every=2"]
    lightning(*flags, "--run_dir=unbroken")
    job = Job(*flags)
    job.until(lambda: len(list(Path("out").glob("runs/*/checkpoints/last.ckpt"))) == 3).kill()
    assert (job.ranks[0].exitcode, len(finished())) == (-signal.SIGKILL, 2)
    assert "(of 4 runs, 2 not finished)" in lightning("report", "out").out
    assert [row["status"] for row in results()] == ["finished", "unfinished", "finished", "waiting"]
    assert "Resuming at step" in lightning(*flags).err
    assert results() == results("unbroken")


def test_a_diverged_or_failed_run_is_reported_and_the_rest_go_on(lightning, tiny, rendered_figures):
    Path("broken.py").write_text(
        "from attention import register\nfrom attention.variants.gqa import MultiHeadAttention\n"
        "@register('broken')\nclass Broken(MultiHeadAttention):\n    def output(self, heads, x):\n"
        "        assert not x.requires_grad, '<script>=1+1'\n        return super().output(heads, x)\n"
    )
    arms = {"broken": {"model.attention": "broken"}, "wild": {"model.optimizer.lr": 1e30}, "mha": {}}
    flags = [*written(arms, baseline="mha"), *tiny, "--plugin=broken.py"]
    assert "1 diverged, 1 failed" in lightning(*flags, status=1).out
    assert [(row["status"], bool(row["val_loss"])) for row in results()] == [
        ("failed", False),
        ("diverged", False),
        ("finished", True),
    ]
    page = Path("out/report.html").read_text()
    assert "&lt;script&gt;=1+1" in page
    assert "<script>" not in page
    assert "3 runs, of which 1 are still to do" in lightning(*flags, status=1).err


def test_losses_over_different_tokens_are_compared_in_bits_per_byte(lightning, tiny):
    output = lightning(*written({"small": {}, "large": {"data.vocab_size": 320}}), *tiny).out
    small, large = summary("out")["points"]
    assert large["delta_mean"] is None
    assert large["delta_bpb_mean"] == pytest.approx(large["val_bpb_mean"] - small["val_bpb_mean"])
    assert " bits " in output


@pytest.mark.parametrize(
    ("way", "devices"),
    [("--jobs=2", {"latent": 2, "mha": 1}), ("--slurm=local", {"latent": 1})],
    ids=["jobs", "slurm"],
)
def test_other_processes_give_the_same_results(lightning, tiny, way, devices):
    Path("attention.py").write_text("raise SystemExit('the user has a file of this name')")
    flags = [*tiny, f"--plugin={ROOT / 'examples/latent.py'}"]
    lightning(*written({name: {"model.attention": name} for name in devices}), *flags, "--run_dir=here")
    arms = {name: {"model.attention": name, "trainer.devices": count} for name, count in devices.items()}
    lightning(*written(arms), *flags, way)
    assert [float(row["val_loss"]) for row in results()] == pytest.approx(
        [float(row["val_loss"]) for row in results("here")], abs=1e-4
    )
    assert [int(row["world_size"]) for row in results()] == list(devices.values())


def test_a_sweep_on_a_mixture_says_how_often_each_source_was_read(lightning, tiny):
    source, validation = (flag.partition("=")[2] for flag in tiny[:2])
    Path("small.txt").write_text("A small source. " * 20)
    Path("mix.yaml").write_text(f"data: {{source: [{source}, small.txt]}}")
    lightning(*written({"mha": {}}, base="mix.yaml"), *tiny[1:], "--data.weights=[1, 3]")
    (run,) = Path("out/runs").iterdir()
    passes = 0.75 * summary(run)["tokens"] / summary(run)["data"]["train_tokens/1"]
    assert "shares of 25.0% and 75.0%" in summary("out")["setup"]
    assert f" and {passes:.2f} times" in summary("out")["setup"]
    lightning("validate", f"--run_dir={run}", f"--data.source={validation}")


def test_twelve_runs_outlast_a_submit_limit_and_a_killed_sweep(lightning, tiny, tmp_path, monkeypatch):
    cluster = Cluster(tmp_path / "slurm", monkeypatch, limit=3)
    flags = [*written(seeds=list(range(6))), *tiny, "--trainer.max_steps=2", "--slurm"]
    Job(*flags).until((cluster.home / "refused").exists).kill()
    assert cluster.states == dict.fromkeys((1, 2, 3), "PENDING")
    cluster.set(3, "SUSPENDED")
    with cluster:
        second = Job(*flags).until(lambda: len(finished()) == 11)
        cluster.set(3, "PENDING")
        assert "Following the jobs of an earlier command" in second.finish()
    assert cluster.states == dict.fromkeys(range(1, 13), "COMPLETED")
    assert len(results()) == len(finished()) == 12


def test_a_killed_sweep_leaves_no_run_behind(lightning, tiny):
    job = Job(*written({"mha": {}}), *tiny, "--trainer.max_steps=1000000", "--trainer.devices=auto")
    job.until(lambda: list(Path("out").glob("runs/*/metrics.csv"))).kill()
    (run,) = map(RunFolder, Path("out/runs").iterdir())
    log = run.path / "log.txt"
    eventually(lambda: "Stopping after this step" in log.read_text() and run.checkpoint.exists(), 60)
    assert run.checkpoint.exists()


def test_a_two_by_two_sweep_makes_four_wandb_runs_in_one_group(lightning, tiny):
    lightning(*written(seeds=[0, 1]), *tiny, "--trainer.max_steps=1", "--wandb=true")
    runs = offline_runs("out")
    assert len({run.id for run in runs}) == len(runs) == 4
    assert {run.group for run in runs} == {"out"}
    assert [sum("train_loss" in row for row in run.history) for run in runs] == [1] * 4


def test_other_pretrained_weights_never_pass_for_the_planned_ones(lightning, tiny):
    def pretrain(seed):
        shutil.rmtree("start", ignore_errors=True)
        lightning("fit", *tiny, "--run_dir=start", f"--seed_everything={seed}")

    flags = [*tiny, "--model.pretrained=start"]
    pretrain(0)
    lightning(*written({"mha": {}}), *flags)
    pretrain(1)
    plan = make_plan(read_sweep("sweep.yaml", flags), Path("out"))
    pretrain(2)
    execute(plan, Path("out"))
    assert "has changed since the sweep began" in lightning("report", "out").out
    assert [row["status"] for row in results()] == ["failed"]


def test_the_finding_says_which_sizes_matching_has_left_unequal(lightning, tiny):
    arms = {"mha": {}, "gated": {"model.attention": "eg_mla", "model.attention.gate_dim": 32}}
    lightning(*written(arms, match={"params": "non_embedding", "vary": "ffn_width"}), *tiny)
    mha, gated = (point["params_total"] for point in summary("out")["points"])
    said = f"total parameters are not matched for gated ({gated / mha:.2f} times)"
    assert said in summary("out")["finding"]
