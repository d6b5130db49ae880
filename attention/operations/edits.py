"""What an analysis reads or changes in one layer's pass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

Site = Literal["query", "logits", "weights", "used_weights", "heads", "attention", "ffn", "residual"]
"""In the order of a pass. The first four lie in each call of the kernel."""


@dataclass(frozen=True, eq=False)
class Edit:
    """A function of the tensor at a site, which returns its replacement or None.

    Attributes:
        analysis: Names it in the error for a layer that never reaches the site. None lets such a layer pass.
    """

    site: Site
    function: Callable[[Tensor], Tensor | None]
    analysis: str | None


@dataclass(frozen=True, eq=False)
class Edits:
    """Those of one layer in one pass."""

    entries: tuple[Edit, ...] = ()
    reached: set[Site] = field(default_factory=set)

    def __call__(self, site: Site, t: Tensor) -> Tensor:
        self.reached.add(site)
        for edit in self.entries:
            if edit.site == site and (changed := edit.function(t)) is not None:
                t = changed
        return t

    @property
    def need_weights(self) -> bool:
        """A fused kernel never holds them."""
        return any(edit.site in ("logits", "weights", "used_weights") for edit in self.entries)

    @property
    def missed(self) -> list[str]:
        return [edit.analysis for edit in self.entries if edit.analysis and edit.site not in self.reached]
