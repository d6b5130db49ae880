"""The settings of a conversion: what `model.source` implies, and the attention with `keep` spelled out."""

from collections.abc import Mapping
from typing import Any

from attention import require
from attention.plugins.loading import name_for
from attention.plugins.recipe import LAYERS, OF, entries_of, refuse_hybrid_arguments
from decoder.conversion.target import KEEP, target_attention, target_window
from lightning_modules.models import StoredModel
from lightning_modules.settings.assignments import Assignment, assignments_of, stored_assignments
from lightning_modules.settings.attention_choice import (
    ATTENTION,
    NAME,
    PARTS,
    PATTERN,
    choose_attention,
    listed,
    typed_arguments,
)
from lightning_modules.settings.config_files import read_config

SOURCE, DEFAULTS = "model.source", "convert"


def for_conversion(given: list[Assignment], source: StoredModel, reference: str) -> list[Assignment]:
    """The given settings, after those of the config `convert` and of the source."""
    named = [one for one in given if one.key == NAME]
    require(named, "A conversion needs `model.attention`: a name, or a list over the layers with `keep`.")
    recipe = target_attention(source.architecture, _entries(given, named[-1]))
    network = source.architecture.resolved().to_dict() | {"document_mask": source.document_mask}
    network["window"] = target_window(source.architecture, recipe)
    del network["vocab_size"], network["attention"], network["init"]
    implied = {"model": network | {"class_path": "Conversion", "teacher": reference}}
    before = assignments_of(read_config(DEFAULTS), DEFAULTS) + stored_assignments(implied, reference)
    before.append(
        Assignment("data.context", min(read_config(DEFAULTS)["data"]["context"], source.context), reference)
    )
    # It has the source's arguments too.
    chosen = Assignment(NAME, [one.to_dict() for one in recipe.pattern], named[-1].origin, stored=True)
    return [*before, *(one for one in given if not one.key.startswith(ATTENTION)), chosen]


def _entries(given: list[Assignment], named: Assignment) -> list[dict[str, Any]]:
    """Each with only the arguments that were given."""
    later = [one for one in given[given.index(named) :] if one.key.startswith(ATTENTION) and one.key != NAME]
    patterns = [listed(one) for one in later if one.key == PATTERN]
    entries = entries_of({"name": listed(named)} | ({LAYERS: patterns[-1]} if patterns else {}))
    if entries is None and named.value != KEEP:
        name, parts, rest = choose_attention(
            [one for one in given if one.key != NAME or one is named or not _has_keep(one)]
        )
        if parts:  # As they were given, so that each part takes the source's arguments.
            return [
                {"name": named.value} | dict([(OF, listed(one)) for one in later if one.key == PARTS][-1:])
            ]
        return [
            {"name": name} | typed_arguments(name, [one for one in rest if one.key.startswith(ATTENTION)])
        ]
    arguments = {one.key.removeprefix(ATTENTION) for one in later} - {LAYERS}
    require(entries or not arguments, "`keep` leaves a layer as it is, and takes no arguments.")
    refuse_hybrid_arguments(arguments)
    mappings = [dict(one) if isinstance(one, Mapping) else {"name": one} for one in entries or [KEEP]]
    return [one | {"name": KEEP if one["name"] == KEEP else name_for(one["name"])} for one in mappings]


def _has_keep(named: Assignment) -> bool:
    return KEEP in (entries_of(listed(named)) or [named.value])
