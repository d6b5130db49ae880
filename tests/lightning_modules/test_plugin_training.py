"""A plugin's loss terms, logged values, optimizer settings and unsaved tensors, through a whole run."""

import copy
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from attention import ConfigError, LayerSpec, load_plugin
from datamodules import Tokenizer
from decoder import Decoder, LayerGroups, Shape
from lightning_modules import LanguageModel, load_model
from lightning_modules.optim.optimizer import MuonAdamW, OptimizerSettings
from tests.lightning_modules.plugins import SparseGate
from tests.lightning_modules.probes import compile_without_codegen, probe
from tests.lightning_modules.test_lightning_habits import stock
from tests.models import gradients, random_ids, tiny_architecture
from tests.processes import Job
from tests.runs import checkpoint, metrics, stories, summary, weights

PATH = f"{SparseGate.__module__}.SparseGate"
FLAGS = (f"--model.attention={PATH}", "--seed_everything=7", "--trainer.max_steps=4")
INPUTS, TARGETS = random_ids(6, 8), random_ids(6, 8, seed=1)
TARGETS[1, 2:] = TARGETS[4, :7] = -100


@pytest.fixture(autouse=True)
def _plugin():
    load_plugin(PATH)


def by_hand(decoder):
    """The language model's loss, the added loss, and each layer's mean gate."""
    seen, scored = [], TARGETS >= 0
    gates = {block.attention.gate for block in decoder.blocks}
    hooks = [gate.register_forward_hook(lambda _, __, result: seen.append(result)) for gate in gates]
    loss = functional.cross_entropy(decoder(INPUTS).flatten(0, 1), TARGETS.flatten())
    added, means = 0, []
    for block, logits in zip(decoder.blocks, seen, strict=True):
        own = block.attention
        gate = (logits + own.shift).sigmoid()[scored]
        added = added + 3 * (gate - own.goal).square().mean() + 0.1 * own.gate.weight.square().sum()
        means.append(gate.mean().item())
    for hook in hooks:
        hook.remove()
    return loss, added, means


@pytest.mark.parametrize(("rows", "recompute", "group"), [(6, False, 0), (2, True, 0), (1, True, 2)])
def test_training_equals_a_plain_loop(tmp_path, rows, recompute, group):
    model = LanguageModel(
        SparseGate,
        Shape(layers=2, width=16, heads=2, ffn_width=16),
        LayerGroups(group),
        optimizer={"name": "adamw", "lr": 0.01, "weight_decay": 0.5},
        schedule={"warmup_steps": 0, "decay_share": 0},
        activation_checkpointing=recompute,
        tokenizer=Tokenizer.train([stories(5, 0)], 260),
    )
    logger = CSVLogger(tmp_path)
    # In float64, since Adam magnifies the rounding of a gradient near zero.
    trainer = stock(
        max_epochs=3,
        accumulate_grad_batches=6 // rows,
        precision="64-true",
        logger=logger,
        log_every_n_steps=1,
    )
    trainer.fit(model, DataLoader(TensorDataset(INPUTS, TARGETS), batch_size=rows))

    plain, groups = Decoder(model.architecture).double(), []
    for name, parameter in plain.named_parameters():
        factor = 0.5 if "attention.gate" in name else 2 if "to_key" in name else 1
        decays = parameter.ndim == 2 and "blocks" in name and "to_key" not in name
        groups.append({"params": [parameter], "lr": 0.01 * factor, "weight_decay": 0.5 * decays})
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    logged = metrics(logger.log_dir)
    assert len(logged) == 3
    for row in logged:
        loss, added, means = by_hand(plain)
        found = [row[key] for key in ("train_loss", "added_loss", "gate/layer_0", "gate/layer_1")]
        assert found == pytest.approx([loss.item(), added.item(), *means], rel=1e-8)
        assert sum(row[key] for key in row if key.startswith("added_loss/")) == pytest.approx(found[1])
        optimizer.zero_grad()
        (loss + added).backward()
        optimizer.step()
    assert_close(model.decoder.state_dict(), plain.state_dict(), atol=1e-8, rtol=0)


def test_a_matrix_kept_from_muon_takes_adamws_rate():
    decoder = Decoder(tiny_architecture("sparse_gate"))
    optimizer = MuonAdamW(decoder, OptimizerSettings(lr=0.01, muon_lr=0.04, weight_decay=0.3))
    optimizer.set_rates(0.5)
    found = {p: (g["muon"], g["lr"], g["weight_decay"]) for g in optimizer.param_groups for p in g["params"]}
    own = decoder.blocks[1].attention
    assert found[own.gate.weight] == (False, 0.0025, 0.3)
    assert found[own.gate.bias] == (False, 0.0025, 0)
    assert found[own.to_key.weight] == (True, 0.04, 0)
    assert found[own.to_query.weight] == (True, 0.02, 0.3)


def test_a_stock_optimizer_takes_the_settings(lightning, tiny):
    sgd = '--optimizer={"class_path": "torch.optim.SGD", "init_args": {"lr": 0.1, "weight_decay": 0.2}}'
    lightning("fit", *tiny, *FLAGS, "--trainer.max_steps=1", sgd, "--run_dir=run")
    groups = checkpoint("run")["optimizer_states"][0]["param_groups"]
    assert {(group["lr"], group["weight_decay"]) for group in groups} == {(0.1, 0.2), (0.05, 0.2), (0.2, 0)}


@pytest.mark.slow
def test_compiled_blocks_share_one_graph():
    torch._dynamo.reset()
    plain = Decoder(tiny_architecture("sparse_gate", layers=3))
    compiled, counter = copy.deepcopy(plain), CompileCounterWithBackend("aot_eager")
    compiled.compile_parts(backend=counter, fullgraph=True)
    loss, added, _ = by_hand(plain)
    expected = gradients(plain, loss + added)
    for compiled.activation_checkpointing in (False, True):
        nats = compiled.loss(INPUTS, TARGETS, log=(log := {}))
        assert_close(gradients(compiled, nats / (TARGETS >= 0).sum()), expected)
        assert_close(log["added_loss"], added)
    assert counter.frame_count == 1


def test_nothing_is_recorded_outside_training():
    decoder, log = Decoder(tiny_architecture("sparse_gate")).eval(), {}
    decoder.loss(INPUTS, TARGETS, log=log).backward()
    assert not log
    assert decoder.blocks[0].attention.goal.grad is None


def test_mistakes_are_named():
    layer = SparseGate(LayerSpec(32, 4, 8))
    with pytest.raises(ConfigError, match="a parameter or a submodule"):
        layer.configure_parameters("gate", lr_factor=2)
    with pytest.raises(ConfigError, match="True or False"):
        layer.configure_parameters(layer.gate, weight_decay=0.1)
    decoder = Decoder(tiny_architecture("sparse_gate"))
    own = decoder.blocks[0].attention
    own.gate.register_forward_hook(lambda _, __, gate: own.log_value("heads_first", gate.mT))
    with pytest.raises(ConfigError, match=r"heads_first has the shape \[6, 4, 8\]"):
        decoder.loss(INPUTS, TARGETS)


def values(folder):
    wanted = ("train_loss", "val_loss", "added_loss", "gate")
    return [{key: row[key] for key in row if key.startswith(wanted)} for row in metrics(folder)]


def test_a_resume_is_exact(lightning, tiny, trained):
    flags = ["fit", *tiny, *FLAGS, "--run_dir=run"]
    lightning(*flags, probe("Signal", batch=1), status=128 + signal.SIGTERM)
    lightning(*flags)
    assert_close(weights("run"), weights(trained(*FLAGS)), atol=0, rtol=0)
    assert values("run") == values(trained(*FLAGS))
    assert "gate/layer_1" in values("run")[-1]


@pytest.mark.filterwarnings("ignore:The export loads only")
def test_every_way_of_loading_gives_the_unsaved_tensors(lightning, tiny, trained):
    run = trained(*FLAGS)
    path, decoder = run / "checkpoints/last.ckpt", load_model(run)[0]
    original = Decoder(decoder.architecture, 7)
    original.load_state_dict(decoder.state_dict())
    lightning("export", run, "--out=exported")
    tuning = [flag for flag in tiny if "shape" not in flag and "vocab" not in flag]
    frozen = ["--model.optimizer.lr=0", "--model.optimizer.muon_lr=0", "--trainer.max_steps=1"]
    lightning(
        "fit", *tuning, *frozen, "--model.pretrained=exported", "--seed_everything=1", "--run_dir=tuned"
    )
    fresh = LanguageModel(SparseGate, decoder.architecture.shape, seed=2, tokenizer=load_model(run)[1])
    stock().validate(fresh, DataLoader(INPUTS, batch_size=6), ckpt_path=path, verbose=False)
    loaded = [decoder, load_model("exported")[0], load_model("tuned")[0], fresh]
    for model in (*loaded, LanguageModel.load_from_checkpoint(path)):
        assert_close(model(INPUTS), original(INPUTS))


def test_a_run_that_began_from_overwritten_weights_is_not_continued(lightning, tiny, trained):
    stored = checkpoint(trained(*FLAGS))
    stored["attnlab"]["written_by"] = "0.1"
    Path("run/checkpoints").mkdir(parents=True)
    torch.save(stored, "run/checkpoints/last.ckpt")
    assert "overwrote the first weights" in lightning("fit", *tiny, *FLAGS, "--run_dir=run", status=2).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "extra"),
    [("ddp", "--model.compile=true"), ("fsdp", "--model.activation_checkpointing=true")],
)
def test_two_ranks_equal_one(lightning, tiny, trained, strategy, extra):
    flags = (*FLAGS, "--model.shape.layers=3", "--model.layer_groups.size=2")
    split = [f"--trainer.strategy={strategy}", "--trainer.accumulate_grad_batches=2", extra]
    Job("fit", *tiny, *flags, *split, "--run_dir=two", ranks=2, before=compile_without_codegen).finish()
    one = trained(*flags)
    assert_close(values("two"), values(one), atol=1e-5, rtol=0)
    assert_close(weights("two"), weights(one), atol=1e-4, rtol=0)
    # Under FSDP, a gathered copy wrote them.
    assert summary("two")["samples"] == summary(one)["samples"]
