"""Reads the sections of a sweep file, among them `match`, `tune` and `looks`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

from attention import ConfigError, require
from lightning_modules.settings.config_files import suggestion
from studies.sweep.sizing import MEASURES, Match
from studies.verdicts import Looks

MAX_FACTORS, MAX_SEEDS = 20, 100


@dataclass(frozen=True)
class Tuning:
    """How each point's learning rate is chosen.

    Attributes:
        factors: The grid of factors on all peak rates.
        extend: How many more factors a point may try, while its best lies at an edge of the grid.
        seed: Of the tuning runs. The comparison must not use it.
        interpolate: Choose the lowest point of a parabola through the best factor and its neighbours. By
            default true, unless the folder's sweep began without it.
    """

    factors: Sequence[float] = (0.5, 1.0, 2.0)
    extend: int = 4
    seed: int = 1000
    interpolate: bool | None = None

    def __post_init__(self) -> None:
        factors = self.factors if isinstance(self.factors, list | tuple) else []
        require(
            all(type(factor) in (int, float) and 0 < factor < math.inf for factor in factors)
            and 2 <= len(set(factors)) == len(factors) <= MAX_FACTORS,
            f"`factors` is a list of 2 to {MAX_FACTORS} different positive numbers, such as [0.5, 1, 2].",
        )
        object.__setattr__(self, "factors", sorted(map(float, factors)))
        require(
            type(self.extend) is int and 0 <= self.extend <= MAX_FACTORS,
            f"`extend` is a whole number from 0 to {MAX_FACTORS}.",
        )
        require(
            type(self.seed) is int and 0 <= self.seed < 2**32, "Its seed is a whole number, such as 1000."
        )
        require(isinstance(self.interpolate, bool | None), "`interpolate` is true or false.")


def read_match(given: Any, reference: str) -> Match | None:
    if given is None or given is False:
        return None
    require(
        isinstance(given, dict), f"{reference}: write `match: {{params: non_embedding, vary: ffn_width}}`."
    )
    require_known(given, ("params", "vary"), f"{reference}, match")
    match = Match(**{key: str(value) for key, value in given.items()})
    require(match.params in MEASURES, f"{reference}: match.params is one of {', '.join(MEASURES)}.")
    require(match.vary in ("ffn_width", "width"), f"{reference}: match.vary is ffn_width or width.")
    return match


def read_tuning(given: Any, reference: str) -> Tuning | None:
    if given is None or given is False:
        return None
    given = {"factors": given} if isinstance(given, list) else given
    settings = read_section(given, [field.name for field in fields(Tuning)], f"{reference}, tune")
    with within(f"{reference}, tune"):
        return Tuning(**settings)


def read_looks(given: Any, first: list[int], tuning: Tuning | None, reference: str) -> Looks | None:
    """The further seeds are the lowest numbers that are not in use."""
    if given is None or given is False:
        return None
    origin = f"{reference}, looks"
    settings = read_section(
        {"seeds": given} if isinstance(given, list) else given, ("seeds", "margin"), origin
    )
    counts, margin = settings.get("seeds", [5, 8]), settings.get("margin", Looks.margin)
    require(
        isinstance(counts, list)
        and counts
        and all(type(count) is int for count in counts)
        and all(a < b <= MAX_SEEDS for a, b in pairwise([len(first), *counts])),
        f"{origin}: list the seeds in all at each further look, such as [5, 8]. They rise from the sweep's "
        f"{len(first)} to at most {MAX_SEEDS}.",
    )
    require(type(margin) in (int, float) and 0 <= margin < math.inf, f"{origin}: margin is 0 or more.")
    order = [*first, *(seed for seed in range(MAX_SEEDS + 1) if seed not in (*first, tuning and tuning.seed))]
    return Looks([order[:count] for count in (len(first), *counts)], margin)


def require_known(keys: Iterable[Any], known: Sequence[str], origin: str) -> None:
    for key in keys:
        hint = suggestion(str(key), known) or f" It takes: {', '.join(known)}."
        require(key in known, f"Unknown key {key} in {origin}.{hint}")


def read_section(given: Any, known: Sequence[str], origin: str) -> dict[str, Any]:
    """`true` stands for the defaults."""
    if given is True:
        return {}
    require(isinstance(given, dict), f"{origin} is true, false, or holds some of: {', '.join(known)}.")
    require_known(given, known, origin)
    return dict(given)


@contextmanager
def within(origin: str) -> Iterator[None]:
    """These settings are keys of the file, so their names must not turn into flags."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{origin}: {str(error).replace('`', '')}") from error
