"""The one record by which runs are resumed, reused, grouped and compared."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from datamodules.cache import digest

SEED, STEPS, PRECISION = "seed_everything", "trainer.max_steps", "trainer.precision"
INIT = "model.init"
TOKENS, TRAINING_TEXT, HELD_OUT, TOKENIZER = "tokens", "training text", "validation text", "tokenizer"
BASE_WEIGHTS, TEACHER, PARENT = "base weights", "teacher", "parent run"
PLUGIN, CALLBACKS = "plugin's code", "trainer.callbacks"
# The settings that name classes, with their arguments.
CLASS_SETTINGS = (CALLBACKS, "trainer.plugins", "optimizer", "lr_scheduler")


@dataclass(frozen=True)
class Record:
    """A digest is of content, never of a path. One that is None is not known, and is not compared.

    Attributes:
        settings: Those that define the experiment, by dotted key.
        code: A digest of each class of the user's that took part.
        inputs: A digest of each text, the tokenizer and each model that the run started or learned from.
        rounding: The settings that change only rounding or speed.
        questions: A digest of each QA set that was scored along the way, which leaves the weights alone.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    code: dict[str, str | None] = field(default_factory=dict)
    inputs: dict[str, str | None] = field(default_factory=dict)
    rounding: dict[str, Any] = field(default_factory=dict)
    questions: dict[str, str | None] = field(default_factory=dict)

    @property
    def facts(self) -> dict[str, Any]:
        """All that the weights and the validation loss depend on."""
        return self.settings | self.code | self.inputs

    @property
    def content(self) -> str:
        """A digest of all that can change while the settings stay the same."""
        return digest([self.code, self.inputs, self.questions])

    def differences(self, other: "Record", ignoring: Collection[str] = ()) -> list[str]:
        """The keys of the facts in which two runs are not the same experiment."""
        return [key for key in differing([self, other]) if key not in ignoring]

    def unanswered(self, wanted: "Record") -> list[str]:
        """The QA sets of `wanted` that this run was not scored on."""
        return [
            name for name, one in wanted.questions.items() if self.questions.get(name, "") not in (one, None)
        ]

    def with_defaults(self, defaults: Mapping[str, Any], wanted: "Record") -> "Record":
        """A setting that did not exist yet when this was stored had its default."""
        later = {key: defaults[key] for key in wanted.settings.keys() & defaults.keys()}
        return replace(self, settings=later | self.settings)

    def digest(self, rounding: Collection[str] = ()) -> str:
        """Of the experiment on any seed, with these settings of rounding."""
        facts = {key: value for key, value in self.facts.items() if key != SEED}
        return digest([facts, self.questions, {key: self.rounding.get(key) for key in rounding}])[:10]


def differing(records: Sequence[Record]) -> list[str]:
    """The keys of the facts that are not the same in all."""
    facts = [one.facts for one in records]
    unknown = [{key for key, value in (one.code | one.inputs).items() if value is None} for one in records]

    def differs(key: str) -> bool:
        values = [
            _stated(one.get(key)) for one, lacks in zip(facts, unknown, strict=True) if key not in lacks
        ]
        return any(value != values[0] for value in values)

    return list(filter(differs, dict.fromkeys(key for one in facts for key in one)))


def recorded(settings: Mapping[str, Any]) -> dict[str, Any]:
    """An experiment's settings by dotted key, each in the one form that a record gives it."""
    found = dict(settings)
    for key in ("model.seed", "data.seed"):
        found[key] = None if found.get(key) == found.get(SEED) else found.get(key)
    if found.get("model.layer_groups.size", 0) < 2:
        found |= {"model.layer_groups.size": 0, "model.layer_groups.share": None}
    if repr(found.get("trainer.limit_val_batches")) == "1.0":  # All of them, where 1 would be one.
        found["trainer.limit_val_batches"] = None
    for key in ("model.class_path", "data.class_path"):
        found[key] = found.get(key) and found[key].rpartition(".")[2]
    return found | {key: _without_modules(found.get(key) or None) for key in CLASS_SETTINGS}


def code_key(class_name: str) -> str:
    return f"code of {class_name}"


def _without_modules(value: Any) -> Any:
    """A class counts by its name and its code, so that its file may move."""
    if isinstance(value, list):
        return list(map(_without_modules, value))
    if not isinstance(value, Mapping):
        return value
    named = {"class_path": str(value["class_path"]).rpartition(".")[2]} if "class_path" in value else {}
    return {key: _without_modules(inner) for key, inner in value.items()} | named


def _stated(value: Any) -> Any:
    """A switch that is off is as good as none."""
    return None if value is False else value
