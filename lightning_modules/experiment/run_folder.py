"""The folder that holds one run's files."""

import json
import math
import platform
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

import torch
import yaml
from filelock import FileLock, Timeout

from attention import ConfigError, require
from datamodules.io.atomic import write_text
from datamodules.io.secrets import conceal
from datamodules.progress import say
from lightning_modules.checkpoints.format import BEFORE_DECAY, KEY, LAST, find_checkpoint, read_checkpoint
from lightning_modules.migrations import FORMAT
from lightning_modules.migrations.folders import recovered_record, upgraded_summary
from lightning_modules.records.record import Record
from lightning_modules.settings.config_files import (
    RUN_END,
    RUN_FORMAT,
    RUN_HEADER,
    RUN_NOTE,
    as_of_today,
    dump_yaml,
    is_cut_short,
)

PACKAGES = ("attnlab", "torch", "lightning", "xformers", "tokenizers")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def at(cls, given: str | None, label: str) -> "RunFolder":
        """The given folder, or an unused one under `runs/`."""
        if given is not None:
            return cls(Path(given).expanduser())
        stem = f"runs/{label}-{datetime.now():%Y%m%d-%H%M%S}"
        names = (Path(f"{stem}-{number}" if number > 1 else stem) for number in count(1))
        return cls(next(name for name in names if not name.exists()))

    @property
    def checkpoint(self) -> Path:
        return self.path / LAST

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the folder and keep other processes out. The system frees the lock if this one dies."""
        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise ConfigError(
                f"Another process is using {self.path}. Wait, or choose another `run_dir`."
            ) from None
        except OSError as error:
            raise ConfigError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another `run_dir`."
            ) from error
        try:
            yield
        finally:
            lock.release()

    def holds_training(self) -> bool:
        return (
            self.checkpoint.exists()
            or (self.path / BEFORE_DECAY).exists()
            or "steps" in self.summary_if_whole()
        )

    def require_unused_or(self, key: str) -> None:
        """Refuse a folder that holds a run, or results without this key in their summary."""
        summary = self.summary_if_whole()
        taken = key not in summary if summary else self.checkpoint.exists()
        require(not taken, f"{self.path} holds the results of another command. Choose another `run_dir`.")

    def rename_users_files(self, names: Iterable[str]) -> None:
        """Get the user's own files out of the way: `metrics.csv` becomes `metrics.own.csv`."""
        for path in filter(Path.is_file, map(self.path.joinpath, names)):
            free = (path.with_stem(f"{path.stem}.own{number or ''}") for number in count())
            say(f"Kept {path} as {path.rename(next(name for name in free if not name.exists()))}.")

    def wrote_config(self) -> bool:
        """Whether `config.yaml` is a run's, whole or not, and not the user's own."""
        return self.config.exists() and RUN_HEADER.startswith(self._config_text()[: len(RUN_HEADER)])

    def config_is_damaged(self) -> bool:
        return self.wrote_config() and self._config_if_whole() is None

    def read_config(self) -> dict[str, Any] | None:
        """The settings of the run here, from its checkpoint if `config.yaml` does not have them."""
        if (settings := self._config_if_whole()) or not self.checkpoint.exists():
            return settings
        return dict(self._stored().get("config", {})) or None

    def read_record(self) -> Record | None:
        """That of the summary, or of the checkpoint of a run that is under way."""
        if record := (summary := self.summary_if_whole()).get("record"):
            return Record(**record)
        return recovered_record(self.path, summary, self._stored(), self.read_config())

    def _stored(self) -> dict[str, Any]:
        with suppress(ConfigError):  # Whoever needs the weights will name the damage.
            return dict(read_checkpoint(find_checkpoint(self.path))[KEY])
        return {}

    def _config_text(self) -> str:
        return self.config.read_text(encoding="utf-8-sig", errors="replace") if self.config.exists() else ""

    def _config_if_whole(self) -> dict[str, Any] | None:
        text = self._config_text()
        with suppress(yaml.YAMLError, TypeError, LookupError):
            settings = dict(yaml.safe_load(text)) if text.startswith(RUN_HEADER) else {}
            # It may be cut before the line that asks for its last one.
            if "default_root_dir" in settings["trainer"] and not is_cut_short(text):
                return as_of_today(settings, text, self.config)
        return None

    def write_config(self, settings: Mapping[str, Any]) -> None:
        if not self.wrote_config():
            self.rename_users_files([self.config.name])
        write_text(
            self.config,
            RUN_HEADER + RUN_NOTE + RUN_FORMAT.format(FORMAT) + dump_yaml(dict(settings)) + RUN_END,
        )

    def read_summary(self) -> dict[str, Any]:
        summary = None
        with suppress(ValueError):
            summary = json.loads(self.summary.read_bytes())
        require(
            isinstance(summary, dict),
            f"{self.summary} is damaged. The command that wrote it will write it again.",
        )
        return upgraded_summary(dict(summary or {}), self.summary, self.read_config)

    def summary_if_whole(self) -> dict[str, Any]:
        with suppress(ConfigError, FileNotFoundError, NotADirectoryError):
            return self.read_summary()
        return {}

    def write_summary(self, results: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
        if not self.summary_if_whole():
            self.rename_users_files([self.summary.name])  # A file that is no JSON may be the user's.
        summary = summarize(results, device)
        write_text(self.summary, json.dumps(summary, indent=2, allow_nan=False) + "\n")
        return summary


def summarize(results: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Results, with what it takes to trace them: the format, the versions, the device and the command."""
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "format": FORMAT,
        **conceal(_finite(results)),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "versions": versions,
        "command": shlex.join([Path(sys.argv[0]).name, *conceal(sys.argv[1:])]),
    }


def _finite(value: Any) -> Any:
    """JSON has no infinity and no NaN."""
    if isinstance(value, Mapping):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
