"""Loss against position, and needles found against length. Evaluations and sweep reports share them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas
from matplotlib.axes import Axes

from lightning_modules.reporting.figures import literal, new_figure, save_figure
from studies.style import Styles, dodged, log_axis, shade, side_legend, with_bars


def draw_position(numbers: pandas.DataFrame, styles: Styles, folder: Path, caveats: str = "") -> Path:
    """From rows of `line`, `start`, `end`, `trained_context`, `quantity`, `mean`, `low` and `high`.

    Each quantity gets a panel, with its name on the axis.
    """
    panels = list(numbers.groupby("quantity", sort=False))
    figure, row = new_figure(len(panels))
    for axes, (quantity, panel) in zip(row, panels, strict=True):
        for line, part in panel.groupby("line", sort=False):
            style: dict[str, Any] = styles[str(line)] | {"marker": ""}
            middles = (part["start"] + part["end"]) / 2
            axes.plot(middles, part["mean"], label=literal(str(line)), **style)
            shade(axes, middles, part["low"].astype(float), part["high"].astype(float), style["color"])
        _mark_training(axes, panel["trained_context"], panel["end"].max())
        axes.set(xlabel="position in the passage (tokens)", ylabel=quantity)
        log_axis(axes, [4, panel["end"].max()])
    side_legend(row[0])
    return save_figure(figure, numbers, folder / "position", caveats)


def draw_needles(numbers: pandas.DataFrame, styles: Styles, folder: Path, caveats: str = "") -> Path:
    """From rows of `task`, `line`, `length`, `trained_context`, `mean`, `low` and `high`."""
    panels = list(numbers.groupby("task", sort=False))
    figure, row = new_figure(len(panels))
    for axes, (task, panel) in zip(row, panels, strict=True):
        lines = list(panel.groupby("line", sort=False))
        for place, (line, part) in enumerate(lines):
            shifted = dodged(axes, place, len(lines))
            with_bars(
                axes, part["length"], part, label=literal(str(line)), transform=shifted, **styles[str(line)]
            )
        _mark_training(axes, panel["trained_context"], panel["length"].max())
        axes.set(xlabel="context (tokens)", ylabel="needles found (share)", title=task, ylim=(-0.05, 1.05))
        log_axis(axes, panel["length"])
        axes.set_xlim(panel["length"].min() / 1.4, panel["length"].max() * 1.4)
    side_legend(row[0])
    return save_figure(figure, numbers, folder / "needle", caveats)


def _mark_training(axes: Axes, contexts: Iterable[int], longest: int) -> None:
    for number, context in enumerate(sorted({context for context in contexts if context <= longest})):
        axes.axvline(
            context, color="0.5", linestyle=":", linewidth=1, label="" if number else "training context"
        )
