"""Loss against shape, size and compute."""

from collections.abc import Sequence
from pathlib import Path

import pandas
from matplotlib.ticker import EngFormatter, LogLocator

from lightning_modules.reporting.figures import literal, new_figure
from studies.report.compute import Ladder, flops_of, line_of
from studies.report.figures.points import spread_of
from studies.report.outcome import LOSS
from studies.report.results import SweepResults
from studies.report.scaling import Scaling
from studies.style import (
    dodged,
    legend_below,
    line_styles,
    log_axis,
    side_legend,
    with_bars,
)
from studies.sweep.sizing import ASPECT_RATIO, FFN_RATIO, HEAD_DIM, SHAPE_AXES

SHAPE_LABELS = {
    FFN_RATIO: "feed-forward ratio (ffn_width / width)",
    ASPECT_RATIO: "aspect ratio (width / layers)",
    HEAD_DIM: "head dimension",
}


def draw_shape(results: SweepResults, scaling: Scaling | None) -> Path | None:
    if scaling is None or (numbers := scaling.increases).empty:
        return None
    present = [axis for axis in SHAPE_AXES if axis in set(numbers["axis"])]
    figure, row = new_figure(len(present), size=(4.0, 4.0), same_scale=True)
    for axes, axis in zip(row, present, strict=True):
        panel = numbers[numbers["axis"] == axis]
        styles = line_styles(dict(zip(panel["curve"], panel["attention"], strict=True)))
        for place, (curve, part) in enumerate(panel.groupby("curve", sort=False)):
            part, style = part.sort_values("value"), styles[str(curve)]
            (line,) = axes.plot(part["value"], 100 * part["increase"], label=literal(str(curve)), **style)
            line.set_transform(dodged(axes, place, len(styles)))
        if replicated := results.most_replicated():
            label = f"range of {len(replicated.values('val_loss'))} seeds"
            axes.axhspan(0, 100 * replicated.loss_range, color="0.5", alpha=0.2, linewidth=0, label=label)
        axes.set(xlabel=SHAPE_LABELS[axis], ylabel="loss increase (%)", xmargin=0.1)
        log_axis(axes, panel["value"])
        legend_below(axes)
    return results.save(figure, numbers, "shape")


def draw_size_law(results: SweepResults, scaling: Scaling | None) -> Path | None:
    if scaling is None or (law := scaling.law) is None:
        return None
    numbers = pandas.DataFrame(
        {"point": one.point.label, "params_non_embedding": one.point.sizes["params_non_embedding"]}
        | spread_of(one, "val_loss")
        for one in scaling.sizes
    ).sort_values("params_non_embedding")
    sizes = numbers["params_non_embedding"].to_numpy()
    numbers["fit"] = law(sizes)
    figure, (axes,) = new_figure()
    low, high = law.exponent_ci95
    label = rf"$L \propto N^{{-{law.exponent:.3f}}}$ (95%: {low:.3f} to {high:.3f})"
    axes.plot(sizes, numbers["fit"], color="0.55", linewidth=1.2, label=label)
    colour = results.styles()[scaling.sizes[0].point.label]["color"]
    with_bars(axes, sizes, numbers, linestyle="", marker="o", color=colour)
    axes.set(xscale="log", xlabel="non-embedding parameters N", ylabel=LOSS.label)
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter=EngFormatter(sep=""))
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    legend_below(axes)
    return results.save(figure, numbers, "size_law")


def draw_compute(results: SweepResults, ladders: Sequence[Ladder]) -> Path | None:
    if not ladders:
        return None
    figure, (axes,) = new_figure(size=(6.4, 3.8))
    styles, parts = results.styles([one for ladder in ladders for one in ladder.points], line_of), []
    for place, ladder in enumerate(ladders):
        part = pandas.DataFrame(
            {"line": ladder.label, "flops": flops_of(one.point)} | spread_of(one, LOSS.key)
            for one in ladder.points
        )
        parts.append(part.assign(fit=ladder.compute_law(part["flops"].to_numpy())))
        style, shifted = styles[ladder.label], dodged(axes, place, len(ladders))
        with_bars(
            axes, part["flops"], part, shifted, label=literal(ladder.label), **style | {"linestyle": ""}
        )
        axes.plot(part["flops"], parts[-1]["fit"], **style)[0].set(marker="", transform=shifted)
    axes.set(xscale="log", xlabel="training compute (FLOPs)", ylabel=LOSS.label, xmargin=0.1)
    side_legend(axes)
    return results.save(figure, pandas.concat(parts), "compute")
