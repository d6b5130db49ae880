"""The study's `report.html`, which sets each result beside what could explain it away."""

from collections.abc import Mapping
from pathlib import Path

import pandas

from studies.page import Section, write_page
from studies.pathways.probing.effects import ALL, Q_ANCHORED
from studies.pathways.report import tables
from studies.pathways.report.figures import CONTROLS, Painter
from studies.pathways.report.tables import Entries
from studies.pathways.settings import Settings

SITES = {"ffn": "feed-forward output", "attention": "attention output", "residual": "residual stream"}
TOKENS = {
    "answer": "last exact answer token",
    "final": "answer's final token",
    "before": "token before the answer",
}
KNOCKOUTS = {"mask": "masked before the softmax", "zero": "zeroed after the softmax, which leaks"}
TITLES = CONTROLS | {
    "saliency": "saliency",
    "boundary": "knowledge boundary",
    "self_awareness": "self-awareness",
}
EXPLANATIONS = {
    "random": (
        "As many other tokens of the question are blocked. Those are mostly function words and "
        "punctuation, so a gap shows that content words matter, and no more. Short questions have too few, "
        "so the knockout is shown on the same samples."
    ),
    "patching": (
        "The exact question tokens are replaced by another sample's. The groups are the knockout's, and a "
        "sample near the threshold flips under any change, so some gap between them is to be expected."
    ),
    "answer_only": (
        "The question is dropped, and the template, the answer and the probe stay. The groups are the "
        "knockout's."
    ),
    "saliency": (
        "|A dL/dA| from the exact question tokens to the answer, with L the probe's loss. It is also large "
        "wherever the probe is wrong, which can make two modes by itself."
    ),
    "boundary": "Accuracy and the subject's popularity by group.",
    "self_awareness": (
        "A gate predicts the group from clean activations. Nearness to the probe's threshold predicts a "
        "flip too, without any knowledge of pathways."
    ),
}


def write_report(
    folder: Path,
    models: Mapping[str, Entries],
    numbers: Mapping[str, pandas.DataFrame],
    samples: pandas.DataFrame,
    settings: Settings,
) -> tuple[str, list[Path]]:
    """Returns the finding and the figures."""
    entries = tables.entries_of(models)
    sections = [Section("Samples and method", _method(settings), tables=[tables.counts(entries)])]
    if len(numbers["delta_p"]):
        painter = Painter(folder, list(samples["dataset"].unique()), settings.min_group)
        sections[:0] = _main_sections(painter, models, numbers)
        for name in filter(settings.wants, EXPLANATIONS):
            sections.append(_experiment(name, painter, entries, numbers["controls"], samples))
    said = (f"{label}: {one}" for label, entry in entries.items() for one in entry["caveats"].values())
    finding = " ".join([_finding(entries), *said])
    write_page(folder / "report.html", f"attnlab pathways: {', '.join(models)}", finding, sections)
    return finding, [figure for section in sections for figure in section.figures]


def _finding(entries: Entries) -> str:
    found = [entry["knockout"] for entry in entries.values() if "knockout" in entry]
    left_out = [label for label, entry in entries.items() if "refused" in entry]
    if not found:
        return "No set has enough right and wrong answers for a probe."

    def span(values: list[float], form: str) -> str:
        return " to ".join(dict.fromkeys(format(value, form) for value in (min(values), max(values))))

    flipped = [one[Q_ANCHORED] for one in found]
    known = [one for one in flipped if not one["too_small"] and one["null_low"] is not None]
    outside = sum(not one["null_low"] <= one["delta_p"] <= one["null_high"] for one in known)
    shares = span([one[Q_ANCHORED]["n"] / one[ALL]["n"] for one in found], ".0%")
    changes = span([one[ALL]["delta_p"] for one in found], ".1f")
    null = f"the flipped group's change lies outside the shuffled null on {outside} of {len(known)} sets"
    caveats = [f"{label} left out for too few samples" for label in left_out]
    caveats += [f"{len(found) - len(known)} with too few flips to average"] * (0 < len(known) < len(found))
    return (
        f"Blocking the exact question tokens flips the probe on {shares} of the samples, and moves it by "
        f"{changes} points over all of them; {null if known else 'too few flip to average'}"
        + (f" ({'; '.join(caveats)})." if caveats else ".")
    )


def _main_sections(
    painter: Painter, models: Mapping[str, Entries], numbers: Mapping[str, pandas.DataFrame]
) -> list[Section]:
    entries = tables.entries_of(models)
    baselines = {
        (model, dataset): entry["auc"]["relation_only"]
        for model, datasets in models.items()
        for dataset, entry in datasets.items()
        if "relation_only" in entry["auc"]
    }
    return [
        Section(
            "Knockout",
            [
                "Delta P is the change in the probe's probability of its clean prediction when no later "
                "token may attend to the exact question tokens, up to the probe's layer. A sample is "
                "Q-anchored at a layer if the prediction flips there. Bands are 95% intervals of the mean.",
                "The table is at the layers chosen on validation folds. The perplexity is a geometric mean "
                "over the answers, clean and with all layers blocked.",
            ],
            [painter.delta_p(numbers["delta_p"])],
            [tables.knockout(entries)],
        ),
        Section(
            "What noise would give",
            [
                "Splitting by flip and then averaging the change is partly circular: any noise opens a gap "
                "between the groups. The grey bands shuffle the changes of the logit across the samples. A "
                "line outside its band shows only that the change depends on the clean logit. That neither "
                "proves nor refutes two pathways. The dotted line, over all samples, needs no split."
            ],
            [painter.null(numbers["delta_p"])],
        ),
        Section(
            "Detecting wrong answers",
            [
                "A probe can score well by recognising the kind of question. The relation alone (for "
                "HotpotQA, the type) shows how far that goes, and the AUC within relations what is left. "
                "The intervals resample the samples, with the fitted probes fixed.",
                *tables.refusals(entries, "mixture", "reweighting"),
            ],
            [painter.probes(numbers["probes"], baselines)],
            [tables.aucs(entries)],
        ),
    ]


def _experiment(
    name: str, painter: Painter, entries: Entries, controls: pandas.DataFrame, samples: pandas.DataFrame
) -> Section:
    table = tables.experiment(entries, name)
    figures = []
    if table.rows and name in CONTROLS:
        figures = [painter.control(controls, name)]
    elif table.rows and name == "saliency":
        figures = [painter.saliency(samples)]
    text = [EXPLANATIONS[name], *tables.refusals(entries, name)]
    return Section(TITLES[name].capitalize(), text, figures, [table] if table.rows else [])


def _method(settings: Settings) -> list[str]:
    return [
        f"Answers are greedy, cut off at {settings.max_new_tokens} tokens, and right if they contain a gold "
        "answer as whole words. An echo is a sample whose question already contains a gold answer. The exact "
        "answer is the answer's main entity, which a rule picks without seeing the gold answers.",
        f"Logistic probes read the {SITES[settings.site]} at the {TOKENS[settings.token]}"
        f"{', with both classes weighed alike' * settings.balanced}. "
        f"Each of {settings.folds} folds is scored by probes whose weights, layer, regularisation and "
        "calibration come from the other folds, and a subject or a question never spans two. Blocked edges "
        f"are {KNOCKOUTS[settings.knockout]}.",
        "The study follows the method of Luo et al., arXiv 2601.07422.",
    ]
