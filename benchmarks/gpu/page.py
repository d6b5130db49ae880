"""A stage's rows as a section of the report's page."""

from collections.abc import Callable
from typing import Any

from benchmarks.gpu.stage import Row
from studies.page import Section, Table

INTRODUCTIONS = {
    "environment": "The machine, its packages, and whether xformers passes its start-up self-test.",
    "tests": "The tests marked gpu. Those that passed are listed in report.json only.",
    "fit": "A run in bf16-mixed on the standard library's source. It must beat the best model that ignores "
    "context, end alike when interrupted and resumed, and generate.",
    "training": "Optimizer steps on random tokens, with four documents a row unless a row says otherwise. "
    "MFU counts attention over the whole context, so work that a mask saves raises it. "
    "Waits are the host's synchronisations with the device in one micro-batch and the update.",
    "decoding": "Prefill, then greedy steps, with weights in bf16. A compiled step is one CUDA graph. "
    "Waits are those of one step.",
    "profile": "The operators that take the most of the device's time in one compiled optimizer step.",
    "kernels": "The kernels that auto takes for each of these attentions, at the sizes of scale/124m.",
    "values": "The real kernels of xformers and fla-core in Triton's interpreter, in bf16, against the "
    "references.",
    "builds": "The same kernels built for an H100, in their first configuration. It has 232 kB of shared "
    "memory.",
    "lowering": "One training block of scale/124m on 16 x 2,048 tokens, forward and backward, as Inductor "
    "writes it for an H100. Launches and bytes are those of its own kernels, which are also built.",
}


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f}"


# The keys that the page shows: their headings, and how their values are written.
COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "name": ("", str),
    "status": ("status", str),
    "found": ("found", str),
    "tokens_per_second": ("tokens/s", "{:,.0f}".format),
    "mfu": ("MFU", "{:.1%}".format),
    "peak_bytes": ("peak MB", _megabytes),
    "prefill_tokens_per_second": ("prefill tokens/s", "{:,.0f}".format),
    "decode_tokens_per_second": ("decode tokens/s", "{:,.0f}".format),
    "cache_bytes": ("cache MB", _megabytes),
    "decode_peak_bytes": ("peak MB", _megabytes),
    "waits": ("waits", str),
    "shape": ("shape", str),
    "calls": ("calls", "{:,}".format),
    "milliseconds": ("ms", "{:,.1f}".format),
    "share": ("share", "{:.1%}".format),
    "shared_bytes": ("most shared kB", lambda size: f"{size / 1e3:.0f}"),
    "graphs": ("graphs", str),
    "launches": ("launches", str),
    "products": ("products", str),
    "pointwise_bytes": ("pointwise MB", _megabytes),
    "error": ("error", lambda text: text[:400]),
}


def section(stage: str, rows: list[Row], output: str) -> Section:
    shown = [row for row in rows if stage != "tests" or row["status"] != "passed"]
    tables = [_table(shown)] if shown else []
    if output.strip():
        tables.append(Table(["The end of the log"], [[line] for line in output.strip().splitlines()[-12:]]))
    return Section(stage.capitalize(), [INTRODUCTIONS[stage]], tables=tables)


def _table(rows: list[Row]) -> Table:
    columns = {key: column for key, column in COLUMNS.items() if any(key in row for row in rows)}
    return Table(
        [heading for heading, _ in columns.values()],
        [
            ["" if row.get(key) is None else show(row[key]) for key, (_, show) in columns.items()]
            for row in rows
        ],
    )
