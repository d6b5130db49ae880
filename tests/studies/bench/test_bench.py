"""What the benchmarks rest on. Nothing here depends on a time."""

from functools import partial

import pandas
import pytest
import torch
from torch._dynamo.testing import CompileCounter

from studies.bench import peak_bytes
from tests.runs import ROOT, summary

pytestmark = pytest.mark.slow


def test_the_gauge_sees_the_most_that_is_held_at_once():
    def work():
        kept = torch.empty(1000, dtype=torch.uint8)
        for size in (5000, 3000):
            torch.empty(size, dtype=torch.uint8)
        return kept

    assert peak_bytes(work, torch.device("cpu")) == 6000


@pytest.mark.usefixtures("drafts")
def test_bench_measures_each_attention_and_kernel(lightning, tiny):
    attentions = [
        "--attentions",
        "mha",
        "latent",
        "{name: eg_mla, kv_rank: 4}",
        f"--plugin={ROOT / 'examples/latent.py'}",
    ]
    sizes = ["--contexts", "8", "64", "--repeats=1", "--decode_batch=2", "--device=cpu"]
    output = lightning("bench", *tiny, *attentions, "--kernels", "sdpa", "eager", *sizes, "--run_dir=out").out
    table = pandas.read_csv("out/bench.csv").set_index(["label", "context"])
    assert len(table) == 12
    assert "eg_mla kv_rank=4 eager" in output
    # Rows x tokens, with room for the six steps, x layers x values x bytes.
    assert table.loc[("mha sdpa", 64), "cache_bytes"] == 2 * 70 * 2 * 64 * 4
    assert table.loc[("eg_mla kv_rank=4 sdpa", 64), "cache_bytes"] == 2 * 70 * 2 * 8 * 4
    rebuild = (table["decode_peak_bytes"] - table["cache_bytes"]).xs(64, level="context")
    assert rebuild["eg_mla kv_rank=4 sdpa"] > 2 * 64 * 64 * 4 > rebuild["mha sdpa"]
    assert all(row["peak_bytes"] > 0 < row["tokens_per_second"] for row in summary("out")["training"])


QUICK = ["--device=cpu", "--contexts=8", "--repeats=1", "--run_dir=out"]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--kernels=xformers", "cannot run"),
        ("--contexts=0", "positive"),
        ("--attentions=null", "takes names"),
        ("--attentions={rank: 3}", "takes names"),
        ("--trainer.accumulate_grad_batches=0", "at least 1"),
        ("--trainer.devices=0", "at least 1"),
        ("--trainer.devices=3", "multiple of 3"),
        ("--trainer.accelerator=gpu", "would run on cpu"),
        (f"--decode_batch={2**50}", "Nothing fits in memory"),
    ],
)
def test_bench_names_a_mistake(lightning, tiny, flag, cause):
    assert cause in lightning("bench", *tiny, *QUICK, "--attentions=mha", flag, status=2).err


@pytest.mark.usefixtures("unrendered")
def test_the_default_contexts_are_measured(lightning, tiny):
    lightning("bench", *tiny, "--attentions", "mha", "--repeats=1", "--decode_batch=1", "--run_dir=out")
    assert [row["context"] for row in summary("out")["decoding"]] == [128, 512, 2048]


def test_labels_show_the_arguments_that_reached_each_attention(lightning, tiny):
    chosen = ["--config=attention/mla", "--model.attention.kv_rank=4", "--attentions", "mla", "eg_mla"]
    lightning("bench", *tiny, *QUICK, *chosen)
    ranks = {label: model["attention"]["kv_rank"] for label, model in summary("out")["models"].items()}
    assert ranks == {"mla kv_rank=4": 4, "eg_mla": 32 // 4}


@pytest.mark.usefixtures("unrendered")
def test_an_update_is_spread_over_a_devices_micro_batches(lightning, tiny, monkeypatch):
    def clock(work, device):
        work()
        return 6.0 if work.__name__ == "update" else 1.0

    monkeypatch.setattr("studies.bench.measure.seconds", clock)
    split = ["--trainer.devices=2", "--trainer.accumulate_grad_batches=4"]
    lightning("bench", *tiny, *QUICK, *split, "--attentions=mha")
    (row,) = summary("out")["training"]
    assert (row["batch"], row["tokens_per_second"]) == (1, 4 * 16 / (4 + 6))


@pytest.mark.usefixtures("unrendered")
def test_attentions_take_turns_so_that_a_drift_shows_in_both(lightning, tiny, monkeypatch):
    # A turn reads the clock nine times, and twice more in the first, for the memory.
    times = iter([1.0] * 22 + [4.0] * 18 + [2.0] * 18)
    monkeypatch.setattr("studies.bench.measure.seconds", lambda work, device: (work(), next(times))[1])
    lightning("bench", *tiny, *QUICK, "--repeats=3", "--attentions", "mha", "mla")
    speeds = [
        [row[f"tokens_per_second{end}"] for end in ("_low", "", "_high")]
        for row in summary("out")["training"]
    ]
    assert speeds == [[16, 32, 64]] * 2


@pytest.mark.usefixtures("unrendered")
def test_what_fits_in_memory_is_kept(lightning, tiny):
    output = lightning("bench", *tiny, *QUICK, "--attentions=mha", "--contexts", "8", 2**50).out
    assert "Out of memory, so missing in part or whole: mha." in output
    assert [row["context"] for row in summary("out")["decoding"]] == [8]


def test_compiled_decoding_is_compiled_before_it_is_timed(lightning, tiny, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=(counter := CompileCounter())))
    graphs = []

    def seconds(work, device):
        before = counter.frame_count
        work()
        graphs.append(counter.frame_count - before)
        return 1.0

    monkeypatch.setattr("studies.bench.measure.seconds", seconds)
    flags = "--attentions", "mla", "--contexts", "8", "300", "--repeats=1", "--run_dir=out"
    lightning("bench", *tiny, *flags, "--compile_decoding")
    assert (counter.frame_count, sum(graphs)) == (2, 0)
