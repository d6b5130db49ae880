from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
import yaml

from lightning_modules import load_model
from studies.diversity import activation_grams, diversity_of, weight_grams
from tests.models import every_softmax, random_ids, tiny_decoder
from tests.processes import Job
from tests.runs import metrics, summary
from tests.wandb_files import offline_runs


def text(ids):
    return [{"inputs": ids, "targets": ids, "positions": torch.arange(ids.shape[1]).expand_as(ids)}]


def both(decoder):
    grams = (weight_grams(decoder)[0], activation_grams(decoder, text(random_ids(2, 12)))[0])
    return [diversity_of(gram) for gram in grams]


@torch.no_grad()
def test_identical_heads_have_rank_one_and_no_centered_value():
    decoder = tiny_decoder("mqa")
    weight = decoder.blocks[0].attention.to_query.weight
    weight.copy_(weight[:8].repeat(4, 1) * torch.tensor([1, 2, 4, 8]).repeat_interleave(8)[:, None])
    for found in both(decoder):
        assert (found.uncentered, found.centered) == (pytest.approx(1), None)


@torch.no_grad()
def test_orthogonal_heads_reach_both_ceilings():
    decoder = tiny_decoder()
    decoder.blocks[0].attention.to_query.weight.copy_(torch.eye(32))
    found = both(decoder)[0]
    assert (found.uncentered, found.centered, found.centered_trace) == pytest.approx((4, 3, 0.75))


def test_heads_that_are_nearly_alike_show_in_the_trace_only():
    found = diversity_of(0.99 + 0.01 * torch.eye(6, dtype=torch.float64))
    assert (found.centered, found.centered_trace) == pytest.approx((5, 0.01 * 5 / 6))


@torch.no_grad()
def test_a_change_of_a_heads_basis_changes_nothing():
    decoder = tiny_decoder().double()
    attention, before = decoder.blocks[0].attention, both(decoder)[0]
    basis = torch.randn(8, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    attention.to_query.weight[8:16] = basis @ attention.to_query.weight[8:16]
    assert both(decoder)[0].uncentered != pytest.approx(before.uncentered)
    attention.to_key.weight[8:16] = basis.inverse().T @ attention.to_key.weight[8:16]
    after = both(decoder)[0]
    assert (after.uncentered, after.centered) == pytest.approx((before.uncentered, before.centered))


@every_softmax
def test_every_attention_is_measured_from_activations_and_padding_is_left_out(variant):
    decoder, ids = tiny_decoder(variant), random_ids(1, 12)
    grams = activation_grams(decoder, text(ids[:, :7]))
    assert all(1 < diversity_of(grams[layer]).uncentered <= len(grams[layer]) for layer in range(2))
    padded = text(ids)[0] | {"targets": ids.masked_fill(torch.arange(12) >= 7, -100)}
    torch.testing.assert_close(activation_grams(decoder, [padded]), grams)


@pytest.mark.slow
@pytest.mark.usefixtures("drafts")
def test_the_command_takes_models_and_sweeps(lightning, tiny):
    arms = {"mha": {}, "eg": {"model.attention": "eg_mla"}}
    Path("sweep.yaml").write_text(yaml.safe_dump({"baseline": "mha", "arms": arms, "diversity": True}))
    lightning("sweep", "--config=sweep.yaml", *tiny, "--run_dir=sweep")
    assert "effective_rank_weights" in Path("sweep/report.html").read_text()
    (run,) = Path("sweep/runs").glob("mha-*")
    lightning("diversity", "sweep", run, "--run_dir=out")
    table = pandas.read_csv("out/diversity.csv")
    assert list(table)[:5] == ["model", "layer", "source", "uncentered", "centered"]
    sources = table.groupby("model")["source"].agg(set).to_dict()
    assert sources["eg seed=0"] == {"activations"}
    assert sources["mha seed=0"] == sources[str(run)] == {"weights", "activations"}
    expected = [diversity_of(gram).uncentered for gram in weight_grams(load_model(run)[0]).values()]
    ours = table[(table["model"] == str(run)) & (table["source"] == "weights")]
    assert list(ours["uncentered"]) == pytest.approx(expected)
    assert (ours["untrained_uncentered"] != ours["uncentered"]).all()
    assert summary("out")["models"][-2]["uncentered"] == pytest.approx(np.mean(expected))
    assert summary("out")["text"] == "the held-out text of eg seed=0"
    assert "another command" in lightning("diversity", run, f"--run_dir={run}", status=2).err


@pytest.mark.slow
@pytest.mark.usefixtures("unrendered")
def test_the_callback_logs_to_wandb_and_agrees_under_fsdp(lightning, tiny):
    flags = ["fit", *tiny, "--config=trainer/diversity"]
    lightning(*flags, "--wandb=true", "--run_dir=one")
    Job(*flags, "--trainer.strategy=fsdp", "--run_dir=two", ranks=2).finish()
    logged = {key: value for key, value in metrics("one")[-1].items() if key.startswith("effective_rank")}
    assert len(logged) == 8
    assert logged.keys() <= offline_runs("one")[0].keys
    assert {key: metrics("two")[-1][key] for key in logged} == pytest.approx(logged, rel=1e-3)
    expected = diversity_of(weight_grams(load_model("one")[0])[1]).centered
    assert logged["effective_rank/weights/centered/layer_1"] == pytest.approx(expected)
