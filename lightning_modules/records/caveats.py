"""What a reader must know to trust a number. Each caveat is stored and shown wherever its number is."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from datamodules.corpus.datamodule import NOTABLE_OVERLAP

Caveats = dict[str, str]
"""A sentence for each, by one of the names below."""

UNCHECKED, CHANGED_CODE, UNFINISHED = "unchecked plugin", "changed code", "unfinished run"
OVERLAP, LOSSY, WITHOUT_CLASS = "overlap", "lossy tokenizer", "without its class"
TRAINED_ON, CUT, OTHER_TOKENS = "trained-on questions left out", "prompts cut", "other tokenizer"


def unchecked(skipped: object = True) -> Caveats:
    return {UNCHECKED: "This rests on a plugin that --skip_check left unchecked."} if skipped else {}


def changed_code(name: str) -> Caveats:
    return {CHANGED_CODE: f"The weights were trained with other code for {name}."}


def without_class(name: str | None) -> Caveats:
    sentence = (
        f"The model was trained as a {name}, which builds or runs it in its own way, and did not run here."
    )
    return {WITHOUT_CLASS: sentence} if name else {}


def unfinished(step: int, planned: int) -> Caveats:
    sentence = f"This rests on weights from step {step} of a run of {planned}."
    return {UNFINISHED: sentence} if step < planned else {}


def overlap(share: float | None) -> Caveats:
    sentence = (
        f"{share or 0:.0%} of the validation text also occurs in the training text, so its loss is too low."
    )
    return {OVERLAP: sentence} if (share or 0) >= NOTABLE_OVERLAP else {}


def lossy(share: float | None) -> Caveats:
    sentence = f"The tokenizer loses {share or 0:.1%} of the text, so there are no bits per byte."
    return {LOSSY: sentence} if share else {}


def other_tokens(first: str) -> Caveats:
    return {OTHER_TOKENS: f"It counts for each token, and so does not compare with that of {first}."}


def trained_on(count: float | None, of: str = "") -> Caveats:
    sentence = (
        f"{count or 0:,.0f} questions{of and f' of {of}'} were trained on, and are left out of the scores."
    )
    return {TRAINED_ON: sentence} if count else {}


def cut(count: float | None, of: str = "") -> Caveats:
    sentence = f"{count or 0:,.0f} prompts{of and f' of {of}'} were shortened to fit the context."
    return {CUT: sentence} if count else {}


def of_results(summary: Mapping[str, Any]) -> Caveats:
    """Those that follow from the counts in the summary of a `fit` or an evaluation."""
    data = summary.get("data", {})
    found = unchecked(summary.get("check_skipped")) | overlap(data.get("validation_overlap"))
    found |= lossy(data.get("lost_share"))
    for key, count in {"shortened": data.get("shortened"), **summary}.items():
        name, _, kind = key.rpartition("/")
        if make := {"trained_on": trained_on, "shortened": cut}.get(kind.removeprefix("val_")):
            found |= {one: f"{found.get(one, '')} {said}".strip() for one, said in make(count, name).items()}
    return found


def footnote(found: Iterable[tuple[str, Caveats]]) -> str:
    """For a figure, from the caveats of each of its lines: "Overlap: a, b." """
    lines = defaultdict[str, dict[str, None]](dict)
    for line, caveats in found:
        for kind in caveats:
            lines[kind][line] = None
    return " ".join(f"{kind.capitalize()}: {', '.join(names)}." for kind, names in lines.items())
