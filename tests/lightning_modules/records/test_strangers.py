"""Someone else's folder runs no code and writes nowhere, and a folder for someone else holds no secret."""

import base64
import functools
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

from cli.main import main
from tests.fixtures.store import TINY, text
from tests.runs import LIGHTNING, checkpoint

TRAP = "open('ran', 'w')\nclass Trap: ...\n"
PLANTED = {
    "attention as a file": lambda stored: stored["architecture"]["attention"].update(name="trap.py"),
    "attention as a class": lambda stored: stored["architecture"]["attention"].update(name="trap.Trap"),
    "plugin": lambda stored: stored["config"].update(plugin=["trap.py"]),
    "model": lambda stored: stored["config"]["model"].update(class_path="trap.Trap"),
    "data": lambda stored: stored["config"]["data"].update(class_path="trap.Trap"),
    "callback": lambda stored: stored["config"]["trainer"].update(callbacks=[{"class_path": "trap.Trap"}]),
    "optimizer": lambda stored: stored["config"].update(optimizer={"class_path": "trap.Trap"}),
    "cache": lambda stored: stored["config"]["data"].update(cache_dir="ran"),
    "folder": lambda stored: stored["config"].update(run_dir="ran"),
}


@pytest.fixture(autouse=True)
def _inputs(lightning, unrendered):
    Path("tiny.yaml").write_text(TINY)
    Path("train.txt").write_text(text(0, 100))


@pytest.mark.slow
@pytest.mark.parametrize("case", PLANTED)
def test_a_checkpoint_does_not_act(lightning, monkeypatch, tmp_path, case):
    lightning("fit", "--config=tiny.yaml", "--run_dir=run")
    Path("trap.py").write_text(TRAP)
    monkeypatch.syspath_prepend(tmp_path)
    planted = checkpoint("run")
    PLANTED[case](planted["attnlab"])
    torch.save(planted, "run/checkpoints/last.ckpt")
    for command in (
        ["generate", "run", "--max_new_tokens=1"],
        ["validate", "--ckpt_path=run", "--wandb=false"],
        ["evaluate", "run", "--tasks=position"],
        ["fit", "--ckpt_path=run", "--trainer.max_steps=6", "--wandb=false"],
        ["fit", "--model.pretrained=run", "--trainer.max_steps=1", "--wandb=false"],
    ):
        assert main(command) in (0, 2)
        assert not Path("ran").exists(), command


class Guarded(SimpleHTTPRequestHandler):
    def send_head(self):
        login = "Basic " + base64.b64encode(b"me:hunter2").decode()
        if self.headers.get("Authorization") == login or "sig=hunter2" in self.path:
            return super().send_head()
        return self.send_error(403)

    def log_message(self, *arguments):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("address", ["http://me:hunter2@{}/train.txt", "http://{}/train.txt?sig=hunter2"])
def test_a_secret_is_used_and_is_nowhere_written_or_printed(lightning, monkeypatch, tmp_path, address):
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("ATTNLAB_CACHE", str(tmp_path / "cache"))
    Path("sweep.yaml").write_text("base: tiny.yaml\nbaseline: mha\narms: {mha: {}}\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Guarded, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        source = "--data.source=" + address.format(f"127.0.0.1:{server.server_port}")
        fit = [LIGHTNING, "fit", "--config=tiny.yaml", source, "--wandb=true", "--run_dir=run"]
        said = [
            subprocess.run(
                fit, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True
            ).stdout
        ]
        said += lightning("sweep", "--config=sweep.yaml", source, "--run_dir=out")
        said += lightning("fit", "--config=tiny.yaml", source.replace("train", "missing"), status=2)
        said += lightning("export", "run", "--out=exported")
        server.shutdown()
    assert "hunter2" not in "".join(said)
    assert list(Path("run").rglob("*.wandb"))
    assert [path for path in Path().rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()] == []
