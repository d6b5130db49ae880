"""What a setting can change. It says so once, in its annotation: `num_workers: Rounding[int] = 0`."""

import inspect
from enum import Enum
from functools import cache
from typing import Annotated, TypeVar

Value = TypeVar("Value")


class Role(Enum):
    """A setting without a role defines the experiment, so a forgotten one is safe."""

    EXPERIMENT = "defines the experiment"
    INPUT = "picks an input, which counts by its content"
    ROUNDING = "changes only rounding or speed"
    SHOWN = "changes only what is shown, or where it is kept"


Input = Annotated[Value, Role.INPUT]
Rounding = Annotated[Value, Role.ROUNDING]
Shown = Annotated[Value, Role.SHOWN]


@cache
def roles_of(owner: type) -> dict[str, Role]:
    """Of the constructor's arguments. One that a subclass repeats without a role keeps its parent's."""
    return {
        name: role
        for parent in reversed(owner.__mro__)
        if inspect.isfunction(constructor := vars(parent).get("__init__"))
        for name, argument in inspect.signature(constructor).parameters.items()
        for role in getattr(argument.annotation, "__metadata__", ())
        if isinstance(role, Role)
    }
