"""A study's result as one self-contained HTML file."""

import base64
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment

from datamodules.io.atomic import write_text

TEMPLATE = Path(__file__).with_name("page.html")


@dataclass(frozen=True)
class Table:
    """A table whose cells are already formatted.

    Attributes:
        name: The stem of its files under `tables/`, if it has any.
        highlighted: The first cells of the rows that stand out.
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    name: str = ""
    highlighted: Collection[str] = ()

    @property
    def numeric(self) -> list[bool]:
        """Which columns are set flush right."""
        return [
            index > 0 and all(re.match(r"[-+<]?\d|$", row[index]) for row in self.rows)
            for index in range(len(self.columns))
        ]


@dataclass(frozen=True)
class Section:
    """A heading, then text, figures, tables and source files by name. A figure is the path of its PNG."""

    title: str
    text: Sequence[str] = ()
    figures: Sequence[Path] = ()
    tables: Sequence[Table] = ()
    listings: Sequence[tuple[str, str]] = ()


@dataclass(frozen=True)
class Report:
    """The part of a report that is printed in the terminal.

    Attributes:
        failed: Whether any job failed. A diverged run does not count.
        note: On finished runs in the folder that the report leaves out.
    """

    finding: str
    tables: Sequence[Table]
    failed: bool
    note: str


def write_page(path: Path, title: str, finding: str, sections: Sequence[Section]) -> None:
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["embedded"] = lambda png: (
        "data:image/png;base64," + base64.b64encode(png.read_bytes()).decode()
    )
    template = environment.from_string(TEMPLATE.read_text(encoding="utf-8"))
    write_text(path, template.render(title=title, finding=finding, sections=sections))
