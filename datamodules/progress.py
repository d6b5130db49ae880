"""Progress on stderr in whole lines, which read the same in a terminal and in a log file."""

import sys
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Self, TypeVar

FIRST_REPORT_SECONDS = 2.0
LONGEST_SILENCE_SECONDS = 60.0
COUNT_SECONDS = 10.0

Item = TypeVar("Item")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def time_left(seconds: float, done: int, remaining: int) -> timedelta:
    """At the pace of what is done, in whole seconds."""
    return timedelta(seconds=round(seconds / done * remaining))


def counted(task: str, items: Sequence[Item]) -> Iterator[Item]:
    """The items, with a line every few seconds while working through them is slow."""
    start = reported = time.monotonic()
    for done, item in enumerate(items):
        if done and (now := time.monotonic()) - reported > COUNT_SECONDS:
            say(f"{task} {done}/{len(items)}  {time_left(now - start, done, len(items) - done)} left")
            reported = now
        yield item


class Progress:
    """Reports ever more rarely, and not at all on quick work."""

    def __init__(self, task: str, total: int | None, unit: str = "MB") -> None:
        self.task, self.total, self.unit = task, total, unit
        self.done = 0
        self.start = time.monotonic()
        self.due = FIRST_REPORT_SECONDS

    def advance(self, amount: int) -> None:
        self.done += amount
        elapsed = time.monotonic() - self.start
        if elapsed < self.due:
            return
        self.due = elapsed + min(elapsed, LONGEST_SILENCE_SECONDS)
        if self.total and 0 < self.done <= self.total:
            left = time_left(elapsed, self.done, self.total - self.done)
            say(f"{self.task}: {self.done / 1e6:,.1f} of {self.total / 1e6:,.1f} {self.unit}, {left} left")
        else:
            say(f"{self.task}: {self.done / 1e6:,.1f} {self.unit}, {self.done / 1e6 / elapsed:.1f} a second")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None and self.due > FIRST_REPORT_SECONDS:
            say(f"{self.task}: done in {timedelta(seconds=round(time.monotonic() - self.start))}")
