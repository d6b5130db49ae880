"""The study's figures. A QA set has the same colour in all of them."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from lightning_modules.reporting.figures import PALETTE, literal, new_figure, save_figure
from studies.pathways.probing.effects import A_ANCHORED, ALL, Q_ANCHORED
from studies.style import shade, side_legend

NAMES = {Q_ANCHORED: "Q-anchored", A_ANCHORED: "A-anchored", ALL: "all samples"}
DASHES = {Q_ANCHORED: "-", A_ANCHORED: "--", ALL: ":"}
DELTA_P = r"$\Delta P$ (points)"
CONTROLS = {
    "random": "random tokens blocked",
    "patching": "question tokens patched",
    "answer_only": "answer only",
}


def short_name(model: str, models: Iterable[str]) -> str:
    """The last part of its name, unless another model has that too."""
    name = Path(model).name
    return model if any(other != model and Path(other).name == name for other in models) else name


def label_of(model: str, dataset: str, models: Collection[str]) -> str:
    return dataset if len(models) == 1 else f"{dataset}, {short_name(model, models)}"


class Painter:
    """Draws the figures of these QA sets into a folder. Each method returns the path of its PNG."""

    def __init__(self, folder: Path, datasets: list[str], min_group: int) -> None:
        self.folder, self.min_group = folder, min_group
        self.colours = {name: PALETTE[number % len(PALETTE)] for number, name in enumerate(datasets)}

    def delta_p(self, table: pandas.DataFrame) -> Path:
        """A panel for each model, with two lines for each set."""
        figure, row = new_figure(table["model"].nunique(), size=(6.6, 4.0), same_scale=True)
        shown = table[table["group"] != ALL]
        for axes, (model, panel) in zip(row, shown.groupby("model", sort=False), strict=True):
            for (dataset, group), line in panel.groupby(["dataset", "group"], sort=False):
                self._line(axes, line, self.colours[dataset], DASHES[group])
            _by_layer(axes, DELTA_P, short_name(model, table["model"]))
        groups = [_key(NAMES[group], DASHES[group]) for group in (Q_ANCHORED, A_ANCHORED)]
        side_legend(row[0], self._set_keys(table) + groups + self._small_key(shown))
        return save_figure(figure, table, self.folder / "delta_p")

    def null(self, table: pandas.DataFrame) -> Path:
        """Each set's lines over the bands that shuffled changes give, and the groups' sizes."""
        figure, panels = self._grid(table, 2)
        for (above, below), title, colour, part in panels:
            for group, line in part.groupby("group", sort=False):
                low, high = line["null_low"].astype(float), line["null_high"].astype(float)
                above.fill_between(line["layer"], low, high, color="0.8", linewidth=0)
                self._line(above, line, colour, DASHES[group], band=False)
            _by_layer(above, DELTA_P, title)
            line = part[part["group"] == Q_ANCHORED]
            to_wrong, to_right = line["flips_to_wrong"], line["flips_to_right"]
            below.bar(line["layer"], to_wrong, color=colour)
            below.bar(line["layer"], to_right, bottom=to_wrong, color=colour, alpha=0.4)
            _by_layer(below, f"Q-anchored, of {part['n'].max()}")
        keys = [*(_key(NAMES[group], dashes) for group, dashes in DASHES.items()), *self._small_key(table)]
        keys += [Patch(color="0.8", label="shuffled null, 95%"), Patch(color="0.2", label="flipped to wrong")]
        side_legend(above, [*keys, Patch(color="0.2", alpha=0.4, linewidth=0, label="flipped to right")])
        return save_figure(figure, table, self.folder / "null")

    def probes(self, table: pandas.DataFrame, baselines: dict[tuple[str, str], float]) -> Path:
        figure, row = new_figure(table["model"].nunique(), size=(6.6, 3.6))
        for axes, (model, panel) in zip(row, table.groupby("model", sort=False), strict=True):
            for dataset, line in panel.groupby("dataset", sort=False):
                axes.plot(line["layer"], line["auc"], color=self.colours[dataset])
                if (model, dataset) in baselines:
                    axes.axhline(baselines[model, dataset], color=self.colours[dataset], linestyle=":")
            _by_layer(axes, "AUC on held-out folds", short_name(model, table["model"]))
        side_legend(row[0], self._set_keys(table) + [_key("relation alone", ":")] * bool(baselines))
        shown = [baselines.get(key) for key in zip(table["model"], table["dataset"], strict=True)]
        return save_figure(figure, table.assign(relation_only=shown), self.folder / "probes")

    def control(self, table: pandas.DataFrame, name: str) -> Path:
        """`random` is drawn beside the knockout, and the other controls are split by its groups."""
        table = table[table["experiment"].str.endswith(name)]
        lines = {(name, group): (NAMES[group], DASHES[group]) for group in (Q_ANCHORED, A_ANCHORED)}
        if name == "random":
            lines = {
                (f"knockout beside {name}", ALL): ("exact tokens", "-"),
                (name, ALL): ("random tokens", "--"),
            }
        figure, panels = self._grid(table, 2)
        for (above, below), title, colour, part in panels:
            for (experiment, group), (_, dashes) in lines.items():
                line = part[(part["experiment"] == experiment) & (part["group"] == group)]
                self._line(above, line, colour, dashes)
                rate = (line["flips_to_wrong"] + line["flips_to_right"]) / line["n"].where(line["n"] > 0)
                self._line(below, line.assign(delta_p=rate), colour, dashes, band=False)
            _by_layer(above, DELTA_P, f"{title}, {part['n'].max()} samples")
            _by_layer(below, "flip rate")
        keys = [_key(*line) for line in lines.values()]
        side_legend(above, keys if name == "random" else keys + self._small_key(table))
        return save_figure(figure, table, self.folder / name)

    def saliency(self, samples: pandas.DataFrame) -> Path:
        table = samples.loc[samples["saliency"] > 0, ["model", "dataset", "id", "group", "saliency"]]
        figure, panels = self._grid(table, 1)
        for (axes,), title, colour, part in panels:
            groups = (A_ANCHORED, Q_ANCHORED)
            logs = [np.log10(part.loc[part["group"] == group, "saliency"]) for group in groups]
            axes.hist(logs, bins=30, stacked=True, color=["0.7", colour], label=[NAMES[g] for g in groups])
            axes.set(xlabel="log10 saliency", ylabel="samples", title=literal(title))
            axes.legend(frameon=False, fontsize=8)
        return save_figure(figure, table, self.folder / "saliency")

    def _grid(
        self, table: pandas.DataFrame, height: int
    ) -> tuple[Figure, list[tuple[list[Axes], str, str, pandas.DataFrame]]]:
        """A column for each set, and `height` rows for each model."""
        models, datasets = list(table["model"].unique()), list(table["dataset"].unique())
        figure, cells = new_figure(len(datasets), (3.2 + 1.8 / len(datasets), 2.5), rows=height * len(models))
        grid = np.array(cells, dtype=object).reshape(len(models), height, len(datasets))
        panels = []
        for (model, dataset), part in table.groupby(["model", "dataset"], sort=False):
            column = list(grid[models.index(model), :, datasets.index(dataset)])
            panels.append((column, label_of(model, dataset, models), self.colours[dataset], part))
        return figure, panels

    def _line(self, axes: Axes, line: pandas.DataFrame, colour: str, dashes: str, band: bool = True) -> None:
        """A group that is too small to average is a cross, and breaks the line."""
        values, enough = line[["delta_p", "low", "high"]].astype(float), line["n"] >= self.min_group
        layers, shown = line["layer"], values.where(enough)
        axes.plot(layers, shown["delta_p"], dashes, color=colour, marker=".", markersize=3, linewidth=1.3)
        axes.plot(layers, values["delta_p"].where(~enough), "x", color=colour, markersize=4, alpha=0.6)
        if band:
            shade(axes, layers, shown["low"], shown["high"], colour)

    def _set_keys(self, table: pandas.DataFrame) -> list[Any]:
        return [Patch(color=self.colours[name], label=literal(name)) for name in table["dataset"].unique()]

    def _small_key(self, table: pandas.DataFrame) -> list[Any]:
        small = table["n"].between(1, self.min_group - 1).any()
        return [_key(f"under {self.min_group} samples", "", marker="x")] if small else []


def _key(label: str, dashes: Any, **style: Any) -> Line2D:
    return Line2D([], [], color="0.2", linestyle=dashes, label=label, **style)


def _by_layer(axes: Axes, quantity: str, title: str = "") -> None:
    axes.set(xlabel="layer", ylabel=quantity)
    axes.set_title(literal(title), fontsize=10)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
