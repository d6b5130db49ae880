"""The exception for a user's mistake, and the checks that both DataModules make of their settings."""

from collections.abc import Iterable
from typing import Any

from datamodules.io.secrets import conceal


class DataError(ValueError):
    """A mistake in the data or its settings. The message names the cause and the fix."""


def first_line(error: BaseException) -> str:
    """A library's explanation, short enough to quote in a `DataError`."""
    lines = str(conceal(str(error))).strip().splitlines()
    return lines[0].split(". ")[0][:200].rstrip(".") if lines else type(error).__name__


def check_settings(data: Any, positive: Iterable[str], not_negative: str, encoding: str | None) -> None:
    for name, least in (dict.fromkeys(positive, 1) | {not_negative: 0}).items():
        if (value := getattr(data, name)) is not None and value < least:
            raise DataError(f"`data.{name}` must be at least {least}, not {value}.")
    if not 0 < data.holdout <= 0.5:
        raise DataError(f"`data.holdout` is a share above 0 and at most 0.5, not {data.holdout}.")
    try:
        "a".encode("utf-8" if encoding is None else encoding)
    except (LookupError, UnicodeError):
        raise DataError(
            f"`data.encoding={encoding}` is not a text encoding. Its name is one such as cp1252 or shift_jis."
        ) from None
