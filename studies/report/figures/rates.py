"""How each point's result depends on its learning rate."""

import math
from collections.abc import Sequence
from pathlib import Path

import pandas

from lightning_modules.reporting.figures import literal, new_figure
from studies.report.outcome import ACCURACY
from studies.report.results import SweepResults
from studies.report.trials import Trial
from studies.style import (
    weight_of,
)

MAX_PANELS, COLUMNS = 24, 4


def draw_learning_rates(results: SweepResults, trials: Sequence[Trial]) -> Path | None:
    """A panel for each point, with its baseline in grey. A dotted line marks the factor that was chosen."""
    numbers = pandas.DataFrame(
        {"point": one.of.point.label, "factor": one.factor, "state": one.state.name, "value": one.value}
        | {"quantity": one.criterion, "chosen": one.factor == one.of.point.lr_factor}
        | {"lr_factor": one.of.point.lr_factor}
        for one in trials
    )
    measured = [trial for trial in trials if trial.value is not None]
    if not measured or len(results.points) > MAX_PANELS:
        return None
    curves = {label: part.dropna(subset="value") for label, part in numbers.groupby("point")}
    columns = min(len(results.points), COLUMNS)
    figure, row = new_figure(columns, (2.7, 2.3), math.ceil(len(results.points) / columns), same_scale=True)
    styles, factors = results.styles(), sorted(set(numbers["factor"]))
    name = "accuracy" if measured[0].criterion == ACCURACY.key else "loss (nats)"
    for place, (axes, one) in enumerate(zip(row, results.points, strict=False)):
        own, theirs = (curves[point.point.label] for point in (one, results.reference(one)))
        style = styles[one.point.label]
        axes.plot(theirs["factor"], theirs["value"], color="0.7", linewidth=1)
        axes.plot(own["factor"], own["value"], **style)[0].set_linestyle("-")
        if one.point.lr_factor:
            axes.axvline(one.point.lr_factor, color="0.2", linestyle=":", linewidth=1)
        axes.set_title(literal(one.point.label), fontsize=9, fontweight=weight_of(style))
        axes.set(xscale="log", xlim=(factors[0] / 1.3, factors[-1] * 1.3), ymargin=0.1)
        axes.set(xlabel="factor on the peak rates", ylabel="" if place % columns else f"tuning {name}")
        ticks = factors[:: math.ceil(len(factors) / 5)]
        axes.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
        axes.minorticks_off()
    for axes in row[len(results.points) :]:
        axes.set_axis_off()
    return results.save(figure, numbers, "learning_rates")
