"""The flags that a command has of its own, beside or without the settings of `fit`."""

import argparse
from collections.abc import Sequence
from typing import Any, get_args

import torch

from attention import ConfigError, load_plugin, require
from datamodules.cluster import Slurm
from lightning_modules.checkpoints import dtype
from lightning_modules.checkpoints.plugin_copy import allow_changed_code
from lightning_modules.hardware.devices import best_device
from lightning_modules.settings.config_files import parse_yaml
from lightning_modules.settings.parser import Parser


class CommandParser(Parser):
    """Takes `--plugin`, and loads the plugins."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(command, description)
        self.add_argument(
            "--plugin",
            action="append",
            default=[],
            metavar="FILE.py",
            help="A Python file or module that registers attentions. May repeat.",
        )

    def add_device(self) -> None:
        self.add_argument(
            "--device",
            choices=("auto", "cpu", "cuda"),
            default="auto",
            help="auto takes a GPU if there is one.",
        )

    def add_dtype(self, usage: str = dtype.HELP, default: str | None = None) -> None:
        self.add_argument("--dtype", choices=get_args(dtype.DType), default=default, help=usage)

    def add_plugin_switches(self) -> None:
        self.add_argument("--skip_check", action="store_true", help="Go on without checking a plugin.")
        usage = "Run stored weights under code that has changed since, and mark the results."
        self.add_argument("--allow_changed_code", action="store_true", help=usage)

    def add_wandb(self) -> None:
        self.add_argument(
            "--wandb", type=bool, help="Log the tables and figures to W&B, offline without a key."
        )
        self.add_argument("--wandb_project", help="By default $WANDB_PROJECT, else attnlab.")

    def add_cluster(self, jobs: str) -> None:
        add = self.add_argument
        add("--jobs", type=int, help=jobs)
        add("--slurm", nargs="?", const="slurm", choices=("slurm", "local"), help="Submit with submitit.")
        add("--slurm_option", action="append", default=[], metavar="KEY=VALUE", help="As timeout_min=600.")

    def parse(self, arguments: list[str]) -> Any:
        try:
            options = self.parse_args(arguments)
        except argparse.ArgumentError as error:
            raise ConfigError(
                f"{str(error).removesuffix('.')}. `{self.prog} --help` lists the flags."
            ) from error
        if "device" in options:
            require(
                options.device != "cuda" or torch.cuda.is_available(), "--device: there is no CUDA device."
            )
            options.device = best_device() if options.device == "auto" else options.device
        if options.get("allow_changed_code"):
            allow_changed_code()
        for plugin in options.plugin:
            load_plugin(plugin)
        return options

    def parse_with_settings(self, arguments: list[str], leaving: Sequence[str] = ()) -> tuple[Any, list[str]]:
        """The command's own options, and the other flags with their values, which are settings.

        The flags in `leaving` count as settings too.
        """
        flags = {flag for action in self._actions for flag in action.option_strings} - set(leaving)
        own: list[str] = []
        settings: list[str] = []
        needs_value = False
        for argument in arguments:
            is_flag = argument.startswith("--") or argument in ("-c", "-h")
            is_setting = argument.partition("=")[0] not in flags if is_flag else needs_value
            needs_value = is_flag and is_setting and "=" not in argument
            (settings if is_setting else own).append(argument)
        return self.parse(own), settings


def slurm_of(options: Any) -> Slurm | None:
    """From the flags of `add_cluster`."""
    require(options.jobs is None or options.jobs > 0, f"`jobs` must be at least 1, not {options.jobs}.")
    require(all("=" in option for option in options.slurm_option), "--slurm_option takes KEY=VALUE.")
    require(options.slurm or not options.slurm_option, "--slurm_option needs --slurm.")
    pairs = (option.split("=", 1) for option in options.slurm_option)
    parameters = {key: parse_yaml(value, key) for key, value in pairs}
    return Slurm(options.slurm, parameters) if options.slurm else None
