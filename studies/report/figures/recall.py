"""Recall accuracy against the number of pairs, and against what a model keeps of a sequence."""

from pathlib import Path

import numpy as np
import pandas

from lightning_modules.reporting.figures import literal, new_figure
from studies.report.figures.points import draw_side_by_side
from studies.report.outcome import ACCURACY
from studies.report.results import SweepResults
from studies.style import (
    dodged,
    side_legend,
)
from studies.sweep.plan import PAIRS, Point


def draw_recall(results: SweepResults) -> Path | None:
    """Each seed is shown, since a run either makes the jump from the plateau or does not."""

    def line(point: Point) -> str:
        return point.label_without(PAIRS)

    if not results.finished:
        return None
    numbers = pandas.DataFrame(
        {
            "point": one.point.label,
            "line": line(one.point),
            "seed": seed,
            "accuracy": accuracy,
            "pairs": pairs,
        }
        | {"chance": one.summaries[seed]["data"]["chance"], "plateau": 1 / pairs}
        | {"context": one.point.sizes["context"], "size": one.cache_bytes}
        for one in results.finished
        for pairs, by_seed in one.recalls.items()
        for seed, accuracy in by_seed.items()
    )
    figure, (by_pairs, by_size) = new_figure(2, size=(4.8, 3.6), same_scale=True)
    styles = results.styles(results.finished, line)
    for place, (name, runs) in enumerate(numbers.groupby("line", sort=False)):
        style, shifted = styles[str(name)], dodged(by_pairs, place, len(styles))
        means = runs.groupby("pairs")["accuracy"].mean()
        by_pairs.plot(means.index, means, label=literal(str(name)), transform=shifted, **style)
        by_pairs.plot(
            runs["pairs"], runs["accuracy"], "_", color=style["color"], markersize=7, transform=shifted
        )
    pairs = sorted(set(numbers["pairs"]))
    span = np.geomspace(pairs[0] / 1.3, pairs[-1] * 1.3)
    by_pairs.plot(span, 1 / span, ":", color="0.4", linewidth=1, label="any value of the sequence")
    for number, chance in enumerate(numbers["chance"].unique()):
        by_pairs.axhline(chance, color="0.7", linewidth=1, label="" if number else "chance")
    by_pairs.set(
        xscale="log", xlim=span[[0, -1]], ylim=(-0.03, 1.05), xlabel="key-value pairs", ylabel=ACCURACY.label
    )
    by_pairs.set_xticks(pairs, list(map(str, pairs)))
    by_pairs.minorticks_off()

    hardest = numbers[numbers["pairs"] == pairs[-1]].groupby(["line", "size"], sort=False)["accuracy"]
    draw_side_by_side(
        by_size, hardest.agg(mean="mean", low="min", high="max").reset_index(), styles, labelled=False
    )
    by_size.set(xlabel=f"bytes of cache and state with {pairs[-1]} pairs ({numbers['context'].max()} tokens)")
    side_legend(by_pairs)
    return results.save(figure, numbers, "recall")
