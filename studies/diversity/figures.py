"""Effective rank against layer, and the heads' similarities."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from lightning_modules.reporting.figures import literal, new_figure, save_figure
from studies.style import line_styles, shade, side_legend

RANK_FIGURES = ("effective_rank_weights", "effective_rank_activations")
MAX_MODELS, MAX_LAYERS = 8, 6


def draw_effective_rank(table: pandas.DataFrame, folder: Path, caveats: str = "") -> None:
    """Two panels for each source. A line is the mean of a group's seeds, and its band their range."""
    styles = line_styles(dict(zip(table["group"], table["attention"], strict=True)))
    for source, numbers in table.groupby("source"):
        figure, row = new_figure(2)
        for axes, kind, lost in zip(row, ("uncentered", "centered"), (0, 1), strict=True):
            for group, part in numbers.groupby("group", sort=False):
                style, by_layer = styles[str(group)], part.groupby("layer")
                spread = by_layer[kind].agg(["mean", "min", "max"])
                axes.plot(spread.index, spread["mean"], label=literal(str(group)), **style)
                shade(axes, spread.index, spread["min"], spread["max"], style["color"])
                before = by_layer[f"untrained_{kind}"].mean()
                axes.plot(before.index, before, ":", color=style["color"], linewidth=1, alpha=0.7)
            axes.plot([], [], ":", color="0.4", linewidth=1, label="untrained")
            for number, ceiling in enumerate(numbers["heads"].unique() - lost):
                axes.axhline(ceiling, color="0.6", linewidth=1, zorder=0, label="" if number else "ceiling")
            axes.set(xlabel="layer", ylabel="effective rank", title=f"{kind}, from {source}")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        side_legend(row[0])
        save_figure(figure, numbers, folder / f"effective_rank_{source}", caveats)


def draw_similarity(
    similarities: Mapping[str, Mapping[int, Tensor]], folder: Path, caveats: str = ""
) -> None:
    """A row for each of the first models, at evenly spread layers. The CSV has them all."""
    shown = dict(list(similarities.items())[:MAX_MODELS])
    columns = min(max(map(len, shown.values())), MAX_LAYERS)
    figure = Figure(figsize=(1.5 * columns + 1.6, 1.5 * len(shown) + 0.5), layout="constrained")
    grid = figure.subplots(len(shown), columns, squeeze=False)
    for row, (name, layers) in zip(grid, shown.items(), strict=True):
        spread = np.linspace(0, len(layers) - 1, min(len(layers), columns)).round().astype(int)
        picked = [list(layers)[index] for index in spread]  # A hybrid's recurrent layers are not among them.
        for axes, layer in zip(row, picked, strict=False):
            image = axes.imshow(layers[layer].numpy(), cmap="RdBu_r", vmin=-1, vmax=1)
            axes.set(xticks=[], yticks=[])
            axes.set_title(f"layer {layer}", fontsize=8)
        for axes in row[len(picked) :]:
            axes.set_axis_off()
        row[0].set_ylabel(literal(name[-24:]), fontsize=8)
    figure.colorbar(image, ax=grid, shrink=min(3 / len(shown), 1), label="cosine of two heads' logits")
    numbers = pandas.DataFrame(
        {"model": name, "layer": layer, "head": head, "other_head": other, "cosine": float(value)}
        for name, layers in similarities.items()
        for layer, matrix in layers.items()
        for (head, other), value in np.ndenumerate(matrix.numpy())
    )
    save_figure(figure, numbers, folder / "similarity", caveats)
