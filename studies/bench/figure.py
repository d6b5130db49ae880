"""Draws `bench.png`: median speeds, with their range over the repeats."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from pandas import DataFrame, concat

from lightning_modules.reporting.figures import literal, new_figure, save_figure
from studies.style import Styles, dodged, line_styles, log_axis, side_legend, with_bars

PANELS = {
    "prefill_tokens_per_second": "prefill (tokens per second)",
    "decode_tokens_per_second": "decoding (tokens per second)",
    "decode_peak_bytes": "decoding's peak memory (MB); the cache is faint",
}
SPEED = ["tokens_per_second", "tokens_per_second_low", "tokens_per_second_high"]


def draw(training: DataFrame, decoding: DataFrame, folder: Path, given: Styles | None = None) -> Path:
    figure, (first, *others) = new_figure(2, size=(5.0, 3.3), rows=2)
    lines = concat([training, decoding])
    usual = line_styles(dict(zip(lines["label"], lines["attention"], strict=True)))
    styles = usual | (given or {})
    speed, low, high = (training[key] for key in SPEED)
    bars = first.barh(
        [literal(label) for label in training["label"]],
        speed,
        xerr=(speed - low, high - speed),
        color=[styles[label]["color"] for label in training["label"]],
        ecolor="gray",
    )
    first.bar_label(bars, [f" {size / 1e6:,.0f} MB" for size in training["peak_bytes"]], fontsize=8)
    first.set(xmargin=0.2, axisbelow=True)
    first.set_title("training (tokens per second), with its peak memory", fontsize=10)
    first.invert_yaxis()
    first.locator_params(axis="x", nbins=4)
    first.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    for axes, (key, name) in zip(others, PANELS.items(), strict=True):
        unit = 1e6 if key.endswith("bytes") else 1
        for place, (label, part) in enumerate(decoding.groupby("label", sort=False)):
            style, contexts, shifted = styles[str(label)], part["context"], dodged(axes, place, len(usual))
            ends = {end: part.get(f"{key}_{end}", part[key]) for end in ("low", "high")}
            spreads = DataFrame({"mean": part[key]} | ends) / unit
            with_bars(axes, contexts, spreads, shifted, label=literal(str(label)), **style)
            if unit > 1:
                (cache,) = axes.plot(contexts, part["cache_bytes"] / unit, color=style["color"], alpha=0.25)
                cache.set_transform(shifted)
        axes.set(xlabel="context (tokens)", xmargin=0.15)
        axes.set_title(name, fontsize=10)
        log_axis(axes, decoding["context"])
        _plain_scale(axes, decoding[key].max() / decoding[key].min())
    side_legend(others[0])
    speeds = training[["label", *SPEED, "peak_bytes"]].add_prefix("train_")
    return save_figure(figure, decoding.join(speeds.set_index("train_label"), on="label"), folder / "bench")


def _plain_scale(axes: Axes, span: float) -> None:
    """Start the y axis at zero if the values are close, so that noise does not fill the panel."""
    if span < 5:
        axes.set_ylim(bottom=0)
    else:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.8g}"))
