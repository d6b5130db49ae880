"""Keeps the passwords and signatures in addresses out of all that is written or printed.

Settings hold an address with `***` in their place. The real text stays in this process's environment, which
its workers and its jobs inherit.
"""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

HIDDEN = "***"
# `user:password@host`, or for HTTP `token@host`. In `host:8080/name@2`, the colon opens a port.
# An address that was taken for a path has lost one of its two slashes.
_LOGIN = re.compile(
    r"(?:(?<=://)|(?<=:///)|(?<=\w\w:/))(?P<user>[^\s/:?#]*:)(?!:|\d+/)(?:[^\s/]*|[^\s@]*)(?P<host>@[^\s/?,'\"\]]*)"
    r"|(?:(?<=http://)|(?<=https://)|(?<=http:/)|(?<=https:/))[^\s/:?#]+(?P<only_host>@[^\s/?,'\"\]]*)"
)
# A list of addresses may follow, as in `[a://b?c=d, e://f]`.
_QUERY = re.compile(r"(?P<path>:/[^\s?]*\?)(?P<query>(?:(?!['\",]+\w+://)[^\s\"])*[^\s'\",.:\]})])")
_SECRET_NAME = re.compile(r"sig|token|key|secret|pass|pwd|auth|cred|code|jwt|mac|session", re.IGNORECASE)
# Whatever its name, so long a value is no switch such as `download=true`.
LONG_VALUE = 16


def conceal(value: Any) -> Any:
    """Text or nested plain data, with each address's secrets hidden."""
    return map_text(lambda text: _QUERY.sub(_hide_query, _LOGIN.sub(_hide_login, text)), value)


def reveal(value: Any) -> Any:
    """Undo `conceal`, for the secrets that this process was given."""

    def real(found: re.Match[str]) -> str:
        return os.environ.get(_variable(found[0]), found[0])

    return map_text(lambda text: _LOGIN.sub(real, _QUERY.sub(real, text)), value)


def map_text(change: Callable[[str], str], value: Any) -> Any:
    """Nested plain data, with each text in it changed."""
    if isinstance(value, str):
        return value if (changed := change(value)) == value else type(value)(changed)
    if isinstance(value, Mapping):
        return {map_text(change, key): map_text(change, inner) for key, inner in value.items()}
    return type(value)(map_text(change, one) for one in value) if type(value) in (list, tuple) else value


def _hide_login(found: re.Match[str]) -> str:
    return _kept(found[0], lambda mark: (found["user"] or "") + mark + (found["host"] or found["only_host"]))


def _hide_query(found: re.Match[str]) -> str:
    def hidden(pair: str, mark: str) -> str:
        name, equals, value = pair.partition("=")
        if not equals:
            return mark if len(name) >= LONG_VALUE else pair
        return f"{name}={mark}" if _SECRET_NAME.search(name) or len(value) >= LONG_VALUE else pair

    if HIDDEN in found["query"]:
        return found[0]
    pairs = found["query"].split("&")
    return _kept(found[0], lambda mark: found["path"] + "&".join(hidden(pair, mark) for pair in pairs))


def _kept(real: str, with_mark: Callable[[str], str]) -> str:
    """Addresses that differ only in their secrets get numbered marks."""
    if re.search(r"\*\*\*\d*@[^/?]*$", real):
        return real
    forms = (with_mark(f"{HIDDEN}{number if number > 1 else ''}") for number in count(1))
    return next(one for one in forms if one == real or os.environ.setdefault(_variable(one), real) == real)


def _variable(hidden: str) -> str:
    return f"ATTNLAB_SECRET_{hashlib.sha256(hidden.encode(errors='replace')).hexdigest()[:16]}"
