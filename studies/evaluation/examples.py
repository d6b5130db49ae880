"""One text, one context and one set of examples for all the models of an evaluation."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from attention import ConfigError, require
from datamodules import Corpus, Tokenizer
from datamodules.io.secrets import conceal
from datamodules.progress import say
from lightning_modules.migrations.texts import whole_history
from lightning_modules.models import StoredModel
from lightning_modules.records.caveats import overlap
from lightning_modules.records.history import History
from lightning_modules.settings.run_text import held_out_corpus
from studies.evaluation.harness.task import HarnessTasks
from studies.evaluation.needle import Needles
from studies.evaluation.position import LossByPosition
from studies.evaluation.questions import QuestionTask
from studies.evaluation.settings import NEEDLES, POSITION, Evaluation
from studies.evaluation.task import Work


@dataclass(frozen=True)
class Examinee:
    """What the examples must suit.

    Attributes:
        context: The longest that it was trained on.
        positions: How many it has learned, if it cannot read beyond them.
        held_out: Gives its run's validation text, if it is a run on a corpus.
    """

    tokenizer: Tokenizer
    context: int
    positions: int | None
    held_out: Callable[[], Corpus | None]
    trained_on: Collection[int] = ()
    history: Callable[[], History] = History


def examinee_of(model: StoredModel, context: int | None) -> Examinee:
    return Examinee(
        model.tokenizer,
        min(model.context, context or model.context),
        model.architecture.shape.learned_positions,
        partial(held_out_corpus, model),
        model.trained_on,
        partial(whole_history, model),
    )


@dataclass(frozen=True)
class Examples:
    """Read and posed.

    Attributes:
        context: The shortest that any of the models was trained on.
        text: What loss by position is measured on, in words.
        works: For each model.
    """

    context: int
    text: str | None
    works: dict[str, list[Work]] = field(default_factory=dict)


def pose(settings: Evaluation, models: Mapping[str, Examinee]) -> Examples:
    context = min(one.context for one in models.values())
    limit = min(filter(None, (one.positions for one in models.values())), default=None)
    if limit and settings.long_context(context) > limit:
        require(not settings.context, f"The model has learned {limit:,} positions. Lower `context` to that.")
        settings = replace(settings, context=limit)
    text, works = None, {name: list[Work]() for name in models}
    if POSITION in settings.tasks:
        text, positions = _on_unseen_text(context, settings, models)
        for name, work in positions.items():
            works[name].append(work)
    tokenizers = [one.tokenizer for one in models.values()]
    for task in (task for task in NEEDLES if task in settings.tasks):
        for name, needles in zip(models, Needles.of(task, tokenizers, context, settings), strict=True):
            works[name].append(needles)
    seen = frozenset[int]().union(*(one.trained_on for one in models.values()))
    harness = [HarnessTasks.of(settings, context, tokenizers[0])] if settings.harness_tasks else []
    for name, one in models.items():
        works[name] += QuestionTask.all_of(one.tokenizer, context, seen, settings)
        works[name] += harness
    return Examples(context, text, works)


def _on_unseen_text(
    context: int, settings: Evaluation, models: Mapping[str, Examinee]
) -> tuple[str, dict[str, LossByPosition]]:
    """The first of the texts that suits all models."""
    refusals = []
    for text, corpus in _texts(settings, models):
        try:
            return text, _positions(text, corpus, context, settings, models)
        except ConfigError as error:
            refusals.append(error)
    require(refusals, "Loss by position needs `text`, since the model is no run on a corpus.")
    raise refusals[0]


def _texts(settings: Evaluation, models: Mapping[str, Examinee]) -> Iterator[tuple[str, Corpus]]:
    if settings.text:
        corpus = Corpus(validation=settings.text)
        corpus.use_tokenizer(next(iter(models.values())).tokenizer)
        corpus.setup("validate")
        yield conceal(settings.text), corpus
    else:
        yield from (
            (f"the held-out text of {name}", own) for name, one in models.items() if (own := one.held_out())
        )


def _positions(
    text: str, corpus: Corpus, context: int, settings: Evaluation, models: Mapping[str, Examinee]
) -> dict[str, LossByPosition]:
    corpora = {name: corpus.validation_with(one.tokenizer) for name, one in models.items()}
    works = {}
    for (name, own), work in zip(
        corpora.items(), LossByPosition.of(list(corpora.values()), context, settings), strict=True
    ):
        try:
            works[name] = replace(work, caveats=overlap(models[name].history().overlap_with(own)))
        except ConfigError as error:
            raise ConfigError(
                f"{name} cannot be scored on {text}. {error} The flag for it is `text`."
            ) from error
    if (found := work.rows.shape[1]) < settings.long_context(context):
        say(f"The documents are short, so loss by position ends at {found:,} tokens.")
    return works
