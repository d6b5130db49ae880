"""DataModules that turn text or questions into batches of tokens.

The names are imported on first use, since a worker that only tokenises would wait seconds for Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datamodules.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        public = import_module("datamodules.public")
        globals().update({key: getattr(public, key) for key in (*public.__all__, "__all__")})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
