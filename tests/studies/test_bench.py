"""What the benchmarks rest on. Nothing here depends on a time."""

import traceback

import pandas
import pytest
import torch
from lightning.pytorch import Callback
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from attention import RMSNorm
from decoder.loss import token_cross_entropy
from studies.bench import peak_bytes
from tests.runs import ROOT, summary


def test_the_gauge_sees_the_most_that_is_held_at_once():
    def work():
        kept = torch.empty(1000, dtype=torch.uint8)
        for size in (5000, 3000):
            torch.empty(size, dtype=torch.uint8)
        return kept

    assert peak_bytes(work, torch.device("cpu")) == 6000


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


def test_labels_show_the_arguments_that_reached_each_attention(lightning, tiny):
    chosen = ["--config=attention/mla", "--model.attention.kv_rank=4", "--attentions", "mla", "eg_mla"]
    lightning("bench", *tiny, *QUICK, *chosen)
    ranks = {label: model["attention"]["kv_rank"] for label, model in summary("out")["models"].items()}
    assert ranks == {"mla kv_rank=4": 4, "eg_mla": None}


def test_an_update_is_spread_over_a_devices_micro_batches(lightning, tiny, monkeypatch):
    def clock(work, device):
        work()
        return 6.0 if work.__name__ == "update" else 1.0

    monkeypatch.setattr("studies.bench.measure.seconds", clock)
    split = ["--trainer.devices=2", "--trainer.accumulate_grad_batches=4"]
    lightning("bench", *tiny, *QUICK, *split, "--attentions=mha")
    (row,) = summary("out")["training"]
    assert (row["batch"], row["tokens_per_second"]) == (1, 4 * 16 / (4 + 6))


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


def test_what_fits_in_memory_is_kept(lightning, tiny):
    output = lightning("bench", *tiny, *QUICK, "--attentions=mha", "--contexts", "8", 2**50).out
    assert "Out of memory, so missing in part or whole: mha." in output
    assert [row["context"] for row in summary("out")["decoding"]] == [8]


def test_the_cpu_norm_equals_torchs_with_its_gradients():
    generator, norm = torch.Generator().manual_seed(0), RMSNorm(8, 1e-3)
    x, slope, gain = (torch.randn(size, generator=generator) for size in ((3, 5, 2, 16), (3, 2, 5, 8), (8,)))
    norm.weight.data, x = gain, (x + 1).requires_grad_()
    given = x[..., 4:12].transpose(1, 2)
    found, expected = norm(given), functional.rms_norm(given, (8,), norm.weight, 1e-3)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, (x, norm.weight), slope, retain_graph=True) for y in (found, expected))
    )


def test_a_target_whose_probability_underflows_keeps_its_loss():
    assert (
        token_cross_entropy(torch.tensor([[500.0]]), torch.tensor([[1.0], [0.0]]), torch.tensor([1])) == 500
    )


class Waits(Callback, TorchFunctionMode):
    """From the second step to the sixth, lists the project's calls that would wait for a device."""

    NAMES = ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__")
    found: list[str] = []  # noqa: RUF012

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ in self.NAMES:
            self.found.append(traceback.extract_stack()[-2].name)
        return function(*arguments, **options or {})

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1:
            self.__enter__()
        elif trainer.global_step == 5:
            self.__exit__(None, None, None)


QUIET = ["--trainer.log_every_n_steps=100", "--trainer.enable_progress_bar=false", "--model.schedule=cosine"]


def test_a_step_reads_no_value_back_from_the_device(lightning, tiny):
    lightning("fit", *tiny, *QUIET, f"--trainer.callbacks+={__name__}.Waits")
    # That one is asked at every step only on a CPU, and shows that the watch works.
    assert Waits.found == ["require_finite"] * 4


class Forbid(Callback):
    def on_train_batch_start(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if 1 < trainer.global_step < 5 else "default")


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu(lightning, tiny):
    try:
        lightning(
            "fit",
            *tiny,
            *QUIET,
            "--trainer.accelerator=cuda",
            "--trainer.devices=1",
            f"--trainer.callbacks+={__name__}.Forbid",
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
