"""`test` and `predict`."""

from collections.abc import Mapping
from typing import Any

from cli import kv_cache
from cli.printing import print_caveats, print_files, print_table
from datamodules.qa.scoring import METRICS
from lightning_modules.experiment import Experiment, Outcome, evaluate

# Counts of the summary and of its `data`, with what each means when it is not zero.
NOTES = {
    "repeats": "{:,} rows repeated a question and its golds, and were dropped.",
    "left_out_for_shots": "{:,} questions are shots or share their subject, and were left out.",
    "left_out_by_limit": "This is a sample: --data.limit left out {:,} questions.",
    "train_shortened": "{:,} training prompts were shortened to fit the context.",
    "train_skipped": "{:,} training questions were skipped: their answers do not fit the context.",
    "train_left_out": "{:,} training questions were left out for being related to scored ones.",
    "cut_off": "{:,} predictions ended at --model.max_new_tokens.",
}
# These are also counted in a fit, as `val_KEY` and as `SET/KEY`.
EMPTY_NOTES = {
    "empty": "Warning: {count:,.0f} predictions{of} are empty.",
    "unfinished_thoughts": "{count:,.0f} of them ended while the model was thinking. {remedy}",
}


def test_command(arguments: list[str]) -> None:
    _report(evaluate(Experiment(kv_cache.as_setting(arguments), "test")))


def predict_command(arguments: list[str]) -> None:
    _report(evaluate(Experiment(kv_cache.as_setting(arguments), "predict")))


def print_notes(summary: Mapping[str, Any]) -> None:
    counts = {**summary["data"], **summary}
    print_caveats(summary["caveats"])
    for key, note in NOTES.items():
        if counts.get(key):
            print(note.format(counts[key]))
    for key, count in summary.items():
        name, _, kind = key.rpartition("/")
        if (warning := EMPTY_NOTES.get(kind.removeprefix("val_"))) and count:
            remedy = "`test` can allow more tokens." if name else "Raise --model.max_new_tokens."
            print(warning.format(count=count, of=name and f" for {name}", remedy=remedy))


def _report(outcome: Outcome) -> None:
    if (summary := outcome.summary) is None:
        return
    print()
    if summary["scored"]:
        groups = {"{set} ({split})".format(**summary["data"]).removesuffix(" (all)"): summary}
        for key in ("type", "relation", "popularity"):
            groups |= {f"{key}: {name}": scores for name, scores in summary.get(f"by_{key}", {}).items()}
        names = [f"{name} (unofficial)" if name in summary["unofficial"] else name for name in METRICS]
        print_table(("", "n", *names, "answer_ppl"), (_row(name, scores) for name, scores in groups.items()))
        print("\nRanges are 95% intervals.")
    else:
        print(f"Predicted {summary['examples']:,} answers. This split has no golds, so it cannot be scored.")
    print_notes(summary)
    print_files(outcome.folder.path, ("summary.json", "predictions.jsonl"))


def _row(name: str, scores: Mapping[str, Any]) -> list[Any]:
    def share(key: str) -> str:
        low, high = scores[f"{key}_ci95"]
        return (
            ""
            if scores[key] is None
            else f"{scores[key]:.3f}" + ("" if low is None else f" ({low:.2f}-{high:.2f})")
        )

    perplexity = scores["answer_ppl"]
    return [name, scores["examples"], *map(share, METRICS), perplexity and f"{perplexity:,.1f}"]
