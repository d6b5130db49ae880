"""The attention that a pretrained model is converted to: what was asked for, completed from the teacher's."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from attention import Recipe, require, resolve
from attention.parallel import Parallel
from attention.plugins.hybrid import attentions_in
from attention.plugins.recipe import OF, parameters_of, parts_given
from attention.stateful import Stateful
from decoder.architecture import Architecture
from decoder.description import skeleton

KEEP = "keep"
# These arguments describe the teacher's heads and logits, so any attention that takes them gets its values.
INHERITED = (
    *("kv_heads", "qk_norm", "norm_across_heads", "qkv_bias"),
    *("rope_fraction", "logit_scale", "softcap", "sinks"),
)


def target_attention(teacher: Architecture, entries: Sequence[Mapping[str, Any]]) -> Recipe:
    """The entries repeat over the layers. Each has a `name`, which may be `keep`, and the given arguments."""
    layers, theirs = teacher.shape.layers, teacher.resolved().attention
    require(
        layers % len(entries) == 0,
        f"`model.attention` lists {len(entries)} attentions, which do not repeat evenly over the model's "
        f"{layers} layers. List one for each layer, with `keep` for those that stay.",
    )
    period = math.lcm(len(entries), len(theirs.pattern))
    # Such as mha have a number of key heads, and no argument for it.
    heads = [getattr(block.attention, "kv_heads", None) for block in skeleton(teacher).blocks]
    pattern = [_completed(entries[n % len(entries)], theirs.at(n), heads[n]) for n in range(period)]
    alike = len(entries) == 1 and all(one == pattern[0] for one in pattern)
    return Recipe.repeating(pattern[:1] if alike else pattern)


def _completed(entry: Mapping[str, Any], theirs: Recipe, kv_heads: int | None) -> Recipe:
    if entry["name"] == KEEP:
        require(len(entry) == 1, "`keep` leaves a layer as it is, and takes no arguments.")
        return theirs
    name, variant = resolve(entry["name"])
    if issubclass(variant, Parallel):
        parts = [
            _completed(dict(one) if isinstance(one, Mapping) else {"name": one}, theirs, kv_heads)
            for one in parts_given(entry)
        ]
        return Recipe.parse({"name": name, OF: [one.to_dict() for one in parts]})
    inherited = {
        key: value for key, value in theirs.arguments.items() if key in INHERITED or name == theirs.name
    }
    defaults = {**variant.conversion_defaults, **({"kv_heads": kv_heads} if kv_heads else {}), **inherited}
    return Recipe.parse(
        {key: defaults[key] for key in parameters_of(variant) if key in defaults} | dict(entry)
    )


def target_window(teacher: Architecture, attention: Recipe) -> int | Sequence[int | None] | None:
    """The teacher's, unless all layers that had one become recurrent."""
    windowed = [
        name
        for layer, window in enumerate(teacher.windows)
        if window
        for name in attentions_in(attention.at(layer).name)
    ]
    return (
        None
        if windowed and all(issubclass(resolve(name)[1], Stateful) for name in windowed)
        else teacher.window
    )


def converted_layers(teacher: Architecture, student: Architecture) -> list[int]:
    theirs, ours = teacher.resolved().attention, student.resolved().attention
    return [layer for layer in range(teacher.shape.layers) if ours.at(layer) != theirs.at(layer)]
