"""Tables on stdout."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from datamodules.io.secrets import conceal


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(*columns, box=box.SIMPLE_HEAD, show_header=any(columns), pad_edge=False, show_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(
            *(Text(conceal(readable(cell))) for cell in row)
        )  # As Text, brackets are not read as markup.
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(table)


def print_values(values: Mapping[str, Any], keys: Iterable[str] | None = None) -> None:
    """The given keys, or all, that have a value."""
    print_table(("", ""), [(key, values[key]) for key in keys or values if values.get(key) is not None])


def print_files(folder: Path, names: Iterable[str]) -> None:
    """The paths of those that exist."""
    for name in names:
        if (folder / name).exists():
            print(folder / name)


def print_caveats(caveats: Mapping[str, str], of: str = "", file: TextIO | None = None) -> None:
    for sentence in caveats.values():
        print(f"Warning{of and f' for {of}'}: {sentence}", file=file)


def readable(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    if isinstance(value, int) or abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.4f}" if value == 0 or abs(value) >= 1e-3 else f"{value:.1e}"
