"""Everything that determines a network, as plain settings."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, get_args

import torch

from attention import LayerSpec, Recipe, Rotary, origin_of, require
from attention.plugins.recipe import OF
from attention.plugins.registry import BESIDE
from attention.spec import Init
from decoder.shape import RemembersGiven
from decoder.shape import Shape as Shape


@dataclass(frozen=True)
class LayerGroups(RemembersGiven):
    """What neighbouring layers share.

    Args:
        size: Layers in a group; the last may be short. 0 and 1 mean no sharing.
        share: `weights` for one attention module, `cache` for the first layer's KV cache, or the name of a
            submodule of the attention.
    """

    size: int = 0
    share: str = "weights"

    def __post_init__(self) -> None:
        require(self.size >= 0, f"`model.layer_groups.size` must not be negative, and is {self.size}.")


@dataclass(frozen=True)
class Architecture:
    """All the settings that determine a network's modules.

    Attributes:
        attention: One attention, or a hybrid: a pattern of them that repeats over the layers.
        window: The sliding window, as the number of keys that a query sees, itself included. It is one
            value, or a pattern that repeats over the layers. None means full attention. Recurrent
            layers have none.
        init: The rule for the first weights. Trained weights do not depend on it.
    """

    attention: Recipe
    vocab_size: int
    shape: Shape = field(default_factory=Shape)
    layer_groups: LayerGroups = field(default_factory=LayerGroups)
    window: int | Sequence[int | None] | None = None
    init: Init = LayerSpec.init

    def __post_init__(self) -> None:
        require(self.vocab_size > 0, f"The vocabulary size must be positive, not {self.vocab_size}.")
        rules = get_args(Init)
        require(self.init in rules, f"`model.init` is one of {', '.join(rules)}, not {self.init!r}.")
        pattern = self.attention.pattern
        require(
            self.shape.layers % len(pattern) == 0,
            f"`model.attention` lists {len(pattern)} attentions, which do not repeat evenly over "
            f"{self.shape.layers} layers.",
        )
        for group in self.groups if len(pattern) > 1 else ():
            require(
                all(pattern[layer % len(pattern)] == pattern[group[0] % len(pattern)] for layer in group),
                f"The layers {group[0]} to {group[-1]} form a group, and so must have the same attention. "
                "Change `model.attention` or `model.layer_groups.size`.",
            )
        if isinstance(self.window, Sequence):
            require(
                self.window and self.shape.layers % len(self.window) == 0,
                f"`model.window` lists {len(self.window)} values, which do not repeat evenly over "
                f"{self.shape.layers} layers.",
            )
        require(
            all(window is None or window > 0 for window in self.windows),
            f"`model.window` must be positive, or null for no limit, not {self.window}.",
        )

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "Architecture":
        return cls(
            Recipe.parse(settings["attention"]),
            settings["vocab_size"],
            Shape(**settings["shape"]),
            LayerGroups(**settings["layer_groups"]),
            settings["window"],
            # transformers gives this an export's settings as they are stored.
            settings.get("init", "fan_in"),
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"attention": self.attention.to_dict()}

    def resolved(self) -> "Architecture":
        """The same network, with a number for each size that None leaves to a rule.

        A built-in attention keeps such a number under its argument's name. A plugin's rule is part of its
        code, which runs are identified by.
        """
        pattern = [self._resolved(recipe) for recipe in self.attention.pattern]
        shape = replace(self.shape, head_dim=self.shape.head_size, ffn_width=self.shape.ffn_size)
        return replace(self, attention=Recipe.repeating(pattern), shape=shape)

    def _resolved(self, recipe: Recipe) -> Recipe:
        if BESIDE in recipe.name:
            parts = [self._resolved(Recipe.parse(one)).to_dict() for one in recipe.arguments[OF]]
            return Recipe(recipe.name, {OF: parts})
        if None not in recipe.arguments.values() or origin_of(recipe.name) is not None:
            return recipe
        with torch.device("meta"):
            built = recipe.build(self.spec(0))
        return Recipe(
            recipe.name, {k: getattr(built, k, None) if v is None else v for k, v in recipe.arguments.items()}
        )

    @property
    def windows(self) -> list[int | None]:
        """The window of each layer."""
        pattern = list(self.window) if isinstance(self.window, Sequence) else [self.window]
        return pattern * (self.shape.layers // len(pattern))

    @property
    def groups(self) -> list[range]:
        """The layers of each group. Without sharing, each layer is a group."""
        size, layers = max(self.layer_groups.size, 1), self.shape.layers
        return [range(first, min(first + size, layers)) for first in range(0, layers, size)]

    @property
    def rotary(self) -> Rotary:
        shape = self.shape
        return Rotary(
            shape.rope_theta,
            shape.rope_factor,
            shape.rope_context,
            shape.rope_low_turns,
            shape.rope_high_turns,
            shape.yarn if shape.rope_yarn else None,
        )

    @property
    def rotaries(self) -> list[Rotary]:
        """That of each layer."""
        pattern = [
            self.rotary if one is None else Rotary(one) for one in self.shape.rope_local_thetas or [None]
        ]
        return [pattern[layer % len(pattern)] for layer in range(self.shape.layers)]

    def spec(self, layer: int) -> LayerSpec:
        shape, groups = self.shape, self.layer_groups
        return LayerSpec(
            width=shape.width,
            heads=shape.heads,
            head_dim=shape.head_size,
            layer=layer,
            layers=shape.layers,
            vocab_size=self.vocab_size,
            owns_memory=groups.share != "cache" or layer % max(groups.size, 1) == 0,
            norm_eps=shape.norm_eps,
            init=self.init,
        )
