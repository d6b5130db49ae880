"""Kernels by name: built in, or registered by a plugin."""

import inspect
from collections.abc import Callable
from typing import TypeVar

from attention.errors import require
from attention.kernels.eager import Eager
from attention.kernels.fla import FlashLinearAttention
from attention.kernels.flex import Flex
from attention.kernels.interface import TASKS, Backend
from attention.kernels.kernel import PORTABLE
from attention.kernels.xformers.backend import XFormers

Kind = TypeVar("Kind", bound=type[Backend])

BACKENDS: dict[str, Backend] = {
    "xformers": XFormers(),
    "sdpa": PORTABLE["softmax"],
    "flex": Flex(),
    "blocked": PORTABLE["score_mod"],
    "gather": PORTABLE["selection"],
    "fla": FlashLinearAttention(),
    "chunked": PORTABLE["recurrence"],
    "looped": PORTABLE["scan"],
    "eager": Eager(),
}


def register_kernel(name: str) -> Callable[[Kind], Kind]:
    """Make a subclass of `Backend` available as `model.kernel=NAME`."""
    require(
        isinstance(name, str) and name.replace("-", "_").isidentifier() and name != "auto",
        f'A name holds letters, digits, - and _, as in @register_kernel("my_kernel"), not {name!r}.',
    )

    def add(kind: Kind) -> Kind:
        require(
            inspect.isclass(kind) and issubclass(kind, Backend),
            f"{name!r} must be a subclass of attention.kernels.Backend, and {kind!r} is not.",
        )
        require(
            kind.tasks and set(kind.tasks) <= set(TASKS),
            f"`tasks` of {name!r} must be a tuple out of {', '.join(TASKS)}, not {kind.tasks!r}.",
        )
        # A class is defined again when a notebook cell runs again, or a run's copy of a plugin is loaded.
        taken = type(BACKENDS[name]) if name in BACKENDS else kind
        require(
            taken is kind or (taken.__qualname__ == kind.__qualname__ and not _is_built_in(taken)),
            f"The kernel name {name!r} is taken by {taken.__module__}.{taken.__qualname__}. Choose another.",
        )
        BACKENDS[name] = kind()
        return kind

    return add


def require_kernel(name: str) -> None:
    require(
        name == "auto" or name in BACKENDS,
        f"Unknown kernel {name!r} for `model.kernel`. Choose from: auto, {', '.join(BACKENDS)}. "
        "For one of your own, add `plugin=FILE.py`.",
    )


def _is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("attention.kernels.")
