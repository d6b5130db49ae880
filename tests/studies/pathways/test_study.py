"""The command, on a tiny model that has learned half of its questions."""

import signal
from pathlib import Path

import numpy as np
import pandas
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from cli.main import main
from studies.pathways import EXPERIMENTS
from tests.processes import Job
from tests.questions import facts, write_jsonl
from tests.runs import summary
from tests.wandb_files import offline_runs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pathways")
    rows = [row | {"question": "What is it that is, to you, the " + row["question"]} for row in facts(160)]
    rows[0]["question"] = "<script>=1 " + rows[0]["question"]
    known, asked = write_jsonl(folder / "known.jsonl", rows[:80]), write_jsonl(folder / "asked.jsonl", rows)
    model = [
        "--model.attention=lrkv",
        "--model.shape.layers=2",
        "--model.shape.width=64",
        "--trainer.max_steps=80",
    ]
    assert not main(
        [
            "fit",
            "--config=qa/questions",
            f"--data.source={known}",
            *model,
            "--wandb=false",
            f"--run_dir={folder / 'run'}",
        ]
    )
    # As for a model from elsewhere, nothing says which questions it has seen.
    assert not main(["export", str(folder / "run"), f"--out={folder / 'model'}"])
    (folder / "model/trained_on.json").unlink()
    common = ["--accelerator=cpu", "--wandb=false", "--max_new_tokens=6", "--min_group=3", "--penalties=0.1"]
    return ["pathways", folder / "model", "--data", f"popqa={asked}", *common, "--run_dir=out"]


def stages():
    return {path: path.stat().st_mtime_ns for path in Path("out/stages").rglob("*.pt")}


@pytest.mark.usefixtures("drafts")
def test_every_experiment_runs_and_a_small_set_is_left_out(lightning, flags):
    few = write_jsonl("few.jsonl", facts(30, seed=1))
    output = lightning(*flags, f"--data=mine={few}", "--experiments=all").out
    found, small = summary("out")["datasets"].values()
    assert (small["examples"], small["best_layer"], small["auc"]) == (30, None, {})
    assert "wrong answers, and a probe needs 20 of each" in small["refused"]
    assert small["refused"] in Path("out/report.html").read_text()
    assert "mine left out" in output
    assert [name for name in EXPERIMENTS if "refused" in found[name] and name != "mixture"] == []
    # So few samples may not fill both experts. Planted data shows what they do.
    assert ("mixture_of_probes" in found["auc"]) != ("Mixture was refused on popqa: a fold's" in output)
    assert {"probe", "min_logit", "relation_only", "pathway_reweighting"} < set(found["auc"])

    samples = pandas.read_parquet("out/samples.parquet").query("dataset == 'popqa'")
    assert (len(samples), samples["right"].mean()) == (found["examples"], found["accuracy"])
    assert 0.4 < found["accuracy"] < 0.6
    samples = samples[samples["left_out"].isna()]
    clean, knocked = (np.stack(samples[column]) for column in ("p_clean", "p_knockout"))
    chosen = clean[np.arange(len(clean)), samples["layer"].astype(int)]
    assert found["auc"]["probe"] == pytest.approx(roc_auc_score(samples["right"], chosen))
    table = pandas.read_csv("out/delta_p.csv")
    assert list(table)[:7] == ["dataset", "layer", "group", "n", "delta_p", "low", "high"]
    row = table.query("layer == 1 and group == 'q_anchored'").iloc[0]
    changes = (
        100
        * np.where(clean > 0.5, knocked - clean, clean - knocked)[
            (clean[:, 1] > 0.5) != (knocked[:, 1] > 0.5), 1
        ]
    )
    assert [row["n"], row["delta_p"]] == pytest.approx([len(changes), changes.mean()])
    assert [row["low"], row["high"]] == pytest.approx(
        list(stats.ttest_1samp(changes, 0).confidence_interval())
    )
    everything = found["knockout"]["all"]
    assert everything["answer_ppl_knockout"] > 2 * everything["answer_ppl_clean"]
    control = found["random"]
    assert control["all"]["n"] == control["knockout"]["n"] == len(samples) - control["left_out"]
    assert control["all"]["delta_p"] != control["knockout"]["delta_p"]
    for name in ("delta_p", "null", "probes", "random", "patching", "answer_only", "saliency"):
        assert all(Path(f"out/{name}.{kind}").exists() for kind in ("png", "pdf", "csv"))


@pytest.mark.usefixtures("unrendered")
def test_a_changed_setting_repeats_only_the_stages_that_depend_on_it(lightning, flags):
    flags = [*flags, "--limit=100", "--folds=3", "--batch_size=100"]
    lightning(*flags)
    for flag, expected in (
        ("--min_group=4", set()),
        ("--penalties=1", {"probes"}),
        ("--knockout=zero", {"knockout", "random"}),
        ("--site=residual", {"clean", "knockout", "random", "probes"}),
    ):
        before = stages()
        lightning(*flags, flag)
        assert before.items() <= stages().items()
        assert {path.parent.name.partition("-")[0] for path in stages().keys() - before.keys()} == expected


@pytest.mark.usefixtures("unrendered")
def test_models_get_their_own_results_and_no_usable_set_is_said(lightning, flags, tiny):
    lightning("fit", *tiny, "--data.context=128", "--run_dir=other")
    lightning(*flags[:2], "other", *flags[2:], "--experiments=none")
    first, second = (datasets["popqa"] for datasets in summary("out")["models"].values())
    assert (first["accuracy"] > 0.4, second["accuracy"], "random" in first) == (True, 0, False)
    assert "No set has enough" in lightning(flags[0], "other", *flags[2:]).out
    assert not Path("out/delta_p.png").exists()


@pytest.mark.usefixtures("unrendered", "drafts")  # In the forked ranks, and in this process.
def test_killed_and_continued_on_two_ranks_it_gives_the_same_results(lightning, flags):
    flags = [*flags, "--batch_size=8", "--folds=3", "--experiments=random,reweighting"]
    lightning(*flags, "--run_dir=one", "--wandb=true")
    assert {"delta_p", "delta_p_table", "popqa/auc/probe"} <= offline_runs("one")[0].keys
    job = Job(*flags)
    job.until(lambda: list(Path("out/stages").glob("*/clean-*/*.pt"))).kill()
    assert job.ranks[0].exitcode == -signal.SIGKILL
    before = stages()
    Job(*flags, ranks=2, devices_flag="--devices").finish()
    assert before.items() < stages().items()
    assert summary("out")["datasets"] == summary("one")["datasets"]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--experiments=salience", "Unknown experiment 'salience'"),
        ("--data=popka", "not a QA set"),
        ("--data=nq=gone.jsonl", "gone.jsonl"),
        ("--data=mine=bare.csv", "no answers"),
        ("--site=mlp", "takes one of ffn, attention, residual"),
        ("--folds=2", "at least 3"),
        ("--config=mine.yaml", "Did you mean limit?"),
    ],
)
def test_a_mistake_exits_2_before_any_work(lightning, flags, flag, cause):
    Path("bare.csv").write_text("question\nWho?\n")
    Path("mine.yaml").write_text("limits: 3\n")
    assert cause in lightning(*flags, flag, status=2).err
    assert not Path("out").exists()


@pytest.mark.parametrize(("name", "models", "limit"), [("smollm2", 1, 800), ("llama", 2, 3000)])
def test_the_packaged_configs_are_valid_and_flags_replace_their_lists(
    lightning, monkeypatch, name, models, limit
):
    seen = []
    monkeypatch.setattr("cli.pathways.run_pathways", lambda settings, folder: (seen.append(settings), None))
    lightning("pathways", f"--config=pathways/{name}")
    lightning("pathways", "mine", f"--config=pathways/{name}", "--data=nq")
    assert (len(seen[0].models), len(seen[0].data), seen[0].limit) == (models, 4, limit)
    assert (seen[1].models, seen[1].data, seen[1].limit) == (["mine"], ["nq"], limit)


@pytest.mark.usefixtures("drafts")
def test_questions_that_were_trained_on_are_left_out(lightning, flags):
    output = lightning(flags[0], flags[1].with_name("run"), *flags[2:]).out
    (found,) = summary("out")["datasets"].values()
    assert (found["trained_on"], found["examples"]) == (76, 160 - 76)
    assert "76 questions" in output
