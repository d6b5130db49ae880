"""Messages and progress on stderr: a bar in a terminal, and a whole line now and then in a log file."""

import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

from datamodules.io.secrets import conceal

QUIET_SECONDS = 2.0
LONGEST_SILENCE_SECONDS = 60.0
# Amounts in these units are shown as 1.5M or 20G.
LARGE_UNITS = ("B", "token")


def say(message: str) -> None:
    """Print a line, above any bar that is showing."""
    message = conceal(message)
    if sys.stderr.isatty():
        _Bar.write(message, file=sys.stderr)
    else:
        print(message, file=sys.stderr, flush=True)


def progress(task: str, items: Iterable[Any] | None = None, *, unit: str = "it", **options: Any) -> "_Bar":
    """A tqdm bar that stays silent on quick work, and estimates the time left from the recent pace.

    Iterate over it, or give `total` and call `update` in a `with` block. `options` are tqdm's, such as
    `total`, `initial` and `disable`. Pass `refresh=False` to `set_postfix`, or each call prints a line.
    """
    amount = "{n_fmt}/{total_fmt} [{elapsed}, {remaining} left, {rate_fmt}{postfix}]"
    if options.get("total") is None and not hasattr(items, "__len__"):
        amount = "{n_fmt} [{elapsed}, {rate_fmt}{postfix}]"
    elif sys.stderr.isatty():
        amount = "|{bar:20}| " + amount
    settings = {
        "bar_format": "{desc}: " + amount,
        "delay": QUIET_SECONDS,
        "mininterval": 0.2 if sys.stderr.isatty() else QUIET_SECONDS,
        "miniters": 1,
        "leave": sys.stderr.isatty(),
        "unit_scale": unit in LARGE_UNITS,
    }
    return _Bar(items, desc=task, unit=unit, **settings | options)


class _Bar(tqdm):  # type: ignore[misc]
    # tqdm's own monitor thread and process lock do not mix well with forked workers and ranks.
    monitor_interval = 0
    _lock = threading.RLock()

    def __iter__(self) -> Iterator[Any]:
        # tqdm's own loop counts items twice once `mininterval` has changed.
        with self:
            for item in self.iterable:
                yield item
                self.update()

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if self.format_dict["elapsed"] < self.delay:
            return False
        if sys.stderr.isatty():
            return bool(super().display(msg, pos))
        # On closing, tqdm passes an empty message to erase the bar. A log gets the final count instead.
        if msg is None or self.n > self.last_print_n:
            say(str(self))
        self.mininterval: float = min(2 * self.mininterval, LONGEST_SILENCE_SECONDS)
        return False
