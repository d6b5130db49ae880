"""What the harness's RULER tasks (Hsieh et al., arXiv 2404.06654) need beyond its other tasks."""

import re
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from typing import Any
from unittest.mock import patch

from attention import require
from datamodules import Tokenizer

LENGTHS, DEFAULT_LENGTHS = "max_seq_lengths", (4096,)
# The tokens that SmolLM2 takes for this text are the unit of `SMALLEST`.
FILLER, FILLER_TOKENS = "The grass is green. The sky is blue. The sun is yellow. Here we go.", 19
# These loop for ever if their smallest prompt does not fit. For each: its fixed tokens, and those of text.
SMALLEST = {"vt_utils": (530, 170), "cwe_utils": (120, 390), "fwe_utils": (50, 100)}
# Variable tracking puts an example of at most so many tokens first, whatever the length.
EXAMPLE_TOKENS = 470


def generators_of(manager: Any, task: str) -> dict[str, dict[str, Any]]:
    """RULER's modules that make this task's examples, each with the metadata that the task gives it."""
    from lm_eval.tasks._yaml_loader import load_yaml

    path = task in manager.task_index and manager.task_index[task].yaml_path
    config = load_yaml(path, resolve_func=False) if path else {}
    if isinstance(members := config.get("task"), list):
        names = (one.get("task") if isinstance(one, dict) else one for one in members)
        found = (generators_of(manager, name) for name in names if isinstance(name, str) and name != task)
        return {module: metadata for one in found for module, metadata in one.items()}
    function = re.search(r"tasks\Wruler\W(\w+)\.\w+$", str(config.get("custom_dataset")))
    return {function[1]: config.get("metadata") or {}} if function else {}


def require_room(task: str, module: str, lengths: Iterable[int], tokenizer: Tokenizer) -> None:
    fixed, text = SMALLEST.get(module, (0, 0))
    text = round(text * len(tokenizer.encode(FILLER)) / FILLER_TOKENS)
    require(
        module != "vt_utils" or text <= EXAMPLE_TOKENS,
        f"The example of {task} does not fit its 500 tokens, since this tokenizer's tokens are so short.",
    )
    require(
        min(lengths) >= fixed + text,
        f"The task {task} needs a length of at least {fixed + text:,} tokens, not {min(lengths):,}. "
        "Raise `context`, or take a model that was trained on longer text.",
    )


@cache
def import_without_download() -> None:
    """Every task imports a module that fetches NLTK's sentence splitter, which only those on essays use."""
    with patch("nltk.download"), patch("builtins.print"):
        module: Any = import_module("lm_eval.tasks.ruler.prepare_niah")
    split, download = module.sent_tokenize, cache(module.download_nltk_resources)

    def sentences(text: str) -> Any:
        download()
        return split(text)

    module.sent_tokenize = sentences
