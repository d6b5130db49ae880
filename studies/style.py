"""The style that the studies' figures share. An attention has the same colour in all of them."""

import math
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator
from matplotlib.transforms import Transform, offset_copy

from attention.plugins.registry import is_built_in, is_reserved, registered

# Six of Okabe and Ito's colours. Each of the others lies as far as it can from all before it, in CIELAB, for
# normal vision and for red-green colour blindness as Machado et al. (2009) simulate it.
BUILT_IN = (
    *("#AA4444", "#D55E00", "#DD00BB", "#009E73", "#006688", "#0072B2", "#000000"),
    *("#E69F00", "#CC79A7", "#EE9944", "#772233", "#2255EE", "#003388", "#66BBFF"),
    *("#AABBDD", "#6699FF", "#557777", "#0000FF", "#BB5533", "#FF99AA"),
)
PLUGINS = ("#0022BB", "#772200", "#771155", "#6677FF", "#88CC77")
MARKERS = "PD<spXo^v>"
# One for each of the plugins' colours, and none of those of MHA, GQA or MLA, so that they differ in grey too.
PLUGIN_MARKERS = "<pPX>"
DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.5, 1, 1.5)))
ON_TOP = 5
# Between markers that would cover each other, in points.
DODGE = 8.0

Styles = dict[str, dict[str, Any]]


def _looks(attentions: Iterable[str]) -> dict[str, tuple[str, int]]:
    """Each one's colour and the number of its marker. A plugin gives way only to one that comes before it."""
    names = (entry.name for entry in registered() if is_built_in(entry.variant))
    built_in = sorted(names, key=lambda name: (not is_reserved(name), name))
    looks = {name: (BUILT_IN[number % len(BUILT_IN)], number) for number, name in enumerate(built_in)}
    for name in (name for name in dict.fromkeys(attentions) if name not in built_in):
        first, taken = zlib.crc32(name.encode()), {colour for colour, _ in looks.values()}
        colours = [PLUGINS[(first + step) % len(PLUGINS)] for step in range(len(PLUGINS))]
        colour = next((colour for colour in colours if colour not in taken), colours[0])
        looks[name] = colour, MARKERS.index(PLUGIN_MARKERS[PLUGINS.index(colour)])
    return looks


def line_styles(
    attentions: Mapping[str, str], highlighted: Collection[str] = (), among: Iterable[str] = ()
) -> Styles:
    """matplotlib's arguments for each line, given its attention. Lines of one attention differ in dashes.

    Args:
        highlighted: The lines that are to stand out.
        among: All attentions of the study, so that each of its figures gives them the same colours.
    """
    looks, seen = _looks([*among, *attentions.values()]), Counter[str]()
    styles: Styles = {}
    for line, attention in attentions.items():
        (colour, marker), strong = looks[attention], line in highlighted
        styles[line] = {
            "color": colour,
            "linestyle": DASHES[seen[colour] % len(DASHES)],
            "linewidth": 2.6 if strong else 1.3,
            "marker": MARKERS[(marker + seen[colour]) % len(MARKERS)],
            "markersize": 7 if strong else 4.5,
            "markerfacecolor": "white" if seen[colour] % 2 else colour,
            "zorder": ON_TOP if strong else 2,
        }
        seen[colour] += 1
    return styles


def weight_of(style: Mapping[str, Any]) -> str:
    """Of the text that names this line."""
    return "bold" if style["zorder"] == ON_TOP else "normal"


def shade(axes: Axes, x: Any, low: Any, high: Any, colour: str) -> None:
    axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)


def dodged(axes: Axes, place: int, count: int) -> Transform:
    """Moves one of several lines a little to the side, so that their markers do not cover each other."""
    return offset_copy(
        axes.transData, axes.get_figure(root=True), DODGE * (place - (count - 1) / 2), 0, "points"
    )


def with_bars(axes: Axes, x: Any, spreads: Any, transform: Transform | None = None, **style: Any) -> None:
    """Draw the column `mean`, with a bar from `low` to `high`."""
    low, mean, high = (spreads[name].to_numpy(dtype=float) for name in ("low", "mean", "high"))
    # Drawn in place first, since only that sets the axes' limits.
    drawn = [axes.vlines(x, low, high, color=style["color"], linewidth=1), *axes.plot(x, mean, **style)]
    for artist in drawn if transform else ():
        artist.set_transform(transform)


def side_legend(axes: Axes, handles: list[Any] | None = None) -> None:
    """Put one legend to the right of all panels, by default for the lines of this one."""
    handles = handles or axes.get_legend_handles_labels()[0]
    legend = axes.figure.legend(handles=handles, frameon=False, fontsize=8, loc="outside right upper")
    _embolden(legend, handles)


def legend_below(axes: Axes) -> None:
    """For panels whose lines differ."""
    handles = axes.get_legend_handles_labels()[0]
    place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.2), "ncols": 2}
    _embolden(axes.legend(handles=handles, frameon=False, fontsize=8, **place), handles)


def _embolden(legend: Any, handles: list[Any]) -> None:
    for text, handle in zip(legend.get_texts(), handles, strict=True):
        text.set_fontweight(weight_of({"zorder": handle.get_zorder()}))


def log_axis(axes: Axes, values: Any) -> None:
    """Make the x axis logarithmic, with about eight ticks at most, all at powers of two."""
    axes.set_xscale("log")
    if min(values) >= 0.25:
        first, last = math.floor(math.log2(min(values))), math.ceil(math.log2(max(values)))
        ticks = [2.0**power for power in range(first, last + 1, (last - first) // 8 + 1)]
        axes.set_xticks(ticks, [f"{tick:,g}" if tick < 1e5 else f"{tick:,.0f}" for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
