"""The summary's numbers as tables to read."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from studies.page import Table
from studies.pathways.effects import GROUPS
from studies.pathways.figures import NAMES, short_name

Entry = Mapping[str, Any]
Entries = Mapping[str, Entry]


def entries_of(models: Mapping[str, Entries]) -> dict[str, Entry]:
    """Each set's summary by its name, and the model's where there are several."""
    return {
        dataset if len(models) == 1 else f"{dataset}, {short_name(model, models)}": entry
        for model, datasets in models.items()
        for dataset, entry in datasets.items()
    }


def counts(entries: Entries) -> Table:
    def rows(entry: Entry) -> Iterable[Sequence[Any]]:
        left_out = [f"{why}: {n['right']} right, {n['wrong']} wrong" for why, n in entry["left_out"].items()]
        layers = ", ".join(map(str, entry.get("layers_by_fold", []))) or f"Left out: {entry['refused']}."
        sizes = (
            entry["examples"],
            entry["right"],
            entry["right_with_gold_in_question"],
            entry["right_with_gold_in_key"],
            entry["cut_off"],
        )
        yield *sizes, f"{entry['accuracy']:.3f}", "; ".join(left_out) or "none", layers

    columns = (
        "questions",
        "right",
        "of those, echoes",
        "gold in the key",
        "cut off",
        "accuracy",
        "samples left out",
        "layer of each fold",
    )
    return _table(entries, None, columns, rows)


def knockout(entries: Entries) -> Table:
    def rows(found: Entry) -> Iterable[Sequence[Any]]:
        for group in GROUPS:
            one = found[group]
            perplexity = (
                "{answer_ppl_clean:.2f} to {answer_ppl_knockout:.2f}".format(**one) if one["n"] else ""
            )
            null = _range((one["null_low"], one["null_high"]), ".1f")
            yield NAMES[group], *_effect(one), null, perplexity

    return _table(entries, "knockout", ("group", *_EFFECT, "shuffled null", "answer's perplexity"), rows)


def control(entries: Entries, name: str) -> Table:
    def rows(found: Entry) -> Iterable[Sequence[Any]]:
        for group in GROUPS:
            yield NAMES[group], *_effect(found[group]), found["left_out"] if group == "all" else ""
        yield "all samples, under the knockout", *_effect(found["knockout"]), ""

    return _table(entries, name, ("group", *_EFFECT, "questions that do not allow it"), rows)


def aucs(entries: Entries, key: str | None = None) -> Table:
    def rows(found: Entry) -> Iterable[Sequence[Any]]:
        first = next(iter(found["auc"].values()), 0)
        for number, (method, value) in enumerate(found["auc"].items()):
            gap = (
                f"{value - first:+.3f} ({_range(found['auc_difference_ci95'][method], '+.3f')})"
                if number
                else ""
            )
            within = found.get("auc_within_relations", {}).get(method)
            row = (method.replace("_", " "), f"{value:.3f} ({_range(found['auc_ci95'][method], '.3f')})", gap)
            yield (
                row
                if key
                else (*row, _number(within, ".3f"), _number(found["auc_without_echoes"][method], ".3f"))
            )

    columns = (
        "method",
        "AUC (95%)",
        f"minus the {'gate' if key else 'probe'}'s (paired 95%)",
        "within relations",
        "without echoes",
    )
    return _table(entries, key, columns[: 3 if key else 5], rows)


def boundary(entries: Entries) -> Table:
    def rows(found: Entry) -> Iterable[Sequence[Any]]:
        for group in GROUPS:
            one = found[group]
            yield (
                NAMES[group],
                one["n"],
                _number(one["accuracy"], ".3f"),
                _number(one["median_popularity"], ",.0f"),
            )

    return _table(entries, "boundary", ("group", "n", "accuracy", "median popularity"), rows)


def saliency(entries: Entries) -> Table:
    def rows(found: Entry) -> Iterable[Sequence[Any]]:
        medians = (_number(found[group]["median"], ".2g") for group in GROUPS[:2])
        yield *medians, f"{found['bic_gain_of_two']:.1f}", found["modes_of_two"]

    columns = ("median, Q-anchored", "median, A-anchored", "BIC gain of two Gaussians", "their modes")
    return _table(entries, "saliency", columns, rows)


def refusals(entries: Entries, *names: str) -> list[str]:
    return [
        f"{name.replace('_', ' ').capitalize()} was refused on {label}: {entry[name]['refused']}."
        for name in names
        for label, entry in entries.items()
        if "refused" in entry.get(name, {})
    ]


_EFFECT = ("n", "Delta P (95%)", "flips to wrong", "to right")


def _effect(found: Entry) -> tuple[Any, ...]:
    interval = _range((found["low"], found["high"]), ".1f")
    change = _number(found["delta_p"], ".1f") + (f" ({interval})" if interval else "")
    change += ", too few" * bool(found["n"] and found.get("too_small"))
    return found["n"], change, found["flips_to_wrong"], found["flips_to_right"]


def _table(
    entries: Entries,
    key: str | None,
    columns: Sequence[str],
    rows: Callable[[Entry], Iterable[Sequence[Any]]],
) -> Table:
    found = {label: entry.get(key, {}) if key else entry for label, entry in entries.items()}
    parts = {label: part for label, part in found.items() if part and not (key and "refused" in part)}
    cells = [
        [label if n == 0 else "", *map(str, row)]
        for label, part in parts.items()
        for n, row in enumerate(rows(part))
    ]
    return Table(("set", *columns), cells)


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _range(interval: Sequence[float | None], form: str) -> str:
    return "" if interval[0] is None else " to ".join(_number(end, form) for end in interval)
