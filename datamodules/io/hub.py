"""Data sets and tokenizers on the Hugging Face hub. Its errors have no common base class."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from datamodules.errors import DataError, first_line

TIMEOUT_SECONDS = 10
TOKENIZER_FILES = [
    *("added_tokens.json", "chat_template.jinja", "config.json", "special_tokens_map.json"),
    *("tokenizer.json", "tokenizer_config.json"),
]


@contextmanager
def hub_dataset(name: str, subset: str | None, **options: Any) -> Iterator[Any]:
    """What `datasets.load_dataset` gives. A failure, also while its rows stream in, becomes a DataError."""
    import datasets

    with hub_errors(name, options.get("revision")):
        yield datasets.load_dataset(name, subset, **options)


@contextmanager
def hub_errors(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:
        if not Path(name).exists():
            require_on_hub(name, revision)
        raise DataError(
            f"Cannot load {name}: {first_line(error)}. Check `data.subset`, `data.split` and the connection."
        ) from error


def require_on_hub(name: str, revision: str | None = None) -> str | None:
    """Returns the commit. It is one short request: `datasets` is slow to import, and retries for long."""
    import huggingface_hub

    try:
        found = huggingface_hub.dataset_info(name, revision=revision, timeout=TIMEOUT_SECONDS)
    except Exception as error:
        raise DataError(
            f"{name} is neither a local path nor a data set that the Hugging Face hub serves "
            f"({first_line(error)}). Check the spelling, or the connection and `hf auth login`."
        ) from error
    return getattr(found, "sha", None)


def tokenizer_folder(name: str) -> Path:
    """From the hub's cache if it is there, so that a second run needs no network."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        cached, settings = (try_to_load_from_cache(name, file) for file in TOKENIZER_FILES[-2:])
        if isinstance(cached, str) and settings:
            return Path(cached).parent
        # One at a time and in order of name, so that an interrupted download is not taken for a whole one.
        return Path(snapshot_download(name, allow_patterns=TOKENIZER_FILES, max_workers=1))
    except Exception as error:
        raise DataError(
            f"{name} is neither a local path nor a hub model with a tokenizer.json ({first_line(error)}). "
            "Check `data.tokenizer`, or the connection and `hf auth login`."
        ) from error
