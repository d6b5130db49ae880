"""The tables of a report, with their cells formatted."""

from collections.abc import Sequence
from decimal import ROUND_CEILING, Context
from typing import Any

from lightning_modules.experiment.state import DIVERGED, FAILED, STOPPED_EARLY, WAITING
from lightning_modules.migrations.sizes import ESTIMATED
from lightning_modules.records.record import (
    HELD_OUT,
    SEED,
    TOKENIZER,
    TOKENS,
    TRAINING_TEXT,
    Record,
    differing,
)
from studies.page import Table
from studies.report.compute import Ladder
from studies.report.outcome import ACCURACY, BITS, LOSS, PointResults
from studies.report.results import OTHER_TEXT, SweepResults
from studies.report.scores import Scores
from studies.report.trials import Trial
from studies.statistics import MOST_SEEDS, Interval
from studies.sweep.plan import spelled
from studies.verdicts import Difference

COMPARED = ("difference (95% interval)", "p (corrected)", "verdict")
DIGEST_LENGTH = 10
SOLVED = 0.95


def table_of(
    results: SweepResults, name: str, columns: Sequence[str], rows: Sequence[Sequence[str]]
) -> Table:
    """Without the columns that are empty in every row."""
    kept = [index for index in range(len(columns)) if any(row[index] for row in rows)]
    highlighted = [one.point.label for one in results.highlighted]
    return Table([columns[n] for n in kept], [[row[n] for n in kept] for row in rows], name, highlighted)


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _with_deviation(mean: float | None, deviation: float | None, form: str = ".4f") -> str:
    return _number(mean, form) + (f" \N{PLUS-MINUS SIGN} {deviation:{form}}" if deviation is not None else "")


def with_interval(value: float | None, interval: Interval | None, form: str) -> str:
    return _number(value, form) + (f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else "")


def _compared(gap: Difference | None, is_baseline: bool) -> list[str]:
    if gap is None:
        return ["", "", "baseline" if is_baseline else ""]
    p = "<0.001" if gap.p_holm is not None and gap.p_holm < 0.001 else _number(gap.p_holm, ".3f")
    return [with_interval(gap.mean, gap.interval, "+.4f"), p, verdict_of(gap)]


def verdict_of(gap: Difference) -> str:
    """A bound is rounded up, so that it stays true."""
    if not gap.bound:
        return gap.verdict + " 0" * (gap.bound == 0)
    return f"{gap.verdict} {Context(2, ROUND_CEILING).create_decimal(f'{gap.bound:.6g}'):f}"


def in_bytes(count: float) -> str:
    unit, size = next(one for one in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 0)) if count >= one[1])
    return f"{count / (size or 1):.3g} {unit}".replace("1e+03", "1,000")


def _factor(one: PointResults) -> str:
    return _number(one.point.lr_factor, "g") + (" (edge)" if one.point.lr_at_edge else "")


def results_table(results: SweepResults, name: str = "results") -> Table:
    recall = results.quantity == ACCURACY
    rows = []
    for one in results.points:
        gap, reference = results.comparisons.get(one), results.reference(one)
        *numbers, verdict = _compared(gap, one is reference)
        if gap and not recall and not results.baseline.startswith(reference.point.label):
            verdict += f" (against {reference.point.label})"
        notes = [verdict, "" if results.same_text(one) else OTHER_TEXT]
        unpaired = (
            one.summaries and reference.summaries and not one.summaries.keys() & reference.summaries.keys()
        )
        notes += ["no seed in common" if unpaired else "", *one.caveats]
        counted = (STOPPED_EARLY, DIVERGED, FAILED)
        notes += [f"{one.count(state)} {state.replace('_', ' ')}" for state in counted if one.count(state)]
        notes += [f"{one.on_plateau} on the plateau: train longer"] * bool(one.on_plateau)
        done, main = len(one.summaries), (ACCURACY if recall else LOSS).key
        rows.append(
            [
                one.point.label,
                str(done) if done == len(one.states) else f"{done} of {len(one.states)}",
                _factor(one),
                _with_deviation(one.mean(main), one.deviation(main)),
                "" if recall else _number(one.mean("val_ppl"), ",.2f"),
                _with_deviation(
                    one.mean(BITS.key), one.deviation(BITS.key) if results.quantity == BITS else None
                ),
                *numbers,
                ", ".join(filter(None, notes)),
            ]
        )
    main = ("accuracy" if recall else "loss (nats)") + " \N{PLUS-MINUS SIGN} s.d."
    columns = ("point", "seeds", "rate factor", main, "perplexity", "bits/byte", *COMPARED)
    return table_of(results, name, columns, rows)


def rivals_table(results: SweepResults, name: str = "rivals") -> Table:
    """Empty unless a point has been tested against more than its baseline."""
    rows = [
        [one.point.label, rival.point.label, str(len(gap.values)), *_compared(gap, False)]
        for (one, rival), gap in results.tests.items()
        if gap.comparison.leads and len(results.tests) > len(results.comparisons)
    ]
    return table_of(results, name, ("point", "against", "seeds", *COMPARED), rows)


def seeds_table(results: SweepResults) -> Table:
    """A recall run learns the lookup or does not, so a mean over the seeds can describe none of them."""
    sizes, rows = sorted({pairs for one in results.finished for pairs in one.recalls}), []
    for one in results.finished:
        each = [" ".join(f"{value:.2f}" for value in one.recalls.get(pairs, {}).values()) for pairs in sizes]
        solved = sum(all(by[seed] >= SOLVED for by in one.recalls.values()) for seed in one.summaries)
        rows.append([one.point.label, *each, f"{solved} of {len(one.summaries)}"])
    columns = ("point", *(f"{pairs} pairs, each seed" for pairs in sizes), f"seeds at {SOLVED} or above")
    return table_of(results, "recall_seeds", columns, rows)


def power_table(results: SweepResults) -> Table:
    rows = [
        [
            one.point.label,
            rival.point.label,
            f"{gap.mean:+.4f}",
            f"{gap.detectable:.4f}",
            str(gap.seeds_needed or f"over {MOST_SEEDS:,}"),
        ]
        for (one, rival), gap in results.tests.items()
        if gap.detectable is not None and gap.comparison.leads
    ]
    columns = (
        "point",
        "against",
        "observed difference",
        "smallest that these seeds show",
        "seeds for the observed one",
    )
    return table_of(results, "power", columns, rows)


def problem_rows(results: SweepResults, trials: Sequence[Trial], prefix: str = "") -> list[Sequence[str]]:
    """The runs that have no result or a damaged file, and why."""
    rows = []
    for one in results.points:
        label, own = prefix + one.point.label, [trial for trial in trials if trial.of is one]
        for seed, state in one.states.items():
            cause = results.logs[one.point.runs[seed]] if state.has_result else state.reason
            if isinstance(cause, str) and cause:
                rows.append((label, str(seed), state.name, cause))
        for trial in own if not results.plan.is_ready(one.point) else ():
            if not trial.state.has_result and trial.state.name != WAITING:
                rows.append((label, f"tuning at {trial.factor:g}", trial.state.name, trial.state.reason))
    return list(rows)


def rates_table(results: SweepResults, trials: Sequence[Trial]) -> Table:
    factors = sorted({trial.factor for trial in trials})
    cells = {(trial.of, trial.factor): _number(trial.value, ".4f") or trial.state.name for trial in trials}
    rows = [
        [one.point.label, *(cells.get((one, factor), "") for factor in factors), _factor(one)]
        for one in results.points
    ]
    return table_of(
        results, "learning_rates", ("point", *(f"x {factor:g}" for factor in factors), "chosen"), rows
    )


def scores_table(results: SweepResults, scores: Scores) -> Table:
    rows = []
    entries = {one: scores.summary(one, results.reference(one)) for one in results.points}
    for name, points in scores.values.items():
        for one in points:
            entry, is_baseline = entries[one][name], one is results.reference(one)
            better = {True: "higher", False: "lower", None: ""}[entry["higher_is_better"]]
            *numbers, verdict = _compared(scores.tests[name].get((one, results.reference(one))), is_baseline)
            mean = _with_deviation(entry["mean"], entry["std"], ",.4f")
            notes = ", ".join([verdict or "not paired", *entry["caveats"]])
            rows.append([one.point.label, name, better, str(entry["n"]), mean, *numbers, notes])
    columns = ("point", "score", "better is", "seeds", "mean \N{PLUS-MINUS SIGN} s.d.", *COMPARED)
    return table_of(results, "scores", columns, rows)


def compute_table(results: SweepResults, ladders: Sequence[Ladder]) -> Table:
    rows = [
        [
            ladder.label,
            str(len(ladder.points)),
            *(
                with_interval(law.exponent, law.exponent_ci95, ".4f") if law else ""
                for law in (ladder.size_law, ladder.compute_law)
            ),
            with_interval(ladder.multiplier, ladder.multiplier_ci95, ".3g")
            + (" (unbounded)" if ladder.multiplier and not ladder.multiplier_ci95 else ""),
        ]
        for ladder in ladders
    ]
    budgets = {one.point.tokens for ladder in ladders for one in ladder.points}
    columns = (
        "arm",
        "sizes",
        "exponent in parameters",
        "exponent in FLOPs",
        f"compute multiplier{' at one token budget' * (len(budgets) == 1)} (95% interval)",
    )
    return table_of(results, "compute", columns, rows)


def cost_table(results: SweepResults) -> Table:
    keys = ("ffn_width", "params_non_embedding", "params_lookup", "cache_values_per_token", "state_values")
    rows = [
        [
            one.point.label,
            *(f"{one.point.sizes[key]:,}" for key in keys),
            f"{one.cache_bytes:,}" + " (estimate)" * (ESTIMATED in one.point.sizes),
            f"{one.point.sizes['causal_flops_per_token']:.2e}",
            _number(one.mean("tokens_per_second"), ",.0f"),
        ]
        for one in results.points
    ]
    sizes = ("ffn width", "non-embedding parameters", "embedding parameters", "cached values/token")
    held = ("state values", f"cache bytes at {results.context}")
    return table_of(results, "cost", ("point", *sizes, *held, "FLOPs/token", "tokens/s in its runs"), rows)


def different_settings(results: SweepResults) -> dict[str, dict[str, Any]]:
    """For each fact that is not the same in the records of all finished points, each point's value."""
    records = {one.point.label: next(iter(one.records.values())) for one in results.points if one.records}
    keys = [key for key in differing(list(records.values())) if key != SEED]
    if {TRAINING_TEXT, HELD_OUT, TOKENIZER} & set(keys):  # These say why the tokens differ.
        keys = [key for key in keys if key != TOKENS]

    def shown(record: Record, key: str) -> Any:
        value = record.facts[key]
        return value if key in record.settings or " " in value else value[:DIGEST_LENGTH]

    return {
        key: {label: shown(one, key) for label, one in records.items() if one.facts.get(key) is not None}
        for key in keys
    }


def settings_table(results: SweepResults, settings: dict[str, dict[str, Any]]) -> Table:
    def cell(label: str) -> str:
        own = {
            key.removesuffix(".name"): values[label] for key, values in settings.items() if label in values
        }
        return ", ".join(f"{key}={spelled(value)}" for key, value in own.items())

    rows = [[one.point.label, cell(one.point.label)] for one in results.points if settings and one.summaries]
    return table_of(results, "settings", ("point", "its values of the settings that differ"), rows)
