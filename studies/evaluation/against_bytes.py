"""Quality against the bytes that the cache holds, for any mixture of models and cache policies."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import pandas
import torch

from attention import require
from lightning_modules.experiment.publishing import publishing
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.records.caveats import footnote, other_tokens
from lightning_modules.reporting.figures import literal, new_figure, save_figure
from studies.evaluation.settings import NEEDLES, POSITION
from studies.evaluation.task import Row
from studies.page import Report, Section, Table, write_page
from studies.style import DASHES, MARKERS, side_legend, with_bars

FIGURE = "quality_against_bytes"
MOST_PANELS = 6
LABELS = {
    "loss_within": "perplexity",
    "loss_beyond": "perplexity beyond the training context",
    "log_probability": "the needle's log-probability",
    "accuracy": "needles found (share)",
}


def panels_of(scores: Iterable[Row]) -> pandas.DataFrame:
    """A row for each point. A panel has one metric on the same examples, at two sizes or more."""
    rows, first_metric = [], dict[str, str]()
    for one in scores:
        own = one["task"] in (POSITION, *NEEDLES)
        shown = own or first_metric.setdefault(one["task"], one["metric"]) == one["metric"]
        if not shown or one["value"] is None or one["caveats"].keys() & other_tokens("").keys():
            continue
        values = [one["value"], *(one["ci95"] or [math.nan] * 2)]
        mean, low, high = map(math.exp, values) if one["task"] == POSITION else values
        row = {key: one[key] for key in ("model", "kv_cache", "cache_bytes", "context", "task", "digest")}
        row["quantity"] = LABELS[one["metric"]] if own else one["metric"]
        rows.append(row | {"mean": mean, "low": low, "high": high})
    if not rows:
        return pandas.DataFrame()
    table = pandas.DataFrame(rows).drop_duplicates(["model", "kv_cache", "task", "quantity", "digest"])
    return table[table.groupby(["task", "quantity", "digest"])["cache_bytes"].transform("nunique") > 1]


def draw_against_bytes(numbers: pandas.DataFrame, folder: Path, caveats: str = "") -> Path:
    """A colour for each policy, and a marker for each model. A line joins the sizes of one policy."""
    panels = list(numbers.groupby(["task", "quantity", "digest"], sort=False))[:MOST_PANELS]
    figure, row = new_figure(min(len(panels), 3), (4.2, 3.6), rows=math.ceil(len(panels) / 3))
    # The argument that sets a policy's size makes no other line. Nor does a chunk that just goes with it.
    labels = numbers["kv_cache"].str.replace(r" chunk=\S+", "", regex=True)
    labels = labels if labels.nunique() == numbers["kv_cache"].nunique() else numbers["kv_cache"]
    names = labels.str.replace(r" (budget|bits)=\S+", "", regex=True)
    others = [name for name in dict.fromkeys(names) if name != "full"]
    colours = {"full": "black"} | {name: f"C{number}" for number, name in enumerate(others)}
    looks = dict(zip(dict.fromkeys(numbers["model"]), cycle(zip(MARKERS, cycle(DASHES)))))
    handles: dict[str, Any] = {}
    for axes, ((task, quantity, _), panel) in zip(row, panels, strict=False):
        for (model, name), part in panel.groupby(["model", names], sort=False):
            label = literal(f"{model}, {name}" if len(looks) > 1 else str(name))
            (marker, dashes), points = looks[model], part.sort_values("cache_bytes")
            style: dict[str, Any] = {
                "color": colours[name],
                "marker": marker,
                "linestyle": dashes,
                "label": label,
            }
            if task == POSITION:  # Passages differ far more than caches, and all points share them.
                points = points.assign(low=math.nan, high=math.nan)
            with_bars(axes, points["cache_bytes"] / 1e6, points, **style)
            handles[label] = axes.lines[-1]
        floor = task in NEEDLES and quantity == LABELS["accuracy"] and not panel["mean"].any()
        context = f"cache at {panel['context'].max():,} tokens (MB)"
        axes.set(xlabel=context, ylabel=literal(quantity), xlim=(0, None))
        axes.set_title(literal(task) + ", at the floor" * floor)
    for unused in row[len(panels) :]:
        unused.set_visible(False)
    side_legend(row[0], list(handles.values()))
    return save_figure(figure, numbers, folder / FIGURE, caveats)


def is_evaluation(folder: Path) -> bool:
    return {"scores", "results", "trained_context"} <= RunFolder(folder).summary_if_whole().keys()


def report_evaluations(folders: Sequence[Path], folder: Path) -> Report:
    """One figure and table from several folders of `evaluate`."""
    scores = [row for one in folders for row in RunFolder(one).read_summary()["scores"]]
    require(
        all("cache_bytes" in row for row in scores), "An evaluation has no cache_bytes. Repeat its command."
    )
    numbers = panels_of(scores)
    require(
        not numbers.empty,
        "No two of these scores are on the same examples with caches of different sizes. Evaluate the models "
        "with the same `tasks`, `text`, `context` and `limit`.",
    )
    caches = len(numbers.drop_duplicates(["model", "kv_cache"]))
    finding = (
        f"Quality against bytes held, for {caches} caches. Scores share a panel only on the same examples."
    )
    cells = [
        (one.model, one.kv_cache, f"{one.cache_bytes:,}", one.task, one.quantity, f"{one.mean:.4g}")
        for one in numbers.itertuples()
    ]
    table = Table(
        ("model", "cache", "bytes", "task", "quantity", "value"), [tuple(map(str, one)) for one in cells]
    )
    RunFolder(folder).require_unused_or("caches")
    with RunFolder(folder).lock(), publishing(folder) as draft:
        figure = draw_against_bytes(
            numbers, draft.path, footnote((row["model"], row["caveats"]) for row in scores)
        )
        sections = [Section("Quality against bytes", figures=[figure], tables=[table])]
        write_page(draft.path / "report.html", f"attnlab report: {folder.resolve().name}", finding, sections)
        draft.run.write_summary({"finding": finding, "caches": caches, "scores": scores}, torch.device("cpu"))
    return Report(finding, [replace(table, name="caches")], False, "")
