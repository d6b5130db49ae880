"""The name of a hybrid, which spells its pattern: `3xgated_deltanet+gqa`."""

import re
from collections.abc import Sequence
from itertools import groupby

from attention.plugins.registry import BESIDE, is_known

_REPEATED = re.compile(r"([1-9]\d{0,3})x(.+)")


def is_hybrid(name: str) -> bool:
    """No registered name holds a plus."""
    return "+" in name


def hybrid_name(names: Sequence[str]) -> str:
    runs = [(len(list(same)), name) for name, same in groupby(names)]
    if len(runs) == 1:  # The entries differ in their arguments alone.
        return "+".join(names)
    return "+".join(name if count == 1 else f"{count}x{name}" for count, name in runs)


def names_in(name: str) -> list[str]:
    """The name of each entry of a hybrid, or this name alone."""
    if not is_hybrid(name):
        return [name]
    names: list[str] = []
    for part in map(str.strip, name.split("+")):
        repeated = None if is_known(part) else _REPEATED.fullmatch(part)
        names += [repeated[2]] * int(repeated[1]) if repeated else [part]
    return names


def attentions_in(name: str) -> list[str]:
    """The same, with the parts of a parallel layer in its place."""
    return [part for entry in names_in(name) for part in entry.split(BESIDE)]
