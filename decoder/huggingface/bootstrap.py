"""Finds the installed attnlab. `lightning export` copies this file into a model's folder."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

from transformers import PreTrainedConfig


def _import_modeling() -> ModuleType:
    """Python searches the working folder first, and that may well hold an attention.py of its own."""
    homes = [entry for entry in sys.path if Path(entry, "decoder/huggingface/modeling.py").is_file()]
    if not homes:
        raise ImportError("This model needs the package attnlab. Install it.")
    for name in ("attention", "decoder"):
        if name in sys.modules and not hasattr(sys.modules[name], "__path__"):
            raise ImportError(f"This model needs attnlab's `{name}`, but {sys.modules[name]} has that name.")
    sys.path.insert(0, homes[0])
    try:
        return import_module("decoder.huggingface.modeling")
    finally:
        sys.path.remove(homes[0])


modeling = _import_modeling()


class AttnlabConfig(PreTrainedConfig):  # type: ignore[no-untyped-call]
    model_type = "attnlab"
