"""What the decoder has to know of its attentions before a pass."""

from collections.abc import Sequence

from attention import Attention, Selection, require
from attention.base import selection_of
from attention.parallel import has_weights, parts_of
from decoder.architecture import Architecture


def kept_tokens(architecture: Architecture, attentions: Sequence[Attention]) -> list[int | None]:
    """For each store the newest so many, or None for all. A block is pooled from its store, so must fit."""
    sizes = [max((one.block_size for one in _selections(attention)), default=0) for attention in attentions]
    kept = [window and max(window, size) for window, size in zip(architecture.windows, sizes, strict=True)]
    for layers in architecture.groups if architecture.layer_groups.share == "cache" else ():
        windows = [kept[layer] or 0 for layer in layers]
        kept[layers.start : layers.stop] = [max(windows) if all(windows) else None] * len(layers)
    source = None
    for layer, selection in enumerate(map(selection_of, attentions)):
        keys = architecture.windows[layer], kept[layer], sizes[layer]
        require(
            not (selection and selection.reuse) or keys == source,
            f"Layer {layer} reuses a selection, so the nearest earlier layer that makes one must exist, and "
            "have the same window and block size.",
        )
        source = keys if selection else source
    parts = [(part, size) for one, size in zip(attentions, kept, strict=True) for part in parts_of(one)]
    return [size if has_weights(part) else 0 for part, size in parts]


def warm_up_of(attention: Attention) -> int:
    """The steps of training in which it attends densely."""
    return max((one.warmup_steps for one in _selections(attention)), default=0)


def _selections(attention: Attention) -> list[Selection]:
    return list(filter(None, map(selection_of, parts_of(attention))))
