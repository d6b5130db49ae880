"""A model's files, in a folder or on the hub. A cached file is never downloaded again."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from attention import ConfigError, require

# The last two are fetched last, so that an interrupted download is not taken for a whole one.
_TOKENIZER_FILES = (
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "tokenizer_config.json",
    "generation_config.json",
    "tokenizer.json",
)
TEMPLATES = "additional_chat_templates"


def is_settings_file(name: str) -> bool:
    """Whether a model describes itself in this file, which then belongs in its exports."""
    is_template = re.fullmatch(rf"{TEMPLATES}/[\w-]+\.jinja", name) is not None
    return is_template or name in ("config.json", *_TOKENIZER_FILES[:-1])


def is_hub_id(reference: str) -> bool:
    """`OWNER/NAME`, unless it looks more like a mistyped path."""
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", reference) and not reference.endswith(".ckpt")
    return bool(shaped) and not Path(reference).parent.exists()


@dataclass(frozen=True)
class Repository:
    """The files of one model.

    Attributes:
        name: The path or hub id that the user gave.
        folder: The folder of the files that are already on disk.
        revision: The commit that a hub model's other files come from, so that all belong together.
    """

    name: str
    folder: Path
    revision: str | None = None

    @classmethod
    def from_hub(cls, name: str) -> Self:
        config = _fetch(name, "config.json", "main")
        if config is None:
            raise ConfigError(f"{name} is neither a local path nor a hub model with a config.json.")
        return cls(name, config.parent, revision=config.parent.name)

    def has(self, filename: str) -> bool:
        """Whether the model has this file. It is not downloaded."""
        if (self.folder / filename).is_file():
            return True
        return self.revision is not None and _is_on_hub(self.name, filename, self.revision)

    def file(self, filename: str) -> Path:
        """The file's local path. It is downloaded if necessary."""
        require(Path(filename).name == filename, f"{self.name} names a file outside its folder: {filename}.")
        if self.revision is not None:
            _fetch(self.name, filename, self.revision)
        require((self.folder / filename).is_file(), f"{self.name} has no {filename}.")
        return self.folder / filename

    def read_json(self, filename: str) -> dict[str, Any]:
        path = self.file(filename)
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise ConfigError(f"Cannot read {path}: {error}. Restore it from a copy.") from error

    def read_settings(self) -> dict[str, str]:
        """The text of each settings file that is on disk, by name."""
        paths = sorted([*self.folder.glob("*"), *self.folder.glob(f"{TEMPLATES}/*")])
        names = filter(is_settings_file, (path.relative_to(self.folder).as_posix() for path in paths))
        return {name: (self.folder / name).read_text("utf-8-sig", errors="replace") for name in names}

    def fetch_tokenizer(self) -> None:
        """Bring the tokenizer and the settings that go with it into `folder`."""
        if self.revision is not None:
            from huggingface_hub import try_to_load_from_cache

            # The cache also remembers that a file does not exist.
            if not all(
                try_to_load_from_cache(self.name, f, revision=self.revision) for f in _TOKENIZER_FILES[-3:]
            ):
                for filename in _TOKENIZER_FILES:
                    _fetch(self.name, filename, self.revision)
        require(
            self.has("tokenizer.json"),
            f"{self.name} has no tokenizer.json. transformers writes one with `tokenizer.save_pretrained`.",
        )


def _fetch(name: str, filename: str, revision: str) -> Path | None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if cached := try_to_load_from_cache(name, filename, revision=revision):
        return Path(cached) if isinstance(cached, str) else None
    # Asked first, since a download retries for long before it gives up on the network.
    if not _is_on_hub(name, filename, revision):
        return None
    try:
        return Path(hf_hub_download(name, filename, revision=revision))
    except Exception as error:  # The network's errors have no common base class.
        raise ConfigError(f"Cannot download {filename} of {name}: {_reason(error)}. Try again.") from error


def _is_on_hub(name: str, filename: str, revision: str) -> bool:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import GatedRepoError

    try:
        get_hf_file_metadata(hf_hub_url(name, filename, revision=revision))
    except GatedRepoError as error:
        raise ConfigError(
            f"{name} is gated. Ask for access at https://huggingface.co/{name}, then run `hf auth login`."
        ) from error
    except Exception as error:  # The network's errors have no common base class.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status == 404:
            return False
        if status in (401, 403):
            raise ConfigError(
                f"{name} is neither a local path nor a hub model that you may read. "
                "Check the spelling, or run `hf auth login` if it is private."
            ) from error
        raise ConfigError(
            f"{name} is not a local path, its {filename} is not in the cache, and the hub cannot be reached: "
            f"{_reason(error)}. Check the network and HF_HUB_OFFLINE, or give a folder."
        ) from error
    return True


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0][:200] or type(error).__name__
