"""Cache policies by name, and a choice of them as plain data."""

import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeVar

from attention.base import Attention, pools, selection_of
from attention.cache import Store
from attention.cache.evicting_store import EvictingStore
from attention.cache.eviction import Eviction
from attention.cache.quantization import GROUP, Quantization
from attention.cache.quantized_store import QuantizedStore
from attention.errors import ConfigError, require
from attention.plugins.code import code_digest

Kind = TypeVar("Kind", bound=type[Eviction] | type[Quantization])

POLICIES: dict[str, type[Eviction] | type[Quantization]] = {}
FULL, CONTROL = "full", "random"
SMALLEST_CHUNK = 64
MAX_POLICIES = 200


def register_policy(name: str) -> Callable[[Kind], Kind]:
    """Make a subclass of `Eviction` available as `kv_cache=NAME`."""
    require(
        isinstance(name, str) and _key(name).isidentifier() and _key(name) != FULL,
        f'A name holds letters, digits, - and _, as in @register_policy("my_policy"), not {name!r}.',
    )

    def add(kind: Kind) -> Kind:
        require(
            inspect.isclass(kind) and issubclass(kind, Eviction | Quantization),
            f"{name!r} must be a subclass of attention.Eviction, and {kind!r} is not.",
        )
        # A class is defined again when a notebook cell runs again.
        taken = POLICIES.get(_key(name), kind)
        require(
            taken is kind or (taken.__qualname__ == kind.__qualname__ and code_digest(taken) is not None),
            f"The policy name {name!r} is taken by {taken.__module__}.{taken.__qualname__}. Choose another.",
        )
        POLICIES[_key(name)] = kind
        return kind

    return add


def _key(name: str) -> str:
    return name.strip().lower().replace("-", "_")


@dataclass(frozen=True)
class Policy:
    """An eviction, a quantization, or one of each.

    Attributes:
        name: Theirs, joined by a plus.
        given: The arguments that were given.
        chunk: A prompt is read so many tokens at a time.
    """

    name: str
    given: Mapping[str, Any]
    chunk: int
    eviction: Eviction | None
    quantization: Quantization | None

    @classmethod
    def parse(cls, value: "Policy | str | Mapping[str, Any] | None") -> "Policy | None":
        """From a `label`, or a mapping with `name` and the arguments. None stands for the full cache."""
        if value is None or isinstance(value, Policy):
            return value
        require(
            isinstance(value, str | Mapping), f"`kv_cache` is one name, or a mapping with a name: {value!r}."
        )
        given = from_label(value) if isinstance(value, str) else dict(value)
        kinds = _kinds(given.pop("name", None))
        name, known = "+".join(kinds) or FULL, _arguments(kinds)
        for key, one in given.items():
            require(key in known, f"{name} has no argument {key}. It takes: {', '.join(known) or 'none'}.")
            require(_fits(one, known[key]), f"`kv_cache.{key}` of {name} cannot be {one!r}.")
        for key, parameter in known.items():
            require(
                key in given or parameter.default is not parameter.empty, f"{name} needs `kv_cache.{key}`."
            )
        made = [kind(**{key: given[key] for key in given if key in _own(kind)}) for kind in kinds.values()]
        evictions, roundings = (
            [one for one in made if isinstance(one, base)] for base in (Eviction, Quantization)
        )
        require(max(len(evictions), len(roundings)) <= 1, f"Only an eviction and kivi combine, not {name}.")
        eviction, rounding = next(iter(evictions), None), next(iter(roundings), None)
        return cls._checked(name, given, eviction, rounding) if made else None

    @classmethod
    def _checked(cls, name: str, given: dict[str, Any], eviction: Any, rounding: Any) -> "Policy":
        chunk = given.get("chunk", max(SMALLEST_CHUNK, eviction.budget // 2 if eviction else 0))
        require(chunk > 0, f"`kv_cache.chunk` is a number of tokens from 1, not {chunk}.")
        require(eviction or chunk % GROUP == 0, f"`kv_cache.chunk` of {name} must be a multiple of {GROUP}.")
        require(
            not eviction or eviction.kept_queries <= eviction.keep_recent,
            f"{name} keeps more queries than `kv_cache.keep_recent` keeps of their own tokens.",
        )
        return cls(name, given, chunk, eviction, rounding)

    @property
    def label(self) -> str:
        """As in `h2o budget=128`."""
        spelled = {key: json.dumps(value, separators=(",", ":")) for key, value in self.given.items()}
        return " ".join([self.name, *map("=".join, spelled.items())])

    @property
    def kinds(self) -> list[type]:
        return [type(part) for part in (self.eviction, self.quantization) if part is not None]

    @property
    def plugin_digests(self) -> list[str]:
        """Of the code of those of its parts that are not built in."""
        return list(filter(None, map(code_digest, self.kinds)))

    def to_dict(self) -> dict[str, Any]:
        """With every argument."""
        parts = filter(None, (self.eviction, self.quantization))
        arguments = {
            key: getattr(part, key, self.given.get(key)) for part in parts for key in _own(type(part))
        }
        return {"name": self.name, **arguments, "chunk": self.chunk}

    def stores(self, attentions: Sequence[Attention], plain: Sequence[Store]) -> list[Store]:
        """In place of a cache's plain ones. A state, and a window within the budget, are left alone."""
        stores: list[Store] = []
        for layer, (attention, store) in enumerate(zip(attentions, plain, strict=True)):
            window, kind = store.window, ("policy", layer)
            evicts = self.eviction is not None and (window is None or window > self.eviction.budget)
            if window == 0 or not (evicts or self.quantization):
                stores.append(store)
            elif not attention.spec.owns_memory:
                stores.append(Store(window, store.tokens, stores[-1].kind))
            elif self.eviction is not None:
                own = all(getattr(type(attention), one) is getattr(Attention, one) for one in _READERS)
                apart = own and not selection_of(attention)
                stores.append(EvictingStore(window, attention, kind, self.eviction, self.quantization, apart))
            elif self.quantization is not None:
                stores.append(QuantizedStore(window, attention, kind, self.quantization))
        return stores

    def require_for(self, attention: Attention, name: str) -> None:
        """Raise if a layer with a KV cache, whose attention has this name, cannot take the policy."""
        if self.eviction is not None:
            require(
                attention.takes_gaps or attention.keys_in_any_order,
                f"The attention {name} cannot take {self.name}: its score_mod may read differences of "
                "indices, which mean nothing once tokens are gone. Have it read tokens.positions, and set "
                "takes_gaps.",
            )
            selection = selection_of(attention)
            require(
                not (selection and (selection.reuse or pools(attention))),
                f"The attention {name} cannot take {self.name}: it selects whole blocks, or by another "
                "layer's tokens, and an eviction would leave gaps in them.",
            )
            require(
                type(attention).forward is Attention.forward,
                f"The attention {name} cannot take {self.name}, since it overrides forward. Use attend.",
            )


_READERS = ("expand", "attend", "decode")


def policies_of(value: Any) -> list[Policy]:
    """Each combination, where a name or an argument is a list. An argument goes to those that take it."""
    found: dict[str, Policy] = {}
    for entry in value if isinstance(value, list) else [value] * (value is not None):
        given = dict(entry) if isinstance(entry, Mapping) else from_label(str(entry))
        axes = {key: one if isinstance(one, list) else [one] for key, one in given.items()}
        names = [(name, _arguments(_kinds(name))) for name in axes.pop("name", None) or [None]]
        unknown = [key for key in axes if not any(key in known for _, known in names)]
        for name, known in names:
            own = {key: one for key, one in axes.items() if key in known or key in unknown}
            for values in product(*own.values()):
                if policy := Policy.parse({"name": name, **dict(zip(own, values, strict=True))}):
                    found.setdefault(repr(policy.to_dict()), policy)
                require(len(found) <= MAX_POLICIES, f"`kv_cache` gives more than {MAX_POLICIES} policies.")
    return list(found.values())


def with_controls(policies: Sequence[Policy]) -> list[Policy | None]:
    """The full cache first, and last a random eviction for each budget and chunk that has none."""
    sizes = {(one.eviction.budget, one.chunk): one for one in policies if one.eviction}
    covered = {(one.eviction.budget, one.chunk) for one in policies if one.eviction and one.name == CONTROL}
    controls = [
        {"name": CONTROL, "budget": budget}
        | ({"chunk": chunk} if "chunk" in one.given else {})
        | ({"keep_first": budget} if budget < 4 else {})
        for (budget, chunk), one in sizes.items()
        if (budget, chunk) not in covered
    ]
    return [None, *policies, *map(Policy.parse, controls)]


def from_label(label: str) -> dict[str, Any]:
    name, *pairs = re.split(r"\s+(?=\w+=)", label.strip())
    try:
        return {"name": name} | {
            key: json.loads(value) for key, _, value in (one.partition("=") for one in pairs)
        }
    except ValueError:
        raise ConfigError(f"Cannot read `kv_cache` {label!r}. Write it as in 'h2o budget=128'.") from None


def _kinds(name: object) -> dict[str, type[Eviction] | type[Quantization]]:
    require(isinstance(name, str), f"`kv_cache` needs a policy's name: {', '.join(sorted(POLICIES))}.")
    parts = [] if _key(str(name)) == FULL else list(map(_key, str(name).split("+")))
    for part in parts:
        require(
            part in POLICIES,
            f"Unknown cache policy {part!r}. Choose from: {', '.join(sorted(POLICIES))}. "
            "For one of your own, add `plugin=FILE.py`.",
        )
    return {part: POLICIES[part] for part in parts}


def _own(kind: type) -> Mapping[str, inspect.Parameter]:
    return {
        key: one for key, one in inspect.signature(kind).parameters.items() if one.kind is not one.VAR_KEYWORD
    }


def _arguments(kinds: Mapping[str, type]) -> dict[str, inspect.Parameter]:
    chunk = inspect.Parameter("chunk", inspect.Parameter.KEYWORD_ONLY, default=SMALLEST_CHUNK, annotation=int)
    own = {key: one for kind in kinds.values() for key, one in _own(kind).items()}
    return own | {"chunk": chunk} if kinds else {}


def _fits(value: object, parameter: inspect.Parameter) -> bool:
    types: dict[object, tuple[type, ...]] = {int: (int,), int | None: (int, type(None)), float: (int, float)}
    types |= {bool: (bool,), str: (str,)}
    return type(value) in types.get(parameter.annotation, (type(value),))
