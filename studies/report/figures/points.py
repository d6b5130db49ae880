"""The points' final results: against the baseline, against their cache, and along the axes."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from lightning_modules.reporting.figures import literal, new_figure
from studies.report.outcome import BITS, LOSS, PointResults
from studies.report.results import SweepResults
from studies.report.tables import verdict_of
from studies.statistics import frontier
from studies.style import (
    Styles,
    dodged,
    legend_below,
    line_styles,
    log_axis,
    side_legend,
    weight_of,
    with_bars,
)
from studies.sweep.file import ATTENTION
from studies.sweep.plan import axis_name, spelled
from studies.sweep.sizing import SHAPE_AXES

MAX_ROWS = 40
# Markers that are closer than this share of the x axis are set side by side.
CROWDED = 0.04


def spread_of(one: PointResults, key: str) -> dict[str, Any]:
    values = one.values(key)
    return {"quantity": key, "n": len(values), "mean": one.mean(key), "low": min(values), "high": max(values)}


def draw_differences(results: SweepResults) -> Path | None:
    """The table's differences, with their intervals, each seed, and the verdicts."""
    gaps, to_baseline = results.tests, len(results.tests) == len(results.comparisons)
    if not 0 < len(gaps) <= MAX_ROWS:
        return None
    figure, (axes,) = new_figure(size=(7.4, 1.0 + 0.36 * len(gaps)))
    styles, rows = results.styles(), []
    axes.axvline(0, color="0.2", linewidth=1)
    for place, ((one, rival), gap) in enumerate(gaps.items()):
        style, (low, high) = styles[one.point.label], gap.interval or (np.nan, np.nan)
        axes.hlines(place, low, high, color=style["color"], linewidth=style["linewidth"])
        axes.plot(gap.mean, place, **style | {"markersize": style["markersize"] + 1.5})
        axes.plot(gap.values, [place + 0.3] * len(gap.values), "|", color="0.45", markersize=5)
        numbers = {"n": len(gap.values), "mean": gap.mean, "ci95_low": low, "ci95_high": high}
        names = {"point": one.point.label, "against": rival.point.label, "quantity": results.quantity.key}
        rows.append(names | numbers | gap.summary())
    labels = [one.point.label + f" against {rival.point.label}" * (not to_baseline) for one, rival in gaps]
    axes.set_yticks(range(len(gaps)), list(map(literal, labels)))
    verdicts = axes.secondary_yaxis("right")
    verdicts.set_yticks(range(len(gaps)), list(map(verdict_of, gaps.values())), fontsize=8)
    for side in (axes, verdicts):
        side.tick_params(axis="y", length=0)
        side.spines[["left", "right"]].set_visible(False)
        for text, (one, _) in zip(side.get_yticklabels(), gaps, strict=True):
            text.set_fontweight(weight_of(styles[one.point.label]))
    axes.grid(False, axis="y")
    axes.xaxis.set_major_locator(MaxNLocator(6))
    axes.set(
        ylim=(len(gaps) - 0.4, -0.5),
        xlabel=literal(
            f"{results.quantity.label}, minus that of {results.baseline if to_baseline else 'the rival'}"
        ),
    )
    return results.save(figure, pandas.DataFrame(rows), "differences")


def draw_quality_against_cache(results: SweepResults) -> Path | None:
    quantity = (
        LOSS if results.same_tokens and not all(one.values(BITS.key) for one in results.finished) else BITS
    )
    if not (points := [one for one in results.finished if one.values(quantity.key)]):
        return None
    numbers = pandas.DataFrame(
        {"point": one.point.label, "line": one.point.family}
        | _cache_sizes(one)
        | spread_of(one, quantity.key)
        for one in points
    )
    best = frontier(numbers["size"].to_numpy(), numbers["mean"].to_numpy())
    numbers["on_frontier"] = numbers.index.isin(best)
    figure, (axes,) = new_figure(size=(7.2, 3.8))
    edge = numbers.loc[best]
    sizes = [*edge["size"], numbers["size"].max()]
    losses = [*edge["mean"], edge["mean"].iloc[-1]]
    axes.step(sizes, losses, where="post", color="0.65", linewidth=1, label="frontier")
    draw_side_by_side(axes, numbers, results.styles(results.finished, lambda point: point.family))
    axes.set(xlabel=f"bytes of cache and state at {results.context}", ylabel=quantity.label)
    side_legend(axes)
    return results.save(figure, numbers, "quality_against_cache")


def draw_side_by_side(axes: Axes, numbers: pandas.DataFrame, styles: Styles, labelled: bool = True) -> None:
    """A marker with a bar for each row, against `size` on a log axis. Close ones are set apart."""
    logs = np.log(numbers["size"].sort_values(kind="stable"))
    crowds = (logs.diff() > CROWDED * max(np.ptp(logs), 1)).cumsum().sort_index()
    lines = numbers["line"].groupby(crowds).unique()
    for index, line in numbers["line"].items():
        beside, row = list(lines[crowds[index]]), numbers.loc[[index]]
        label = literal(line) if labelled and index == numbers["line"].eq(line).idxmax() else ""
        style = styles[line] | {"linestyle": "", "markersize": max(styles[line]["markersize"], 5.5)}
        with_bars(axes, row["size"], row, dodged(axes, beside.index(line), len(beside)), label=label, **style)
    log_axis(axes, numbers["size"])
    room = np.exp(max(np.ptp(logs), 1) * (0.05 + 0.015 * lines.map(len).max()))
    axes.set_xlim(
        min(numbers["size"].min() / room, axes.get_xlim()[0]),
        max(numbers["size"].max() * room, axes.get_xlim()[1]),
    )


def _cache_sizes(one: PointResults) -> dict[str, float]:
    counts = {key: one.point.sizes[key] for key in ("cache_values_per_token", "state_values", "context")}
    return counts | {"size": one.cache_bytes}


def draw_axes(results: SweepResults) -> Path | None:
    """A panel for each axis of single values, with the baseline dashed where it does not lie on that axis."""
    key, name = ("val_ppl", "validation perplexity") if results.same_tokens else ("val_bpb", "bits per byte")
    panels: dict[str, dict[str, list[PointResults]]] = defaultdict(lambda: defaultdict(list))
    for one in (one for one in results.finished if one.values(key)):
        for axis, value in one.point.axes.items():
            if axis not in (*SHAPE_AXES, ATTENTION) and not isinstance(value, dict | list):
                panels[axis][one.point.label_without(axis)].append(one)
    if not panels:
        return None
    figure, row = new_figure(len(panels), size=(5.2, 4.2))
    attentions = {line: ones[0].point.attention for lines in panels.values() for line, ones in lines.items()}
    strong = [one.point.label_without(axis) for one in results.highlighted for axis in panels]
    styles = line_styles(attentions, strong, [one.point.attention for one in results.points])
    numbers = []
    for axes, (axis, lines) in zip(row, panels.items(), strict=True):
        members = [one for ones in lines.values() for one in ones]
        values = [one.point.axes[axis] for one in members]
        numeric = all(type(value) in (int, float) for value in values)
        for place, (line, ones) in enumerate(lines.items()):
            part = pandas.DataFrame({"value": one.point.axes[axis]} | spread_of(one, key) for one in ones)
            part = part.sort_values("value") if numeric else part
            places = part["value"] if numeric else [literal(spelled(one.point.axes[axis])) for one in ones]
            with_bars(
                axes, places, part, dodged(axes, place, len(lines)), label=literal(line), **styles[line]
            )
            numbers.append(part.assign(axis=axis, line=line))
        for reference in {one.point.reference: results.reference(one) for one in members}.values():
            if axis not in reference.point.axes and reference.values(key):
                spread, colour = spread_of(reference, key), results.styles()[reference.point.label]["color"]
                seeds = f" ({spread['n']} seeds)" if spread["n"] > 1 else ""
                label = literal(reference.point.label) + seeds
                axes.axhline(spread["mean"], color=colour, linestyle="--", linewidth=1.4, label=label)
                axes.axhspan(spread["low"], spread["high"], color=colour, alpha=0.15, linewidth=0)
                numbers.append(pandas.DataFrame([spread | {"axis": axis, "line": reference.point.label}]))
        if numeric and min(values) > 0 and max(values) >= 8 * min(values):
            log_axis(axes, values)
        elif numeric and len(set(values)) <= 10:
            axes.set_xticks(sorted(set(values)))
        axes.set(xlabel=literal(axis_name(axis)), ylabel=name, xmargin=0.05 + 0.015 * len(lines))
        legend_below(axes)
    return results.save(figure, pandas.concat(numbers), "axes")
