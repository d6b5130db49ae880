"""Makes an experiment's record, from the roles of its settings and from what they name."""

import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from attention import origin_of
from attention.kernels import BACKENDS
from attention.plugins.code import code_digest
from datamodules.cache import digest
from datamodules.qa import named_sets
from datamodules.roles import Role
from lightning_modules.checkpoints.settings import resolved_network
from lightning_modules.experiment.experiment import Experiment
from lightning_modules.records.record import (
    BASE_WEIGHTS,
    HELD_OUT,
    INIT,
    PARENT,
    PLUGIN,
    PRECISION,
    TEACHER,
    TOKENIZER,
    TOKENS,
    TRAINING_TEXT,
    Record,
    code_key,
    recorded,
)
from lightning_modules.settings.plain import as_list
from lightning_modules.trainer import WATCHERS


def record_without_inputs(experiment: Experiment) -> Record:
    """What is known before any text is read."""
    config = experiment.config
    settings = config.with_role(Role.EXPERIMENT) | resolved_network(experiment.settings["model"])
    settings |= {PRECISION: experiment.precision, INIT: experiment.model.architecture.init}
    for key in ("trainer.callbacks", "trainer.plugins"):
        settings[key] = [one for one in as_list(settings[key]) if not _only_watches(_class_of(one))]
    if settings["trainer.callbacks"]:  # They may act at each validation.
        settings["trainer.val_check_interval"] = config["trainer.val_check_interval"]

    rounding = config.with_role(Role.ROUNDING)
    classes = [config.model_class, config.data_class, *_classes_in([*settings.values(), *rounding.values()])]
    classes += [type(BACKENDS[kernel])] if (kernel := experiment.model.kernel) in BACKENDS else []
    classes += policy.kinds if (policy := getattr(experiment.model, "cache_policy", None)) else []
    code: dict[str, str | None] = (
        {PLUGIN: origin.digest} if (origin := origin_of(experiment.attention)) else {}
    )
    for kind in dict.fromkeys(classes):
        if found := code_digest(kind):
            key = code_key(kind.__name__)
            code[key] = digest([code[key], found]) if key in code else found  # Two modules may share a name.
    return Record(recorded(settings), code, rounding=rounding)


def record_of(experiment: Experiment) -> Record:
    """Its data must be set up."""
    model, run, data = experiment.model, experiment.run, experiment.datamodule.summary()
    inputs = {
        TOKENS: model.data.fingerprint(),
        TRAINING_TEXT: data.get("train_digest"),
        HELD_OUT: data.get("validation_digest") or model.data.fingerprint(),
        TOKENIZER: model.tokenizer.digest(),
        PARENT: model.lineage[-1].identity if model.lineage else None,
        BASE_WEIGHTS: model.base_weights(),
        TEACHER: model.distillation.digest if model.distillation and experiment.command == "fit" else None,
    }
    sets = named_sets(run.qa, limit=run.qa_limit)
    return replace(
        record_without_inputs(experiment),
        inputs={key: str(value) for key, value in inputs.items() if value},
        questions={name: digest(repr(questions.examples())) for name, questions in sets.items()},
    )


def _only_watches(kind: type) -> bool:
    """A user's subclass of a progress bar could do anything, so it has to say so itself."""
    return getattr(kind, "role", None) is Role.SHOWN or (issubclass(kind, WATCHERS) and not code_digest(kind))


def _class_of(named: Mapping[str, Any]) -> Any:
    return pkgutil.resolve_name(named["class_path"])


def _classes_in(value: Any) -> Iterator[type]:
    if isinstance(value, Mapping) and isinstance(value.get("class_path"), str):
        yield _class_of(value)
    for inner in value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ():
        yield from _classes_in(inner)
