"""A network as a Hugging Face folder holds it."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Form:
    """The parts of an export that the network determines.

    Attributes:
        config: For config.json.
        weights: Under their stored names.
        code: Python files by name.
    """

    config: dict[str, Any]
    weights: dict[str, Tensor]
    code: dict[str, bytes] = field(default_factory=dict)
