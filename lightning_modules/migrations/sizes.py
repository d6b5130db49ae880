"""The counts that format 1 did not store: cached bytes, values read, and the FLOPs that masks leave."""

from collections.abc import Mapping
from typing import Any

from attention import Recipe
from attention.plugins.recipe import entries_of
from decoder import Architecture, LayerGroups, Shape, describe
from lightning_modules.checkpoints.settings import is_built_in

# Set among the sizes whose bytes assume that a plugin caches floating-point values.
ESTIMATED = "cache_estimated"
SOFTMAX = {"name": "mha", "rope_fraction": 0.0}  # It takes heads of any size.


def with_later_sizes(sizes: Mapping[str, int], settings: Mapping[str, Any], context: int) -> dict[str, int]:
    """A plugin's code is not run. MHA or linear attention stands in for it, and is scaled to its counts."""
    found = {"state_values": 0, **sizes, "context": context}
    if found.get("cache_bytes"):
        return found
    model, per_token = settings["model"], found["cache_values_per_token"]
    entries = entries_of(model["attention"]) or [model["attention"]]
    known = [one if is_built_in(one) else SOFTMAX if per_token else "linear" for one in entries]
    shape, groups = Shape(**model.get("shape", {})), LayerGroups(**model.get("layer_groups", {}))
    groups = groups if groups.share == "cache" else LayerGroups()  # A stand-in lacks a plugin's submodules.
    network = Architecture(Recipe.parse(known), 1, shape, groups, model.get("window"))
    counted = describe(network, context)
    masked = counted.flops_per_token - counted.causal_flops_per_token
    found["causal_flops_per_token"] = found["flops_per_token"] - masked
    if known == entries:
        later = ("cache_bytes", "cache_bytes_16bit", "read_values_per_token")
        return found | {key: getattr(counted, key) for key in later}
    tokens = (counted.cache_bytes / 4 - counted.state_values) / (counted.cache_values_per_token or 1)
    values, state = round(tokens * per_token), 4 * found["state_values"]
    found["read_values_per_token"] = values + found["state_values"]
    return found | {"cache_bytes": 4 * values + state, "cache_bytes_16bit": 2 * values + state, ESTIMATED: 1}
