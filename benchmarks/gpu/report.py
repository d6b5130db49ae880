"""What is known so far, on disk at all times."""

import json
import shlex
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from attention import require
from benchmarks.gpu.page import section
from benchmarks.gpu.plan import SHARES
from benchmarks.gpu.stage import Row
from datamodules.io.atomic import write_text
from datamodules.progress import say
from studies.page import Section, Table, write_page

FORMAT = 1
LOG_TAIL = 3000


@dataclass(frozen=True)
class Kind:
    """`on_a_cpu` opens the finding of a report that no GPU had a part in."""

    title: str
    stages: Sequence[str]
    on_a_cpu: str


CHECK = Kind(
    "attnlab GPU check",
    tuple(SHARES),
    "This is no GPU result: it ran on a CPU at a tiny size, to show that the check itself works.",
)


@dataclass
class StageResult:
    """`output` is the end of the log of a stage that did not pass."""

    status: str
    seconds: float | None = None
    rows: dict[str, Row] = field(default_factory=dict)
    output: str = ""

    def add(self, rows: Sequence[Row]) -> None:
        self.rows |= {row["name"]: row for row in rows}

    @property
    def failures(self) -> list[Row]:
        return [row for row in self.rows.values() if row["status"] == "failed"]

    @property
    def tally(self) -> str:
        counts = Counter(row["status"] for row in self.rows.values())
        return ", ".join(f"{count} {status}" for status, count in counts.items()) or "no rows"

    def conclude(self, exit_status: int | None) -> None:
        """Passing takes a clean exit, at least one row that passed, and none that failed or was left."""
        statuses = {row["status"] for row in self.rows.values()}
        if exit_status is None and not self.failures:
            self.status = "out of time"
        else:
            self.status = "passed" if exit_status == 0 and statuses - {"skipped"} == {"passed"} else "failed"


class GpuReport:
    """Replaces any earlier report in the folder, which may be of other code or another machine.

    Args:
        resume: Keep the earlier report's rows instead.
    """

    def __init__(
        self, folder: Path, device: str, asked: Sequence[str], kind: Kind = CHECK, resume: bool = False
    ) -> None:
        self.json, self.page, self.log = folder / "report.json", folder / "report.html", folder / "log.txt"
        self.device, self.kind, self.started = device, kind, datetime.now(UTC)
        self.stages = {name: StageResult("not reached") for name in asked}
        if resume:
            require(self.json.exists(), f"There is no {self.json} to continue.")
            earlier = json.loads(self.json.read_bytes())
            require(earlier["device"] == device, f"{self.json} is of the device {earlier['device']}.")
            for name, stage in earlier["stages"].items():
                self.stages[name] = StageResult(
                    **stage | {"rows": {row["name"]: row for row in stage["rows"]}}
                )
        else:
            write_text(self.log, "")
        self.write()

    def tell(self, name: str) -> None:
        result = self.stages[name]
        say(f"{name}: {result.status} after {result.seconds:.0f} s ({result.tally})")
        for row in result.failures[:3]:
            say(f"  {row['name']}: {row['error'].splitlines()[0]}")

    def finish(self) -> int:
        """The exit status: 0 if every stage that was asked for has passed, else 1."""
        print(f"{self.finding}\nSee {self.page}, {self.json} and {self.log}.")
        return 0 if self.passed else 1

    @contextmanager
    def running(self, name: str) -> Iterator[StageResult]:
        result = self.stages[name]
        result.status, start = "unfinished", time.monotonic()
        with self.log.open("a") as log:
            print(f"\n======== {name} ========", file=log)
        offset = self.log.stat().st_size
        self.write()
        try:
            yield result
        finally:
            result.seconds = time.monotonic() - start
            if result.status != "passed":
                result.output = self.log.read_bytes()[offset:][-LOG_TAIL:].decode(errors="replace")
            self.write()

    @property
    def passed(self) -> bool:
        return all(result.status == "passed" for result in self.stages.values())

    @property
    def finding(self) -> str:
        by_status: dict[str, list[str]] = {}
        for name in self.kind.stages:
            by_status.setdefault(
                self.stages[name].status if name in self.stages else "not asked for", []
            ).append(name)
        sentences = [f"{status.capitalize()}: {', '.join(names)}." for status, names in by_status.items()]
        return " ".join([self.kind.on_a_cpu] * (self.device == "cpu") + sentences)

    def write(self) -> None:
        content = {
            "format": FORMAT,
            "finding": self.finding,
            "passed": self.passed,
            "device": self.device,
            "started": self.started.isoformat(timespec="seconds"),
            "arguments": shlex.join(sys.argv[1:]),
            "stages": {
                name: vars(result) | {"rows": list(result.rows.values())}
                for name, result in self.stages.items()
            },
        }
        write_text(self.json, json.dumps(content, indent=2) + "\n")
        overview = [
            (name, result.status, "" if result.seconds is None else f"{result.seconds:.0f}", result.tally)
            for name, result in self.stages.items()
        ]
        sections = [Section("Stages", tables=[Table(("stage", "status", "seconds", "rows"), overview)])]
        for name, result in self.stages.items():
            if result.rows or result.output:
                sections.append(section(name, list(result.rows.values()), result.output))
        write_page(self.page, f"{self.kind.title}, {self.started:%Y-%m-%d %H:%M} UTC", self.finding, sections)
