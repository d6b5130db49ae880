"""Runs the command in real processes, forked from a server that has paid for the imports once."""

import multiprocessing
import os
import socket
import sys
import tempfile
import time
from pathlib import Path

from tests import figures

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["tests.preloaded"])
PATIENCE = 300


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, seconds):
    """Wait for the condition, and say whether it came."""
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return met


def _main(arguments, environment, folder, log, before, unrendered):
    import torch

    from cli.main import main

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    figures.UNRENDERED = unrendered
    torch.set_num_threads(1)
    with Path(log).open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if before:
        before()
    sys.exit(main(arguments))


class Job:
    """One command on some ranks, which meet over loopback. Each first calls `before`.

    With `as_nodes`, each rank poses as a node of its own.
    """

    def __init__(self, *arguments, ranks=1, before=None, devices_flag="--trainer.devices", as_nodes=False):
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        flag, place = ("--trainer.num_nodes", "NODE_RANK") if as_nodes else (devices_flag, "LOCAL_RANK")
        arguments = [*map(str, arguments), *([f"{flag}={ranks}"] if ranks > 1 else [])]
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
        self.ranks = []
        for rank in range(ranks):
            environment = dict(os.environ) | (
                meeting | {"LOCAL_RANK": "0", place: str(rank)} if ranks > 1 else {}
            )
            given = (arguments, environment, Path.cwd(), self._log.name, before, figures.UNRENDERED)
            self.ranks.append(SERVER.Process(target=_main, args=given))
            self.ranks[-1].start()

    @property
    def output(self) -> str:
        return Path(self._log.name).read_text()

    def until(self, condition):
        """Wait for the condition, or for the job's end."""
        eventually(lambda: condition() or not self.ranks[0].is_alive(), PATIENCE)
        return self

    def kill(self):
        for process in self.ranks:
            process.kill()
        for process in self.ranks:
            process.join()

    def finish(self, status=0) -> str:
        """Wait for every rank to exit with this status. Returns their output."""
        deadline = time.monotonic() + PATIENCE
        for process in self.ranks:
            process.join(max(deadline - time.monotonic(), 0))
        found = [process.exitcode for process in self.ranks]
        self.kill()
        assert found == [status] * len(found), f"{found}\n{self.output}"
        return self.output
