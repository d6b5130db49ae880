"""`--kv_cache` in each command that takes it."""

import json
from pathlib import Path

import pandas
import pytest

from cli.kv_cache import take
from tests.questions import facts, write_jsonl
from tests.runs import stories, summary
from tests.studies.sweep.files import written

pytestmark = pytest.mark.usefixtures("unrendered")

PLUGIN = """
from attention import Eviction, register_policy

@register_policy("mine")
class Mine(Eviction):
    power: float = 1.0

    def score(self, seen):
        return {score}
"""
GOOD, MIXES_ROWS = "seen.values.norm(dim=-1) ** self.power", "seen.values.norm(dim=-1).flip(0)"
SMALL = ["--kv_cache.budget=6", "--kv_cache.chunk=4"]


@pytest.fixture
def run(trained):
    return trained("--data.context=64")


@pytest.fixture
def position(lightning):
    write_jsonl("long.jsonl", [{"text": stories(30, 11).replace("<|endoftext|>", "")}])
    return ["--tasks", "position", "--text=long.jsonl", "--context=48", "--limit=4"]


def test_evaluate_adds_the_full_cache_and_a_control_and_report_joins_folders(
    lightning, run, trained, position
):
    policies = ["--kv_cache", "h2o", "streaming", "--kv_cache.budget", "8", "48", "--kv_cache.chunk=4"]
    assert take(["--kv_cache", "h2o budget=8", "kivi bits=2"], several=True)[1] == []
    lightning("evaluate", run, *position, *policies, "--run_dir=a")
    scores = pandas.read_csv("a/scores.csv").query("metric == 'loss_within'").set_index("kv_cache")
    names = [f"{name} budget={n} chunk=4" for name in ("h2o", "streaming", "random") for n in (8, 48)]
    assert list(scores.index) == ["full", *names]
    assert scores.loc["full", "cache_bytes"] == 48 * 2 * 2 * 32 * 4
    assert list(scores["delta"][1:]) == pytest.approx(list(scores["value"][1:] - scores["value"].iloc[0]))
    assert scores.loc[names[1::2], "delta"].abs().max() < 1e-5 < scores.loc[names[::2], "delta"].abs().min()
    assert scores.loc[names[::2], "cache_bytes"].max() < scores.loc["full", "cache_bytes"] / 4

    lightning("evaluate", trained("--data.context=64", "--model.attention=mqa"), *position, "--run_dir=b")
    lightning("report", "a", "b", "--run_dir=both")
    assert len(pandas.read_csv("both/quality_against_bytes.csv")) == 8


def test_a_window_at_evaluation_equals_streaming_token_by_token(lightning, run, position):
    lightning("evaluate", run, *position, "--model.window=7", "--run_dir=a")
    policy = ["--kv_cache=streaming", "--kv_cache.budget=6", "--kv_cache.keep_first=0", "--kv_cache.chunk=1"]
    lightning("evaluate", run, *position, *policy, "--run_dir=b")
    (windowed,), (full, streamed, _) = (
        [row["value"] for row in summary(name)["scores"] if row["metric"] == "loss_within"] for name in "ab"
    )
    assert windowed == pytest.approx(streamed, abs=1e-6) != full
    assert "cannot change" in lightning("evaluate", run, *position, "--model.shape.width=8", status=2).err


def test_needles_have_a_log_probability_in_both_orders(lightning, run):
    found = []
    for hidden in ("false", "true"):
        flags = ["--tasks=needle", "--context=200", "--limit=2", f"--hide_question={hidden}"]
        lightning("evaluate", run, *flags, "--kv_cache=h2o", "--kv_cache.budget=6", f"--run_dir={hidden}")
        found.append([row["value"] for row in summary(hidden)["scores"] if row["metric"] != "accuracy"])
    assert found[0][0] == pytest.approx(found[1][0], abs=1e-5)
    assert abs(found[0][1] - found[1][1]) > 1e-5


def test_test_and_generate_take_a_policy(lightning, run):
    flags = ["--config=qa/popqa", f"--model.pretrained={run}", "--wandb=false"]
    flags.append(f"--data.source={write_jsonl('facts.jsonl', facts(6))}")
    perplexities = []
    for name, policy in enumerate([[], ["--kv_cache.budget=99"], SMALL]):
        lightning("test", *flags, *["--kv_cache=h2o"] * bool(policy), *policy, f"--run_dir=r{name}")
        perplexities.append(summary(f"r{name}")["answer_ppl"])
    assert perplexities[0] == pytest.approx(perplexities[1], rel=1e-5) != perplexities[2]
    assert "h2o budget=6 chunk=4" in Path("r2/config.yaml").read_text()

    sampled = ["generate", run, "--max_new_tokens=40", "--temperature=1"]
    assert lightning(*sampled).out == lightning(*sampled, "--kv_cache=tova", "--kv_cache.budget=41").out
    assert lightning(*sampled).out != lightning(*sampled, "--kv_cache=tova", "--kv_cache.budget=1").out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kv_cache=h2o"], "needs `kv_cache.budget`"),
        (["--kv_cache.budget=4"], "needs a policy's name"),
        (["--kv_cache=h2o", "--kv_cache.budget=-1"], "from 1"),
        (["--kv_cache=h2o", "--kv_cache.budget=4", "--kv_cache.bits=2"], "no argument bits"),
    ],
)
@pytest.mark.parametrize("command", ["generate", "evaluate"])
def test_a_senseless_policy_gets_one_line(lightning, run, command, flags, cause):
    (line,) = lightning(
        command, run, *["--tasks=needle"] * (command == "evaluate"), *flags, status=2
    ).err.splitlines()
    assert cause in line


def test_a_policy_of_ones_own_is_checked_and_recorded(lightning, run, position):
    Path("mine.py").write_text(PLUGIN.format(score=GOOD))
    assert json.loads(lightning("check", "mine.py", "--json").out)["policies"]["mine"]["padded"] == "passed"
    flags = ["--plugin=mine.py", "--kv_cache=mine", *SMALL, "--kv_cache.power=2"]
    lightning("evaluate", run, *position, *flags, "--run_dir=a")
    (policy,) = {json.dumps(row["policy"]) for row in summary("a")["scores"] if "mine" in row["kv_cache"]}
    assert json.loads(policy)["power"] == 2
    assert json.loads(policy)["digests"]


def test_a_policy_that_mixes_rows_is_refused(lightning, run, position):
    Path("mine.py").write_text(PLUGIN.format(score=MIXES_ROWS))
    lightning("check", "mine.py", status=1)
    flags = ["--plugin=mine.py", "--kv_cache=mine", *SMALL]
    assert "fails the check padded" in lightning("evaluate", run, *position, *flags, status=2).err


@pytest.mark.slow
def test_bench_and_a_sweep_take_policies(lightning, tiny, position):
    sizes = ["--attentions=mha", "--contexts=64", "--repeats=1", "--device=cpu"]
    lightning("bench", *tiny, *sizes, "--kv_cache=h2o", *SMALL, "--run_dir=timed")
    full, evicted = summary("timed")["decoding"]
    assert evicted["cache_bytes"] < full["cache_bytes"] / 5

    evaluate = {"tasks": ["position"], "text": "long.jsonl", "context": 32, "limit": 4}
    evaluate["kv_cache"] = {"name": "h2o", "budget": [4, 8], "chunk": 4}
    lightning(*written({"mha": {}}, seeds=[0, 1], evaluate=evaluate), *tiny)
    assert pandas.read_csv("out/quality_against_bytes.csv")["kv_cache"].nunique() == 5
    assert "Cache policies" in Path("out/report.html").read_text()
