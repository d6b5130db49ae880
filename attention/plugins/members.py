"""Refuses a plugin that uses a name of the interface for something else, or two members that conflict."""

import inspect
from collections import defaultdict
from types import CodeType

from attention.base import Attention, selection_of
from attention.errors import require
from attention.stateful import Stateful

# Everyday words, which a plugin may well have given to a helper or a submodule.
_ARGUMENTS = {"attend": ("query", "memory", "tokens", "kernel"), "weigh": ("logits", "visible")}
_SELECTING = {"pool": ("blocks",), "select": ("x", "query", "pooled", "tokens")}


def require_interface(attention: Attention) -> None:
    kind = type(attention)
    own = {*vars(attention), *dict(attention.named_children())}
    _require_selection(attention)
    for name, arguments in (_ARGUMENTS | (_SELECTING if selection_of(attention) else {})).items():
        fits = getattr(kind, name, None) is getattr(Attention, name, None) or _overrides(attention, name)
        require(
            fits and name not in own,
            f"{kind.__name__}.{name} is not the interface's {name}({', '.join(arguments)}), which attnlab "
            "calls itself. Give yours another name.",
        )
    if kind.weigh is not Attention.weigh:
        require(
            attention.sink_logits() is None,
            f"{kind.__name__} has sinks, which belong to the softmax that its weigh replaces.",
        )
        require(
            not _reached_from("weigh", kind) & {"add_loss", "log_value"},
            f"{kind.__name__}.weigh cannot add a loss or log a value, since it runs once for each block of "
            "queries. Do that in another method.",
        )


def _require_selection(attention: Attention) -> None:
    kind, selection = type(attention), selection_of(attention)
    scores = hasattr(kind, "select") and _overrides(attention, "select")
    if selection is None:
        require(
            not scores or any("selection" in names for names in _names_used(kind).values()),
            f"{kind.__name__} defines select, which has no effect without self.selection = Selection(top_k).",
        )
    else:
        require(
            not isinstance(attention, Stateful), f"{kind.__name__} is recurrent, so it has no keys to select."
        )
        require(
            selection.reuse or hasattr(kind, "select"),
            f"{kind.__name__} has a selection, so it must define select(x, query, pooled, tokens).",
        )


def _overrides(attention: Attention, name: str) -> bool:
    """It takes those arguments. A `weigh` that the class's other methods call is a helper of theirs."""
    try:
        inspect.signature(getattr(attention, name)).bind(*(_ARGUMENTS | _SELECTING)[name])
    except TypeError:
        return False
    used = _names_used(type(attention))
    is_ours = name == "attend" or (name in _SELECTING and selection_of(attention) is not None)
    return is_ours or not any(name in used[method] for method in used.keys() - {name})


def _reached_from(method: str, kind: type) -> set[str]:
    used, found = _names_used(kind), {method}
    while not (more := set().union(*(used[one] for one in found))) <= found:
        found |= more
    return found


def _names_used(kind: type) -> defaultdict[str, set[str]]:
    """For each method that the plugin's classes define, the attributes and globals that its code names."""

    def names(code: CodeType) -> set[str]:
        return set(code.co_names).union(*(names(one) for one in code.co_consts if isinstance(one, CodeType)))

    used = defaultdict[str, set[str]](set)
    for parent in set(kind.__mro__) - set(Attention.__mro__):
        for name, method in vars(parent).items():
            if inspect.isfunction(method) and method is not vars(Attention).get(name):
                used[name] |= names(method.__code__)
    return used
