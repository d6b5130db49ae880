"""A run's `metrics.csv`."""

import csv
import io
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from attention import ConfigError, require
from datamodules.io.atomic import naming, write_text
from datamodules.progress import say


class MetricsFile(Logger):
    """A CSV file with one row for each step. Lightning's `CSVLogger` writes several, and restarts on resume.

    Args:
        path: The file.
        last_step: Keep an existing file's rows up to this step.
    """

    name = "metrics"
    version = 0

    def __init__(self, path: Path, last_step: int = 0) -> None:
        super().__init__()
        self.path = path
        kept = _earlier_rows(path) if last_step and path.exists() else []
        self._rows = {int(row["step"]): row for row in kept if int(row["step"]) <= last_step}
        self._columns = list(dict.fromkeys(["step", *(name for row in kept for name in row)]))
        # Where the last row starts, which a validation may still add to. None until the file is ours.
        self._last_row_at: int | None = None

    @property
    def rows(self) -> list[dict[str, Any]]:
        return list(self._rows.values())

    @property
    def newest_step(self) -> int:
        return next(reversed(self._rows), -1)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        newest = self.newest_step
        step = max(newest, 0) if step is None else step
        row = self._rows.setdefault(step, {"step": step})
        row.update(metrics)
        new_columns = [name for name in row if name not in self._columns]
        self._columns += new_columns
        if new_columns or self._last_row_at is None or step < newest:
            self._rewrite()
            return
        with naming(self.path), self.path.open("r+b") as file:
            self._last_row_at = file.seek(self._last_row_at) if step == newest else file.seek(0, os.SEEK_END)
            file.write(self._format([row]).encode())
            file.truncate()

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The run folder's `config.yaml` holds them."""

    def _rewrite(self) -> None:
        self._rows = dict(sorted(self._rows.items()))
        *earlier, last = self._rows.values()
        head = self._format([dict(zip(self._columns, self._columns, strict=True)), *earlier])
        write_text(self.path, head + self._format([last]))
        self._last_row_at = len(head.encode())

    def _format(self, rows: list[dict[str, Any]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()


def read_metrics(path: Path, last_step: int = 0) -> list[dict[str, Any]]:
    """The rows of a `metrics.csv`, which must reach this step. A line that a kill cut short is left out."""
    complete, _, _ = path.read_text(encoding="utf-8-sig", errors="replace").rpartition("\n")
    try:
        cells = [row for row in csv.DictReader(io.StringIO(complete)) if any(row.values())]
        rows = [{key: _value(text) for key, text in row.items() if text} for row in cells]
        reached = max(int(row["step"]) for row in rows)
    except (ValueError, KeyError, AttributeError, csv.Error) as error:
        raise ConfigError(f"{path} is damaged: it must hold a header, and a row for each step.") from error
    require("\0" not in complete, f"{path} is damaged: part of it is zeroed.")
    require(reached >= last_step, f"{path} is cut short: it ends at step {reached} of {last_step}.")
    return rows


def _value(text: str) -> float | str:
    with suppress(ValueError):
        return int(text) if text.isdigit() else float(text)
    return text


def _earlier_rows(path: Path) -> list[dict[str, Any]]:
    try:
        return read_metrics(path)
    except ConfigError as error:
        _set_aside(path, str(error))
        return []


@rank_zero_only
def _set_aside(path: Path, cause: str) -> None:
    kept = shutil.copy(path, path.with_stem(f"{path.stem}.damaged"))
    say(f"Warning: {cause} It is kept as {kept}, and the log starts anew.")
