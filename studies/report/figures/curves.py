"""Validation curves, and each point's difference from the baseline along them."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from lightning_modules.reporting.figures import literal, new_figure
from studies.report.outcome import ACCURACY, PointResults
from studies.report.results import SweepResults
from studies.statistics import POSITIVE, SHARE, SHARE_DIFFERENCE, UNLIMITED, Interval, mean_interval
from studies.style import (
    shade,
    side_legend,
    weight_of,
)

MAX_CURVES, COLUMNS = 19, 4


def draw_loss_curves(results: SweepResults) -> Path | None:
    """All curves in one panel. The differences are too small to see there, so each gets a panel."""
    points = results.finished
    if len(points) > MAX_CURVES:
        by_loss = sorted(points, key=lambda one: one.mean("val_loss") or 0, reverse=True)
        best = {one.point.family: one for one in by_loss}
        points = [one for one in points if best[one.point.family] is one][:MAX_CURVES]
    if not points:
        return None
    validated = all(len(_curves(results, one, "val_loss")) > 2 for one in points)
    key, name = (
        (results.quantity.key, results.quantity.label)
        if validated
        else ("train_loss", "training loss (nats)")
    )
    own, apart = (SHARE, SHARE_DIFFERENCE) if key == ACCURACY.key else (POSITIVE, UNLIMITED)
    curves = {one: _band(results, one, _curves(results, one, key), own) for one in points}
    gaps = {
        one: _band(results, one, _gaps(results, one, key), apart)
        for one in points
        if validated or results.same_tokens
    }
    gaps = {one: band for one, band in gaps.items() if len(band) and one is not results.reference(one)}

    columns = min(1 + len(gaps), COLUMNS)
    size = (3.1, 2.7) if gaps else (5.2, 3.6)
    figure, (first, *others) = new_figure(columns, size, math.ceil((1 + len(gaps)) / columns))
    styles = results.styles(points)
    for one, band in curves.items():
        _draw_band(first, band, styles[one.point.label] | {"marker": ""}, literal(one.point.label))
    first.set(ylabel=name)
    for axes, (one, band) in zip(others, gaps.items(), strict=False):
        style = styles[one.point.label]
        axes.sharey(others[0])
        axes.axhline(0, color="0.3", linewidth=0.8)
        _draw_band(axes, band, style | {"marker": "", "linestyle": "-"})
        axes.set_title(literal(one.point.label), fontsize=9, fontweight=weight_of(style))
        if axes is others[0] or ((place := axes.get_subplotspec()) and place.is_first_col()):
            axes.set(ylabel=f"difference ({results.quantity.unit})")
    for axes in others[len(gaps) :]:
        axes.set_axis_off()
    side_legend(first)
    numbers = [
        band.reset_index(names="step").assign(point=one.point.label, quantity=what)
        for what, bands in ((key, curves), ("difference", gaps))
        for one, band in bands.items()
    ]
    return results.save(figure, pandas.concat(numbers), "loss_curves")


def _draw_band(axes: Axes, band: pandas.DataFrame, style: dict[str, Any], label: str = "") -> None:
    axes.plot(band["tokens"], band["mean"], label=label, **style)
    shade(axes, band["tokens"], band["ci95_low"], band["ci95_high"], style["color"])
    axes.set(xlabel="training tokens")
    axes.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(4))


def _band(
    results: SweepResults, one: PointResults, seeds: pandas.DataFrame, limits: Interval
) -> pandas.DataFrame:
    """The mean at each step, with Student's interval."""
    band = pandas.DataFrame({"tokens": _curves(results, one, "tokens").mean(axis=1).reindex(seeds.index)})
    bounds = [
        mean_interval(row.dropna().to_numpy(), limits) or (np.nan, np.nan) for _, row in seeds.iterrows()
    ]
    low, high = np.reshape(bounds, (-1, 2)).T
    band = band.assign(mean=seeds.mean(axis=1), min=seeds.min(axis=1), max=seeds.max(axis=1))
    return band.assign(ci95_low=low, ci95_high=high)


def _gaps(results: SweepResults, one: PointResults, key: str) -> pandas.DataFrame:
    reference = results.reference(one)
    # Equal steps stand for equal training only where their batches are as large.
    alike = _step_tokens(one) == _step_tokens(reference) and one in results.comparisons
    gaps = _curves(results, one, key) - (_curves(results, reference, key) if alike else np.nan)
    return gaps.dropna(axis=1, how="all").dropna(how="all")


def _curves(results: SweepResults, one: PointResults, key: str) -> pandas.DataFrame:
    """A logged metric, with a row for each step and a column for each finished seed."""
    columns = {}
    for seed in one.summaries:
        logged = results.logs[one.point.runs[seed]]
        if not isinstance(logged, str):
            columns[seed] = logged.reindex(columns=["step", key]).dropna().set_index("step")[key]
    return pandas.DataFrame(columns, dtype=float)


def _step_tokens(one: PointResults) -> float:
    return float(one.point.tokens / one.point.settings["trainer"]["max_steps"])
