"""The parser of a command that has a few flags of its own rather than `fit`'s settings."""

import argparse
from typing import NoReturn

from attention import ConfigError, load_plugin


class Parser(argparse.ArgumentParser):
    """Takes `--plugin`, refuses abbreviations, and reports a mistake in one line."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(f"lightning {command}", description=description, allow_abbrev=False)
        self.add_argument(
            "--plugin",
            action="append",
            default=[],
            metavar="FILE.py",
            help="A Python file or module that registers attentions. May repeat.",
        )

    def parse(self, arguments: list[str]) -> argparse.Namespace:
        """Parse the flags and load the plugins."""
        options = self.parse_args(arguments)
        for plugin in options.plugin:
            load_plugin(plugin)
        return options

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. `{self.prog} --help` lists the flags.")
