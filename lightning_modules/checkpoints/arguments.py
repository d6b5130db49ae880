"""A LightningModule's arguments: from what a caller passes, and to and from a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any, TypeVar

from attention import Attention, Recipe, require, resolve
from attention.parallel import Parallel
from attention.plugins.loading import name_for
from attention.plugins.recipe import OF, entries_of, parts_given
from attention.spec import Init
from decoder import Architecture, LayerGroups, Shape
from lightning_modules.models import StoredModel
from lightning_modules.optim.optimizer import OptimizerSettings
from lightning_modules.optim.schedule import Schedule

Group = TypeVar("Group")
AttentionChoice = (
    str | type[Attention] | Mapping[str, Any] | Sequence[str | type[Attention] | Mapping[str, Any]]
)

# The arguments that are dataclasses, and so groups of flags.
GROUPS = {"shape": Shape, "layer_groups": LayerGroups, "optimizer": OptimizerSettings, "schedule": Schedule}


def as_group(kind: type[Group], value: Group | Mapping[str, Any] | str) -> Group:
    """Python takes what a config does: the settings, a mapping of them, or their `name`."""
    if isinstance(value, kind):
        return value
    settings = value if isinstance(value, Mapping) else {"name": value}
    known = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    require(settings.keys() <= set(known), f"{kind.__name__} takes {', '.join(known)}, and not {value!r}.")
    return kind(**settings)


def architecture_of(
    attention: AttentionChoice | None,
    shape: Shape | Mapping[str, Any],
    layer_groups: LayerGroups | Mapping[str, Any],
    window: int | list[int | None] | None,
    init: Init | None,
    stored: Architecture | None = None,
) -> Architecture:
    """What was given, and for the rest a stored model's values or the defaults."""
    base = stored or Architecture(Recipe.parse("mha"), vocab_size=1)  # The data has the real size.
    if isinstance(attention, Mapping) and "name" not in attention:
        require(stored, f"The attention {dict(attention)} needs a name.")
        attention = base.attention.to_dict() | dict(attention)
    if attention is None:
        attention = base.attention.to_dict()
    entries = enumerate(entries_of(attention) or [attention])
    return Architecture(
        Recipe.repeating([_recipe(entry, base.attention.at(layer)) for layer, entry in entries]),
        base.vocab_size,
        _changed(base.shape, shape),
        _changed(base.layer_groups, layer_groups),
        base.window if window is None else window,
        init or base.init,
    )


def _recipe(given: Any, base: Recipe) -> Recipe:
    given = given.to_dict() if isinstance(given, Recipe) else given
    settings = dict(given) if isinstance(given, Mapping) else {"name": given}
    settings["name"] = name_for(settings["name"])
    if issubclass(resolve(settings["name"])[1], Parallel) and settings.keys() > {"name"}:
        settings[OF] = [_recipe(one, Recipe("")).to_dict() for one in parts_given(settings)]
    return Recipe.parse(base.arguments | settings if settings["name"] == base.name else settings)


def _changed(base: Any, given: Any) -> Any:
    if not isinstance(given, Mapping):
        given = {name: getattr(given, name) for name in given.given}
    return as_group(type(base), asdict(base) | dict(given))


def stored_arguments(model: StoredModel) -> dict[str, Any]:
    """The arguments that give a stored model again, its optimizer and schedule too."""
    arguments = dict(model.checkpoint.get("hyper_parameters", {}))
    arguments |= model.architecture.to_dict() | {"document_mask": model.document_mask}
    del arguments["vocab_size"]
    return arguments | {
        name: as_group(kind, arguments[name]) for name, kind in GROUPS.items() if name in arguments
    }
