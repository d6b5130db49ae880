"""A model that was trained on a corpus keeps that corpus and its split, unless other text is named."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from attention import require
from datamodules import Corpus, DataError
from datamodules.corpus.held_out import holds_documents
from datamodules.io.secrets import conceal
from lightning_modules.models import StoredModel
from lightning_modules.records.history import History
from lightning_modules.settings.assignments import Assignment, last_values, stored_assignments
from lightning_modules.settings.plain import as_list
from lightning_modules.settings.values import TEXT, typed

# The run's copy of its validation text.
KEPT_FILE = "validation_text.jsonl"
# The arguments of `Corpus` that say what is read, and what is held out of it.
READING = ("column", "encoding", "documents", "subset", "split", "revision", "token_limit", "weights")
SPLIT = ("validation", "validation_split", "holdout", "validation_bytes")
READS_THE_COPY = {"column": "text", "documents": "auto", "validation_split": None, "validation_bytes": None}


def with_run_text(
    given: list[Assignment], model: StoredModel, reference: str, scoring: bool
) -> tuple[list[Assignment], bool]:
    """With the run's text under what was given, and whether that must give the run's own held-out text."""
    stored, last = _corpus_settings(model), last_values(given)
    if not stored or last.get("data.class_path") not in (None, "Corpus", Corpus):
        return given, False
    sources = [one for one in given if one.key == "data.source"]
    same = not sources or _is_the_source(typed(sources[-1], TEXT), model, last.get("data.cache_dir"))
    holds_out = not (last.get("data.validation") or last.get("data.validation_split"))
    taken: dict[str, Any] = {} if sources else {"source": stored.get("source")}
    if same:
        taken |= {key: stored[key] for key in ("context", *READING, *SPLIT, "scored_bytes") if key in stored}
    if not (same and holds_out):
        taken |= dict.fromkeys(("validation", "validation_split", "validation_bytes", "scored_bytes"))
        taken |= {} if same else {"weights": None}
    # Text of unknown content may be the run's under another name, and is then split as it was.
    unknown = scoring and not (model.history.held_out and model.history.held_out.source)
    if holds_out and (same or (unknown and not stored.get("validation"))):
        taken["validation_bytes"], given = stored.get("validation_bytes"), _as_a_part(given)
    own = same and not any(f"data.{key}" in last for key in (*READING, *SPLIT) if key != "validation_bytes")
    if scoring and same and holds_out and "data.holdout" not in last and (copy := kept_text(model)):
        reading = {"data": READS_THE_COPY | {"validation": str(copy)}}
        given, own = given + stored_assignments(reading, reference), True
    return stored_assignments({"data": taken}, reference) + given, own


def kept_text(model: StoredModel) -> Path | None:
    """The run's copy, if it is whole. One that gives other tokens serves only once the original is gone."""
    held_out, stored = model.history.held_out, model.config.get("data", {})
    if not (model.folder and held_out and held_out.kept) or stored.get("tuning_split"):
        return None
    names = as_list(stored.get("validation") or stored.get("source"))
    wanted = held_out.exact or not all(Path(name).expanduser().exists() for name in names)
    return (
        model.folder / KEPT_FILE
        if wanted and holds_documents(model.folder / KEPT_FILE, held_out.kept)
        else None
    )


def stored_corpus(model: StoredModel) -> Corpus | None:
    """That of the model's run, with its tokenizer. None if it was no run on a corpus."""
    if not (stored := _corpus_settings(model)):
        return None
    keys = ("source", "context", *READING, *SPLIT, "scored_bytes")
    corpus = Corpus(**{key: stored[key] for key in keys if key in stored})
    corpus.use_tokenizer(model.tokenizer)
    return corpus


def held_out_corpus(model: StoredModel) -> Corpus | None:
    """The validation text of the model's run, set up."""
    data = model.config.get("data", {})
    corpus: Corpus | None
    if copy := kept_text(model):
        corpus = Corpus(validation=str(copy), scored_bytes=data.get("scored_bytes"))
        corpus.use_tokenizer(model.tokenizer)
    elif (corpus := stored_corpus(model)) is None:
        return None
    corpus.setup("validate")
    if not data.get("tuning_split"):
        require_own_text(model.history, corpus)
    return corpus


def require_own_text(history: History, corpus: Corpus) -> None:
    held_out = history.held_out
    # Without the training side, a fingerprint cannot tell.
    can_tell = held_out and (held_out.text or corpus.prepared.train)
    require(
        not held_out or not can_tell or held_out.is_that_of(corpus),
        f"{', '.join(corpus.validation or corpus.source) or 'The standard library'} has changed since the "
        "model was trained, so it no longer gives the model's held-out text. Restore it, or name "
        "validation text that the model has not seen.",
    )


def _corpus_settings(model: StoredModel) -> dict[str, Any]:
    stored = model.config.get("data", {})
    return {} if "class_path" in stored else dict(stored)


def _is_the_source(names: Any, model: StoredModel, cache_dir: str | None) -> bool:
    """By its content, where the checkpoint knows that or the run's own files are still there."""
    stored, held_out = model.config["data"].get("source"), model.history.held_out
    known = held_out and held_out.source
    if not known and as_list(conceal(names)) == as_list(stored):
        return True
    with suppress(DataError):
        ours = Corpus(names, cache_dir=cache_dir and str(cache_dir)).source_digest()
        is_local = all(Path(name).expanduser().exists() for name in as_list(stored))
        return ours == (known or (is_local and Corpus(stored, cache_dir=cache_dir).source_digest()))
    return as_list(conceal(names)) == as_list(stored)


def _as_a_part(given: list[Assignment]) -> list[Assignment]:
    """Another `validation_bytes` would hold out other text, so it picks a part of the run's own instead.

    A config that also has `scored_bytes` means what it says.
    """
    knowing = {one.origin for one in given if one.key == "data.scored_bytes"}
    return [
        replace(one, key="data.scored_bytes")
        if one.key == "data.validation_bytes" and one.origin not in knowing
        else one
        for one in given
    ]
