"""How every figure looks and is saved, and the loss curve of a run."""

import re
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datamodules.io.atomic import write_text
from datamodules.progress import say
from lightning_modules.reporting.metrics_file import read_metrics

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")


def new_figure(
    panels: int = 1, size: tuple[float, float] = (5.2, 3.6), rows: int = 1, same_scale: bool = False
) -> tuple["Figure", list["Axes"]]:
    """Rows of panels of this size in inches. It needs no display, and pyplot never sees it."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(size[0] * panels, size[1] * rows), layout="constrained")
    row = list(figure.subplots(rows, panels, squeeze=False, sharey=same_scale).flat)
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25, linewidth=0.6)
    return figure, row


def save_figure(figure: "Figure", numbers: "DataFrame", stem: Path, caveats: str = "") -> Path:
    """Write PNG and PDF, with the numbers beside them as CSV. Returns the PNG."""
    import matplotlib

    if caveats:
        figure.supxlabel(literal(textwrap.fill(caveats, int(16 * figure.get_figwidth()))), fontsize=7.5)
        numbers = numbers.assign(caveats=caveats)
    figure.savefig(stem.with_suffix(".png"), dpi=160)
    figure.set_layout_engine(None)  # The PDF keeps the layout, which is slow to compute.
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Publishers refuse the default Type 3 fonts.
        figure.savefig(stem.with_suffix(".pdf"))
    write_csv(numbers, stem.with_suffix(".csv"))
    return stem.with_suffix(".png")


def figure_files(names: Iterable[str]) -> list[str]:
    return [f"{name}.{kind}" for name, kind in product(names, ("png", "pdf", "csv"))]


@contextmanager
def skipping_figure(name: str) -> Iterator[None]:
    """A figure that cannot be drawn costs no results."""
    try:
        yield
    except Exception as error:
        say(f"Warning: {name} could not be drawn. {error}")


def write_csv(table: "DataFrame", path: Path) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""

    def inert(cell: Any) -> Any:
        formula = isinstance(cell, str) and re.match(r"[=+\-@\t\r]", cell) and not NUMBER.fullmatch(cell)
        return f"'{cell}" if formula else cell

    import pandas

    # As objects, so that a gap does not turn a column of counts into floats.
    rows = [list(map(inert, row)) for row in table.astype(object).itertuples(index=False)]
    text = pandas.DataFrame(rows, columns=table.columns, dtype=object).to_csv(
        index=False, lineterminator="\n"
    )
    write_text(path, text)


def literal(text: str) -> str:
    """A label that matplotlib neither reads as mathematics nor hides for its first character."""
    return re.sub("^_", " _", text.replace("$", r"\$"))


def loss_is_drawn(folder: Path, steps: int) -> bool:
    """Whether each file of the loss curve is there, and ends as it should."""
    ends = {"png": rb"IEND.{4}", "pdf": rb"%%EOF\s*", "csv": rb"\n%d,[^\n]*\n" % steps}
    files = {folder / f"loss.{kind}": end + rb"\Z" for kind, end in ends.items()}
    return all(path.is_file() and re.search(end, path.read_bytes(), re.DOTALL) for path, end in files.items())


def draw_loss(metrics: Path, title: str, lineage: Iterable[dict[str, Any]] = ()) -> None:
    """Draw `loss.png` beside a `metrics.csv`."""
    import pandas
    from matplotlib.ticker import EngFormatter

    numbers = pandas.DataFrame(read_metrics(metrics)).reindex(
        columns=["step", "tokens", "train_loss", "val_loss"]
    )
    figure, (axes,) = new_figure()
    for column, label, style, colour in (
        ("train_loss", "training batch", ".-", PALETTE[0]),
        ("val_loss", "validation", "o--", PALETTE[1]),
    ):
        points = numbers.dropna(subset=column)
        if len(points):
            axes.plot(points["tokens"], points[column], style, color=colour, label=label, markersize=4)
    for number, fork in enumerate(lineage):
        axes.axvline(fork["tokens"], color="0.5", linestyle=":", label="" if number else "branched")
    axes.set(xlabel="training tokens", ylabel="loss (nats per token)")
    axes.set_title(title, parse_math=False)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.legend(frameon=False)
    save_figure(figure, numbers, metrics.with_name("loss"))
