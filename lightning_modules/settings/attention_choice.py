"""Settles the attention, or the attentions of a hybrid, since those decide which arguments there are."""

from collections.abc import Mapping, Sequence
from typing import Any

from attention import Recipe, require, resolve
from attention.parallel import Parallel
from attention.plugins.hybrid import is_hybrid
from attention.plugins.loading import name_for
from attention.plugins.recipe import (
    LAYERS,
    OF,
    entries_of,
    parameters_of,
    parts_given,
    refuse_hybrid_arguments,
    require_arguments,
)
from lightning_modules.settings.assignments import Assignment, FlagText
from lightning_modules.settings.config_files import parse_yaml
from lightning_modules.settings.parser import Parser
from lightning_modules.settings.plain import as_list
from lightning_modules.settings.schema import add_attention_arguments

ATTENTION = "model.attention."
NAME, PATTERN, PARTS = (ATTENTION + key for key in ("name", LAYERS, OF))


def choose_attention(assignments: Sequence[Assignment]) -> tuple[str, dict[str, Any], list[Assignment]]:
    """The last attention named, and the assignments without its name and without earlier ones' arguments.

    Between them it returns a hybrid's pattern or a parallel layer's parts by key. No parser reads those.
    """
    name, named = "mha", False
    kept: list[Assignment] = []
    for one in assignments:
        if one.key != NAME:
            kept.append(one)
            continue
        entries = entries_of(listed(one))
        require(
            entries or isinstance(one.value, str | type), f"`model.attention` needs a name ({one.origin})."
        )
        recipe = _typed(entries, one) if entries else None
        chosen = recipe.name if recipe else name_for(one.value)
        if named and (chosen != name or isinstance(listed(one), list)):
            # An argument that the earlier attention does not take was meant for this one.
            earlier = [LAYERS] if is_hybrid(name) else parameters_of(resolve(name)[1])
            kept = [other for other in kept if other.key not in {ATTENTION + key for key in earlier}]
        if recipe and not any(other.key == PATTERN for other in kept):
            kept += [
                Assignment(ATTENTION + key, value, f"the list in {one.origin}", one.stored)
                for key, value in recipe.arguments.items()
            ]
        name, named = chosen, True

    arguments = {one.key.removeprefix(ATTENTION): one for one in kept if one.key.startswith(ATTENTION)}
    if not is_hybrid(name):
        require_arguments(name, {key.partition(".")[0].rstrip("+") for key in arguments} - {"help"})
        if not issubclass(resolve(name)[1], Parallel):
            return name, {}, kept
        own = {key: listed(one) for key, one in arguments.items()}
        layer = _typed([{"name": name} | own], arguments.get(OF, Assignment(NAME, name, "the settings")))
        return layer.name, {PARTS: layer.arguments[OF]}, [one for one in kept if one.key != PARTS]
    refuse_hybrid_arguments(arguments.keys() - {LAYERS})
    # A run's config has the name and the pattern, and the pattern is the one that a user edits.
    entries = entries_of({"name": name, LAYERS: listed(arguments[LAYERS])}) or []
    hybrid = _typed(entries, arguments[LAYERS])
    require(
        is_hybrid(hybrid.name), f"`{PATTERN}` needs two or more attentions. Name one as `model.attention`."
    )
    return hybrid.name, {PATTERN: hybrid.arguments[LAYERS]}, [one for one in kept if one.key != PATTERN]


def class_paths(assignment: Assignment) -> list[str]:
    """The attentions that this setting gives as a file or a class path, which have to be loaded."""
    if assignment.key not in (NAME, PATTERN, PARTS):
        return []
    value = listed(assignment)
    entries = list(value) if isinstance(value, list) else [value] if assignment.key == NAME else []
    entries += [one for entry in entries if isinstance(entry, Mapping) for one in as_list(entry.get(OF))]
    names = [entry.get("name") if isinstance(entry, Mapping) else entry for entry in entries]
    return [str(name) for name in names if isinstance(name, str) and "." in name]


def typed_arguments(name: str, given: Sequence[Assignment]) -> dict[str, Any]:
    """Read an attention's arguments by its constructor's annotations."""
    if not given:
        return {}
    keys = {one.key.removeprefix(ATTENTION) for one in given}
    if is_hybrid(name):
        refuse_hybrid_arguments(keys)
    require_arguments(name, keys)
    if issubclass(resolve(name)[1], Parallel):
        return _typed([{"name": name, OF: listed(given[-1])}], given[-1]).arguments
    parser = Parser()
    add_attention_arguments(parser, resolve(name)[1])
    values = parser.read(given)
    return {key: values[ATTENTION + key] for key in keys}


def _typed(entries: Sequence[Any], listing: Assignment) -> Recipe:
    pattern = []
    for entry in entries:
        entry = entry.to_dict() if isinstance(entry, Recipe) else entry
        settings = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
        name = settings.pop("name")
        name = resolve(name)[0] if listing.stored else name_for(name)  # A stored name imports nothing.
        if issubclass(resolve(name)[1], Parallel):
            settings[OF] = [
                _typed([one], listing).to_dict() for one in parts_given({"name": name} | settings)
            ]
            pattern.append(Recipe.parse({"name": name} | settings))
            continue
        given = [
            Assignment(f"{ATTENTION}{key}", value, f"the list in {listing.origin}", listing.stored)
            for key, value in settings.items()
        ]
        pattern.append(Recipe.parse({"name": name, **typed_arguments(name, given)}))
    return Recipe.repeating(pattern)


def listed(one: Assignment) -> Any:
    """A flag's `[a, b]` as a list."""
    if isinstance(one.value, FlagText) and one.value.lstrip().startswith("["):
        return parse_yaml(str(one.value), "--model.attention")
    return list(one.value) if isinstance(one.value, tuple) else one.value
