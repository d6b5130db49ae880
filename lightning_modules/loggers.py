"""Logging to Weights & Biases."""

import netrc
import os
import ssl
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlparse
from urllib.request import urlopen

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import rank_zero_only

from datamodules.progress import say

ANSWER_SECONDS = 10
# What is not uploaded by then stays on disk, and a job near its time limit can still be requeued.
FINISH_SECONDS = 60


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    """The first failure of a guarded method is reported, and turns the logger off."""

    @wraps(method)
    def guarded(self: "WandbLog", *args: Any, **kwargs: Any) -> Any:
        try:
            return None if self.failed else method(self, *args, **kwargs)
        except Exception as error:
            self.failed = True
            say(f"W&B failed, and the run goes on without it: {type(error).__name__}: {error}")

    return guarded


class WandbLog(WandbLogger):
    """A `WandbLogger` that goes offline without a key or a route, and whose failure never ends a run.

    Args:
        folder: Gets the `wandb` folder.
        init: Arguments of `wandb.init`.
    """

    name = "wandb"
    version = "0"

    def __init__(self, folder: Path, **init: Any) -> None:
        self.folder, self.init = folder.absolute(), init  # W&B's service has a working folder of its own.
        self.failed, self._run = False, None
        _guarded(WandbLogger.__init__)(self, save_dir=self.folder)  # It raises if wandb is not installed.

    @property
    def experiment(self) -> Any:
        """The `wandb.Run`. It is always a new one, where Lightning would take over a run that is open."""
        self._run = self._run or self._start()
        return self._run or DummyLogger().experiment

    @rank_zero_only
    @_guarded
    def _start(self) -> Any:
        import wandb

        settings: dict[str, Any] = {"silent": True, "console": "off"}
        settings["finish_timeout"] = float(_setting("finish_timeout") or FINISH_SECONDS)
        mode = self.init.get("mode") or wandb_mode()
        if mode == "online" and not _answers(_server()):
            mode = "offline"
        init: dict[str, Any] = {"resume": "allow", "reinit": "create_new", **self.init, "mode": mode}
        run = wandb.init(dir=self.folder, settings=settings, **init)
        run.define_metric("*", step_metric="tokens")
        return run

    @_guarded
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        super().log_metrics(metrics if step is None else {**metrics, "step": step})

    @_guarded
    def log_hyperparams(self, params: Mapping[str, Any]) -> None:
        """The dashboard reads the config that the run started with, so its keys are not overwritten."""
        super().log_hyperparams({**params, **self.init.get("config", {})})

    @_guarded
    def log_images(self, paths: Sequence[Path], prefix: str = "") -> None:
        import wandb

        self.log_metrics({prefix + path.stem: wandb.Image(str(path)) for path in paths})

    log_table = _guarded(WandbLogger.log_table)
    after_save_checkpoint = _guarded(WandbLogger.after_save_checkpoint)
    finalize = _guarded(WandbLogger.finalize)

    def finish(self, succeeded: bool) -> None:
        """Close the run, also after a failure. `finalize` leaves it open for a later `Trainer.test`."""
        run, self._run = self._run, None
        if run is not None:
            with suppress(Exception):
                run.finish(exit_code=0 if succeeded else 1)


def log_table(trainer: Trainer, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Send rows of equal keys to each of the trainer's W&B loggers."""
    for logger in trainer.loggers:
        if rows and isinstance(logger, WandbLogger):
            logger.log_table(name, list(rows[0]), [list(row.values()) for row in rows])


def default_project() -> str:
    return os.environ.get("WANDB_PROJECT") or "attnlab"


def wandb_mode() -> str:
    """`online` if there is a key and W&B's settings allow it, else `offline` or `disabled`."""
    mode = _setting("mode") or "online"
    if mode == "disabled":
        return mode
    return "online" if mode not in ("offline", "dryrun") and has_wandb_key() else "offline"


def _setting(name: str) -> str | None:
    """From the environment, else as `wandb login --host` or `wandb offline` stored it."""
    if value := os.environ.get(f"WANDB_{name.upper()}"):
        return value
    import wandb

    folder = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    return wandb.Settings(settings_system=str(folder / "settings")).read_system_settings().all().get(name)


def _server() -> str:
    return _setting("base_url") or "https://api.wandb.ai"


@cache
def _answers(server: str) -> bool:
    """`wandb.init` would wait 90 s, and then refuse the run's id even offline."""
    try:
        urlopen(server, timeout=float(_setting("init_timeout") or ANSWER_SECONDS)).close()
    except OSError as error:
        # Any answer shows a route, even with a certificate that only W&B has been told to trust.
        if not isinstance(error, HTTPError) and not isinstance(getattr(error, "reason", None), ssl.SSLError):
            say(f"{server} does not answer, so W&B logs offline. Upload it later with `wandb sync`.")
            return False
    return True


def has_wandb_key() -> bool:
    """Whether W&B can log in without asking. It would otherwise wait for input for ever."""
    if _setting("api_key") or _setting("identity_token_file"):
        return True
    host = urlparse(_server()).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
