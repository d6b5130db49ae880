"""Measures models or a whole sweep, and fills a run folder."""

import itertools
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas
import torch
from torch import Tensor

from attention import ConfigError, require
from datamodules import Batch, Corpus, DataError
from datamodules.progress import progress, say
from decoder import Decoder
from decoder.analysis.editing import without_logits
from decoder.check.gate import ONE_PASS
from decoder.description import skeleton
from lightning_modules.experiment.publishing import publishing
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.models import StoredModel, open_model
from lightning_modules.records.caveats import UNCHECKED, footnote
from lightning_modules.reporting.figures import write_csv
from lightning_modules.settings.run_text import held_out_corpus
from studies.diversity.figures import draw_effective_rank, draw_similarity
from studies.diversity.measure import activation_grams, diversity_of, weight_grams
from studies.sweep.plan import PLAN_FILE, Plan

MAX_CONTEXT = 512
KINDS = ("uncentered", "centered", "centered_trace")


@dataclass(frozen=True)
class _Target:
    """A model to measure. The seeds of one sweep point share a group, which is one line in the figures."""

    reference: str
    name: str
    group: str


def measure_models(
    references: Sequence[str],
    folder: Path,
    text: str | None = None,
    tokens: int = 4096,
    device: str = "cpu",
    skip_check: bool = False,
) -> dict[str, Any]:
    """Write `diversity.csv` and its figures, and return the summary.

    Args:
        references: Run folders, checkpoints, Hugging Face models, or folders of sweeps.
        text: The text to record activations on. By default it is the first model's validation text, if
            that is a run whose text can be found, and otherwise Python's standard library.
        tokens: How many tokens of that text to use.
        skip_check: Go on without checking plugins, and mark the summary.
    """
    require(tokens > 1, f"`tokens` must be at least 2, not {tokens}.")
    targets = [target for reference in dict.fromkeys(references) for target in _targets(reference)]
    require(targets, "No run of the sweep has finished and kept its checkpoint.")
    run = RunFolder(folder)
    run.require_unused_or("models")
    models = [open_model(target.reference) for target in targets]
    found = {
        one.name: model.check((*ONE_PASS, "forms"), skip_check)
        for one, model in zip(targets, models, strict=True)
    }
    recurrent = {
        target.name: _recurrent_layers(target, model) for target, model in zip(targets, models, strict=True)
    }
    require(
        any(
            len(layers) < model.architecture.shape.layers
            for layers, model in zip(recurrent.values(), models, strict=True)
        ),
        "Head diversity compares the heads' logits, and every layer here is recurrent.",
    )
    read, corpus = _text(text, tokens, targets[0].name, models[0])
    rows: list[dict[str, Any]] = []
    similarities: dict[str, dict[int, Tensor]] = {}
    with run.lock(), publishing(folder) as draft:
        for target, model in progress(
            "Measuring heads", list(zip(targets, models, strict=True)), unit="model"
        ):
            batches = _batches(model, corpus, tokens)
            trained = _grams(model.load(device), batches)
            untrained = _grams(Decoder(model.architecture, model.seed).to(device).eval(), batches)
            for (source, layer), gram in trained.items():
                now, before = diversity_of(gram), diversity_of(untrained[source, layer])
                row = {"model": target.name, "layer": layer, "source": source}
                row |= {kind: getattr(now, kind) for kind in KINDS}
                row |= {f"untrained_{kind}": getattr(before, kind) for kind in KINDS} | {"heads": len(gram)}
                row |= {"group": target.group, "attention": model.architecture.attention.name}
                rows.append(row | {"caveats": " ".join(found[target.name].values())})
                if source == "activations":
                    similarities.setdefault(target.group, {}).setdefault(layer, now.similarity)
        table = pandas.DataFrame(rows).astype({"centered": float, "untrained_centered": float})
        write_csv(table, draft.path / "diversity.csv")
        columns = ["heads", *KINDS, "untrained_uncentered", "untrained_centered"]
        means = table.groupby(["model", "source"], sort=False)[columns].mean().reset_index()
        inputs = {
            "paths": [target.reference for target in targets],
            "text": read,
            "tokens": tokens,
            "check_skipped": any(UNCHECKED in one for one in found.values()),
            "caveats": {name: one for name, one in found.items() if one},
            "recurrent_layers": {name: layers for name, layers in recurrent.items() if layers},
        }
        summary = draft.run.write_summary({"models": means.to_dict("records")} | inputs, torch.device(device))
        with draft.drawing("The diversity figures"):
            caveats = footnote((one.group, found[one.name]) for one in targets)
            draw_effective_rank(table, draft.path, caveats)
            draw_similarity(similarities, draft.path, caveats)
        return summary


def _targets(reference: str) -> Iterator[_Target]:
    folder = Path(reference).expanduser()
    if not (folder / PLAN_FILE).is_file():
        yield _Target(reference, reference, reference)
        return
    for point, run in Plan.load(folder).finished_runs(folder):
        seeds = {folder / name: seed for seed, name in point.runs.items()}
        if run.checkpoint.exists():
            yield _Target(str(run.path), f"{point.label} seed={seeds[run.path]}", point.label)


def _recurrent_layers(target: _Target, model: StoredModel) -> list[int]:
    decoder = skeleton(model.architecture)
    if layers := decoder.recurrent_layers:
        say(f"{target.name}: head diversity needs logits, and {without_logits(decoder, layers)}.")
    return layers


def _text(text: str | None, tokens: int, name: str, first: StoredModel) -> tuple[str, Corpus]:
    """Its name, and the text with the first model's tokenizer."""
    try:
        if not text and (own := held_out_corpus(first)):
            return f"the held-out text of {name}", own
    except (ConfigError, DataError) as error:
        say(f"Measuring on the standard library, since the run's own text cannot be read: {error}")
    corpus = Corpus(validation=text, validation_bytes=16 * tokens if text else None)
    corpus.use_tokenizer(first.tokenizer)
    corpus.setup("validate")
    return text or "the standard library", corpus


def _batches(model: StoredModel, text: Corpus, tokens: int) -> list[Batch]:
    corpus = copy(text.validation_with(model.tokenizer))
    corpus.context, corpus.batch_size = (context := min(model.context, MAX_CONTEXT, tokens)), 1
    batches = list(itertools.islice(corpus.val_dataloader(), tokens // context))
    for batch in batches if not model.document_mask else ():
        batch["positions"] = torch.arange(context)[None]
    return batches


def _grams(decoder: Decoder, batches: list[Batch]) -> dict[tuple[str, int], Tensor]:
    sources = {"weights": weight_grams(decoder), "activations": activation_grams(decoder, batches)}
    return {(source, layer): gram for source, grams in sources.items() for layer, gram in grams.items()}
