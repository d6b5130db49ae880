"""Refuses a plugin that uses a name of the interface for something else, or two members that conflict."""

import inspect

from attention.base import Attention
from attention.errors import require

# Everyday words, which a plugin may well have given to a helper or a submodule.
_ARGUMENTS = {"attend": ("query", "memory", "tokens", "kernel"), "weigh": ("logits", "visible")}


def require_interface(attention: Attention) -> None:
    kind = type(attention)
    own = {*vars(attention), *dict(attention.named_children())}
    for name, arguments in _ARGUMENTS.items():
        require(
            name not in own
            and (getattr(kind, name) is getattr(Attention, name) or _overrides(attention, name)),
            f"{kind.__name__}.{name} is not the interface's {name}({', '.join(arguments)}), which attnlab "
            "calls itself. Give yours another name.",
        )
    require(
        kind.weigh is Attention.weigh or attention.sink_logits() is None,
        f"{kind.__name__} has sinks, which belong to the softmax that its weigh replaces. Add them there.",
    )


def _overrides(attention: Attention, name: str) -> bool:
    """It takes those arguments. A `weigh` that another of the class's methods calls is that one's helper."""
    try:
        inspect.signature(getattr(attention, name)).bind(*_ARGUMENTS[name])
    except TypeError:
        return False
    methods = (
        one for kind in type(attention).__mro__ for one in vars(kind).values() if inspect.isfunction(one)
    )
    ours = (one for one in methods if one.__name__ != name and one.__module__ != Attention.__module__)
    return name == "attend" or not any(name in one.__code__.co_names for one in ours)
