"""What a stage is given, and how it hands back its rows."""

import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]


class CheckFailedError(Exception):
    """The code ran, and its result is wrong."""


def expect(condition: object, fault: str) -> None:
    if not condition:
        raise CheckFailedError(fault)


@dataclass(frozen=True)
class Host:
    """Where the stages run.

    Attributes:
        start_method: Of `multiprocessing`.
        free_bytes: On the GPU, before any stage.
    """

    device: torch.device
    start_method: str
    cores: int
    free_bytes: int | None

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    def workers(self, bytes_each: float) -> int:
        """How many processes have a core each, and this much of the GPU's memory."""
        return max(min(self.cores - 1, int((self.free_bytes or 0) // bytes_each)), 1)


@dataclass(frozen=True)
class Stage:
    """One stage's view of the check.

    Attributes:
        attentions: Those to time, the baseline first.
        scratch: A folder that is deleted afterwards.
        deadline: When the stage is killed, by `time.monotonic`.
        send: Puts a row in the report, in place of an earlier one of the same name.
        done: The rows that an earlier call has left in the report.
    """

    host: Host
    attentions: list[str]
    scratch: Path
    deadline: float
    send: Callable[[Row], None]
    done: frozenset[str] = frozenset()

    def announce(self, names: Iterable[str]) -> None:
        """List rows ahead, so that the report names those which the stage never gets to."""
        for name in names:
            self.send({"name": name, "status": "not reached"})

    def measure(self, rows: Mapping[str, Callable[[], Row]]) -> None:
        """Send each row as soon as it is known. One that raises does not stop the others."""
        rows = {name: work for name, work in rows.items() if name not in self.done}
        self.announce(rows)
        for name, work in rows.items():
            start = time.monotonic()
            try:
                row = {"status": "passed"} | work()
            except Exception as error:  # Finding what breaks on this machine is the point.
                traceback.print_exc()
                row = {"status": "failed", "error": f"{type(error).__name__}: {error}"}
            self.send({"name": name, **row, "seconds": time.monotonic() - start})
