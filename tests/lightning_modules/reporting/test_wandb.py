import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from lightning.pytorch.loggers import WandbLogger

from lightning_modules.loggers import WandbLog, has_wandb_key, wandb_mode
from lightning_modules.reporting.dashboard import build_workspace
from tests.lightning_modules.probes import probe
from tests.processes import Job
from tests.runs import metrics, stories, summary
from tests.wandb_files import offline_runs
from tests.wandb_server import Server

OF_RESULTS = ("report/", "evaluate/", "bench/")


def named_by_the_dashboard(layers):
    """The metrics and the config keys of every panel."""
    from wandb_workspaces.reports.v2 import Config

    workspace = build_workspace("entity", "project", layers)
    named = [Config(group.name) for group in workspace.runset_settings.groupby]
    for panel in (panel for section in workspace.sections for panel in section.panels):
        for axis in ("x", "y", "table_name", "media_keys"):
            value = getattr(panel, axis, [])
            named += value if isinstance(value, list) else [value]
    logged = {getattr(one, "name", one) for one in named if not isinstance(one, Config)}
    return logged, {one.name for one in named if isinstance(one, Config)}


@pytest.mark.slow
def test_every_metric_that_the_dashboard_names_is_in_the_offline_file(lightning, tiny):
    lightning("fit", *tiny, "--wandb=true", "--model.attention=mla", "--run_dir=first")
    (run,) = offline_runs("first")
    logged, configured = named_by_the_dashboard(layers=2)
    assert {
        "val_bpb",
        "tokens",
        "samples",
        "attention_entropy/layer_1",
        "attention_max_logit/layer_0",
    } < logged
    assert {key for key in logged if not key.startswith(OF_RESULTS)} <= run.keys
    assert "cache_bytes" in configured
    assert {key: run.config[key] for key in configured} == {key: summary("first")[key] for key in configured}
    assert (run.name, run.group, run.x_axes["*"]) == ("mla-first", "mla", "tokens")
    losses = [(row["tokens"], row["train_loss"]) for row in run.history if "train_loss" in row]
    assert losses == [(row["tokens"], row["train_loss"]) for row in metrics("first")]


def logged_table(folder, key):
    (path,) = Path(folder, "wandb").rglob(f"media/table/{key}_*.table.json")
    table = json.loads(path.read_text())
    return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


@pytest.mark.slow
def test_evaluate_bench_and_a_comparison_log_what_the_dashboard_shows(lightning, tiny, trained):
    Path("long.txt").write_text(stories(40, 11).replace("<|endoftext|>", ""))
    policy = ["--kv_cache=h2o", "--kv_cache.budget=4", "--kv_cache.chunk=4"]
    lightning(
        "evaluate", trained(), "--tasks=position", "--text=long.txt", "--limit=2", *policy, "--run_dir=a"
    )
    sizes = ["--attentions=mha", "--contexts=8", "--repeats=1"]
    lightning("bench", *tiny, *sizes, "--wandb=true", "--run_dir=b")
    parts = dict.fromkeys(("tune", "recall", "synthetic", "evaluate", "bench", "match"), False)
    Path("quick.yaml").write_text(json.dumps(parts | {"seeds": [0, 1]}))
    lightning("compare", "mqa", "--against=mha", "--config=quick.yaml", *tiny, "--run_dir=c")
    assert not offline_runs("c")
    lightning("report", "c", "--wandb=true")
    runs = [run for name in "abc" for run in offline_runs(name)]
    assert [(run.name, run.group) for run in runs] == [
        ("a-evaluate", "a"),
        ("b-bench", "b"),
        ("c-report", "c"),
    ]
    shown = {key for key in named_by_the_dashboard(0)[0] if key.startswith(OF_RESULTS)}
    assert len(shown) == 9
    assert shown <= set().union(*(run.keys for run in runs))
    assert [row["value"] for row in logged_table("a", "evaluate/scores")] == [
        row["value"] for row in summary("a")["scores"]
    ]
    assert logged_table("c", "report/finding") == [{"finding": summary("c")["finding"]}]

    lightning("report", "c", "--wandb=true")
    assert len({run.id for run in offline_runs("c")}) == 1
    with Server() as server:
        (folder,) = Path("a/wandb").glob("offline-run-*")
        environment = os.environ | {"WANDB_BASE_URL": server.address, "WANDB_API_KEY": "x" * 40}
        environment.pop("WANDB_MODE")
        subprocess.run(
            [sys.executable, "-m", "wandb", "sync", folder], env=environment, check=True, timeout=120
        )
    assert "evaluate/scores" in "".join(server.lines)


@pytest.mark.slow
def test_two_ranks_make_one_run_and_a_resume_keeps_its_id(lightning, tiny):
    flags = ["fit", *tiny, "--wandb=true", "--run_dir=run"]
    Job(*flags, "--trainer.strategy=ddp", probe("Signal", batch=2), ranks=2).finish(128 + signal.SIGTERM)
    assert len(offline_runs("run")) == 1
    lightning(*flags)
    first, second = offline_runs("run")
    assert first.id == second.id
    steps = [row["step"] for run in (first, second) for row in run.history if "train_loss" in row]
    assert steps == [1, 2, 3, 4, 5, 6]
    lightning(*flags, "--run_dir=next")
    assert offline_runs("next")[0].id != first.id


@pytest.mark.slow
def test_a_resumed_offline_run_syncs_as_one_history(lightning, tiny):
    flags = ["fit", *tiny, "--wandb=true", "--sample_tokens=0", "--run_dir=run"]
    Job(*flags, probe("Signal", batch=2)).finish(128 + signal.SIGTERM)
    lightning(*flags)
    parts = sorted(Path("run/wandb").glob("offline-run-*"))
    assert len(parts) == 2
    with Server() as server:
        own = {"WANDB_BASE_URL": server.address, "WANDB_API_KEY": "0" * 40, "WANDB_MODE": "online"}
        command = [sys.executable, "-m", "wandb", "sync", *parts]
        subprocess.run(command, env=os.environ | own, check=True, timeout=120)
    rows = list(map(json.loads, server.lines))
    losses = [(row["step"], row["train_loss"]) for row in rows if "train_loss" in row]
    assert losses == [(row["step"], row["train_loss"]) for row in metrics("run")]
    assert [row["_step"] for row in rows] == list(range(len(rows)))


@pytest.mark.slow
def test_with_a_key_and_a_silent_server_the_run_logs_offline(lightning, tiny, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_INIT_TIMEOUT", "1")
        monkeypatch.delenv("WANDB_MODE")
        output = Job("fit", *tiny, "--wandb=true", "--run_dir=run").finish()
    assert "logs offline" in output
    (run,) = offline_runs("run")
    assert [row["step"] for row in run.history if "train_loss" in row] == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_with_a_server_that_answers_the_run_logs_online(tiny, tmp_path, monkeypatch):
    with Server() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.address)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.delenv("WANDB_MODE")
        Job("fit", *tiny, "--wandb=true", "--sample_tokens=0", f"--run_dir={tmp_path}").finish()
    assert [row["step"] for row in map(json.loads, server.lines) if "train_loss" in row] == [1, 2, 3, 4, 5, 6]


def test_the_host_and_the_mode_that_wandb_stored_are_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    Path("netrc").write_text("machine wandb.example.org login user password x")
    assert wandb_mode() == "offline"
    Path("settings").write_text("[default]\nbase_url = https://wandb.example.org\n")
    assert wandb_mode() == "online"
    Path("settings").write_text("[default]\nbase_url = https://wandb.example.org\nmode = offline\n")
    assert wandb_mode() == "offline"


@pytest.mark.slow
@pytest.mark.parametrize("broken", ["wandb.init", "wandb.Run.log", "wandb.Table"])
def test_a_failure_in_wandb_never_ends_the_training(lightning, tiny, monkeypatch, broken):
    def fail(*arguments, **options):
        raise OSError("the service is gone")

    monkeypatch.setattr(broken, fail)
    output = lightning("fit", *tiny, "--wandb=true", "--run_dir=run")
    assert output.err.count("the service is gone") == 1
    assert summary("run")["steps"] == 6


@pytest.mark.slow
def test_without_a_key_the_dashboard_prints_its_definition_and_how_to_log_in(lightning):
    output = lightning("dashboard", "--layers=3")
    assert "attention_entropy/layer_2" in json.dumps(json.loads(output.out))
    assert "wandb login" in output.err
    assert "wandb sync" in output.err


@pytest.mark.slow
def test_with_a_key_the_dashboard_is_saved_to_the_project(lightning, monkeypatch):
    saved = []
    monkeypatch.setattr("cli.dashboard.wandb_mode", lambda: "online")
    monkeypatch.setattr(
        "wandb_workspaces.workspaces.Workspace.save", lambda workspace: saved.append(workspace)
    )
    monkeypatch.setattr("wandb_workspaces.workspaces.Workspace.url", "the address")
    assert lightning("dashboard", "--entity=lab", "--project=heads").out == "the address\n"
    assert [(workspace.entity, workspace.project) for workspace in saved] == [("lab", "heads")]


def test_a_key_is_found_in_the_environment_or_in_netrc(tmp_path, monkeypatch):
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.delenv("WANDB_BASE_URL", raising=False)
    assert not has_wandb_key()
    (tmp_path / "netrc").write_text("machine example.org login user password x")
    assert not has_wandb_key()
    (tmp_path / "netrc").write_text("machine api.wandb.ai login user password x")
    assert has_wandb_key()
    (tmp_path / "netrc").unlink()
    monkeypatch.setenv("WANDB_API_KEY", "x")
    assert has_wandb_key()


@pytest.mark.slow
def test_stock_loggers_get_the_metrics_and_a_stock_wandb_logger_the_samples(lightning, tiny, tmp_path):
    import wandb

    flags = []
    for name in ("CSVLogger", "WandbLogger"):
        flags += [f"--trainer.logger+={name}", f"--trainer.logger.save_dir={tmp_path}"]
    lightning("fit", *tiny, *flags, "--run_dir=run")
    wandb.finish()
    (run,) = offline_runs("wandb")
    assert {"samples", "val_bpb"} <= run.keys
    expected = [(row["step"], row["train_loss"]) for row in metrics("run")]
    for rows, step in ((metrics("lightning_logs/version_0"), "step"), (run.history, "trainer/global_step")):
        assert [(row[step], row["train_loss"]) for row in rows if "train_loss" in row] == expected


@pytest.mark.slow
def test_the_logger_leaves_an_open_run_and_its_own_config_alone(tmp_path):
    stock, ours = WandbLogger(save_dir=tmp_path), WandbLog(tmp_path / "ours", config={"attention": "mha"})
    (tmp_path / "ours").mkdir()
    assert isinstance(ours, WandbLogger)
    with stock.experiment as other:
        ours.log_hyperparams({"attention": {"name": "mha"}, "seed": 3})
        assert ours.experiment.id != other.id
        ours.finish(succeeded=True)
    (run,) = offline_runs(tmp_path / "ours")
    assert (run.config["attention"], run.config["seed"]) == ("mha", 3)


def test_a_run_goes_on_where_wandb_is_not_installed(lightning, tiny, monkeypatch):
    monkeypatch.setattr("lightning.pytorch.loggers.wandb._WANDB_AVAILABLE", False)
    assert lightning("fit", *tiny, "--wandb=true", "--run_dir=run").err.count("W&B failed") == 1
    assert summary("run")["steps"] == 6
