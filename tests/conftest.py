import os
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest
import torch

from attention.kernels.xformers.library import library
from cli.process import making_lasting_objects
from tests import figures
from tests.attention.kernels import stand_in
from tests.runs import forget_plugins, stories

# Set before anything imports wandb, and inherited by the processes that tests start.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.pop("WANDB_API_KEY", None)
# transformers copies an export's code into a package, which stays where it was first imported from.
MODULES = TemporaryDirectory()
os.environ["HF_MODULES_CACHE"] = MODULES.name
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--gpu-device",
        choices=("cuda", "cpu"),
        help="Run the gpu tests here, and do not skip them. A CPU runs those that take the `device` fixture.",
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with making_lasting_objects():
        return (yield)


def pytest_collection_modifyitems(config, items):
    asked = config.getoption("--gpu-device")
    for item in (item for item in items if item.get_closest_marker("gpu")):
        runs = (asked == "cuda" or "device" in item.fixturenames) if asked else torch.cuda.is_available()
        if not runs:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture
def device(request, monkeypatch):
    """Where a gpu test runs. On a CPU, stand-ins take the place of xformers' kernels."""
    name = request.config.getoption("--gpu-device") or "cuda"
    if name == "cpu":
        pytest.importorskip("xformers")
        monkeypatch.setattr(library(), "memory_efficient_attention", stand_in.memory_efficient_attention)
        stand_in.Operators(padded=False).install(monkeypatch)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device=None: SimpleNamespace(major=9))
    return name


@pytest.fixture(scope="session", autouse=True)
def _token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTNLAB_CACHE", str(tmp_path_factory.mktemp("token_cache")))
        yield


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real corpora and QA sets, which the repository does not carry."""
    folder = os.environ.get("ATTNLAB_DATA")
    if not folder:
        pytest.skip("set ATTNLAB_DATA to the folder of real data")
    assert Path(folder).is_dir(), f"ATTNLAB_DATA is not a folder: {folder}"
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The flags of a run that takes a fraction of a second."""
    folder = tmp_path_factory.mktemp("tiny")
    (folder / "train.txt").write_text(stories(120, seed=0))
    (folder / "valid.txt").write_text(stories(9, seed=7))  # It shares no passage with the other.
    return [
        f"--data.source={folder / 'train.txt'}",
        f"--data.validation={folder / 'valid.txt'}",
        "--data.vocab_size=300",
        "--data.context=16",
        "--data.batch_size=8",
        "--model.shape.layers=2",
        "--model.shape.width=32",
        "--model.shape.ffn_width=48",
        "--model.init=fan_in",  # After so few steps, an output that began at zero would hide faults.
        "--model.schedule.warmup_steps=2",
        "--trainer.accelerator=cpu",
        "--trainer.max_steps=6",
        "--trainer.log_every_n_steps=1",
        "--wandb=false",
        "--sample_tokens=4",
    ]


@pytest.fixture(scope="session")
def trained(tiny, tmp_path_factory):
    """Gives the folder of a tiny run with these further flags. Tests share it, so copy it to change it."""
    from cli.main import main

    @cache
    def run(*flags, status=0):
        folder = tmp_path_factory.mktemp("trained")
        assert main(["fit", *tiny, *flags, f"--run_dir={folder}"]) == status
        return folder

    return run


@pytest.fixture(autouse=True)
def _results_stay_local(request, monkeypatch):
    """W&B's service takes a second to start, and only the tests of W&B read what it logs."""
    if "test_wandb" not in request.node.nodeid and "lightning" in request.fixturenames:
        monkeypatch.setattr("lightning_modules.reporting.results_run.log_results", lambda *given: None)


@pytest.fixture
def rendered_figures(monkeypatch):
    monkeypatch.setattr(figures, "UNRENDERED", "")


@pytest.fixture
def unrendered(monkeypatch):
    """Figures are built and their CSVs written, but their images are empty files."""
    monkeypatch.setattr(figures, "UNRENDERED", ".*")


@pytest.fixture
def lightning(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder. Checks its status, and returns its output."""
    from cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0, drawn=True):
        capsys.readouterr()
        try:
            found = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            found = stop.code
        output = capsys.readouterr()
        assert found == status, output.err
        assert not drawn or "could not be drawn" not in output.err, output.err
        return output

    return run


@pytest.fixture(autouse=True)
def _nothing_left_over(monkeypatch):
    """A seed, a plugin or a search path would otherwise reach the next test."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    os.environ.pop("PL_GLOBAL_SEED", None)
    forget_plugins()
