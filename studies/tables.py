"""A table as LaTeX and as Markdown. Whatever its cells hold stays text."""

import re
from collections.abc import Sequence
from pathlib import Path

from datamodules.io.atomic import write_text
from studies.page import Table

FOLDER = "tables"
LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\N{PLUS-MINUS SIGN}": r"$\pm$",
    # At the start of a row, these would be read as arguments of the line break before.
    "[": "{[}",
    "*": "{*}",
}


def write_table(table: Table, folder: Path) -> None:
    write_text(folder / FOLDER / f"{table.name}.tex", as_latex(table))
    write_text(folder / FOLDER / f"{table.name}.md", as_markdown(table))


def as_latex(table: Table) -> str:
    def line(cells: Sequence[str], bold: bool = False) -> str:
        first, *others = map(_latex, cells)
        return " & ".join([rf"\textbf{{{first}}}" if bold else first, *others]) + r" \\"

    return "\n".join(
        [
            r"% Needs \usepackage{booktabs}.",
            rf"\begin{{tabular}}{{{''.join('r' if right else 'l' for right in table.numeric)}}}",
            *(r"\toprule", line(table.columns), r"\midrule"),
            *(line(row, row[0] in table.highlighted) for row in table.rows),
            *(r"\bottomrule", r"\end{tabular}", ""),
        ]
    )


def as_markdown(table: Table) -> str:
    def line(cells: Sequence[str], bold: bool = False) -> str:
        first, *others = (re.sub(r"[\\`*_\[\]<>|~&$]", r"\\\g<0>", " ".join(cell.split())) for cell in cells)
        return f"| {' | '.join([f'**{first}**' if bold else first, *others])} |\n"

    rule = f"|{'|'.join('--:' if right else '---' for right in table.numeric)}|\n"
    return line(table.columns) + rule + "".join(line(row, row[0] in table.highlighted) for row in table.rows)


def _latex(cell: str) -> str:
    text = "".join(LATEX.get(character, character) for character in " ".join(cell.split()))
    text = re.sub(r"(?<![^ (])-(?=\d)", "$-$", text)
    return re.sub("-(?=-)", "-{}", text)  # Two hyphens would become a dash.
