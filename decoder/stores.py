"""How many tokens each layer's store must keep."""

from collections.abc import Sequence

from attention import Attention, Recurrent, require
from attention.base import selection_of
from decoder.architecture import Architecture


def kept_tokens(architecture: Architecture, attentions: Sequence[Attention]) -> list[int | None]:
    """The newest so many, or None for all. A block is pooled from the store, so that holds a whole one."""
    sizes = [selection.block_size if selection else 0 for selection in map(selection_of, attentions)]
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
    return [0 if isinstance(one, Recurrent) else size for one, size in zip(attentions, kept, strict=True)]
