"""Writes a MODEL as a Hugging Face folder."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from attention import ConfigError, require
from datamodules import Tokenizer
from datamodules.io.atomic import staged, write_text
from decoder.check.gate import BATCHED_DECODING, BATCHES
from decoder.huggingface import FORMAT, custom_form, native_form, write_weights
from decoder.huggingface.export_config import merge_config
from decoder.huggingface.repository import is_settings_file
from lightning_modules.checkpoints.dtype import DType
from lightning_modules.checkpoints.format import KEY
from lightning_modules.errors import RunError
from lightning_modules.migrations.texts import whole_history
from lightning_modules.models import TRAINED_ON_FILE, StoredModel, open_model
from lightning_modules.records.caveats import UNCHECKED

_GENERATION_KEYS = (
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "max_length"),
)
_PLAIN_TOKENIZER = '''"""Keeps AutoTokenizer from replacing the rules in tokenizer.json with Qwen's."""

from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    pass
'''


def export_model(
    reference: str | Path, out: str | Path, skip_check: bool = False, dtype: DType = "float32"
) -> dict[str, Any]:
    """Write a native folder if the model has that form, else one with custom code. Returns its config."""
    with _new_folder(Path(out).expanduser().resolve()) as folder:
        stored = open_model(reference)
        found = stored.check(BATCHES + BATCHED_DECODING, skip_check)
        decoder, tokenizer = stored.load(dtype=dtype), stored.tokenizer
        source = stored.source_files
        native = native_form(decoder, _settings(source, "config.json"), stored.weights())
        form = native or custom_form(decoder)
        config = _config(
            stored, form.config | {"dtype": str(decoder.head_weight.dtype).removeprefix("torch.")}
        )
        history = whole_history(stored)
        config[KEY] |= {"caveats": found, "trained_on": bool(stored.trained_on or history.progress)}
        config[KEY] |= {"check_skipped": True} if UNCHECKED in found else {}
        if config[KEY]["trained_on"]:
            seen = {"questions": sorted(stored.trained_on), "text": history.to_json()}
            _write_json(folder / TRAINED_ON_FILE, seen)
        _write_json(folder / "config.json", config)
        _write_json(folder / "generation_config.json", _generation_config(stored, config))
        write_tokenizer(folder, tokenizer, config, source)
        for filename, code in form.code.items():
            (folder / filename).write_bytes(code)
        write_weights(form.weights, folder)
    return config


def _config(stored: StoredModel, written: dict[str, Any]) -> dict[str, Any]:
    source = _settings(stored.source_files, "config.json")
    ours = {"format": FORMAT, "document_mask": stored.document_mask, **written.get(KEY, {})}
    special = {"bos_token_id": stored.tokenizer.bos_id, "eos_token_id": list(stored.tokenizer.stop_ids)}
    sizes = {"max_position_embeddings": stored.context}
    return special | merge_config(source, written) | sizes | {KEY: ours}


def _generation_config(stored: StoredModel, config: dict[str, Any]) -> dict[str, Any]:
    # Without this file, transformers reads these from config.json. A model from attnlab has no pad_token_id:
    # `generate` could take the end of text that opens a prompt for padding, and mask it.
    settings = _settings(stored.source_files, "generation_config.json") or {
        key: config[key] for key in _GENERATION_KEYS if key in config
    }
    stops = settings.get("eos_token_id")
    if stored.tokenizer.eos_id not in (stops if isinstance(stops, list) else [stops]):
        settings["eos_token_id"] = list(stored.tokenizer.stop_ids)  # Training ends each text with it.
    return settings


def _settings(files: Mapping[str, str], name: str) -> dict[str, Any]:
    return dict(json.loads(files.get(name, "{}")))


def write_tokenizer(
    folder: Path, tokenizer: Tokenizer, config: Mapping[str, Any] = {}, source: Mapping[str, str] = {}
) -> None:
    """For `AutoTokenizer`. `config` is the model's, and `source` has the files of the one it comes from."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    if backend.encode("a").ids != [*tokenizer.prefix_ids, *tokenizer.encode("a")]:
        prefix = {"id": "prefix", "ids": list(tokenizer.prefix_ids)}
        prefix["tokens"] = [backend.id_to_token(one) for one in tokenizer.prefix_ids]
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="prefix $A", pair="prefix $A prefix:1 $B:1", special_tokens=[prefix]
        )
    backend.save(str(folder / "tokenizer.json"))

    pad = config.get("pad_token_id")
    pad = pad if isinstance(pad, int) and 0 <= pad < len(tokenizer) else tokenizer.eos_id
    theirs = _settings(source, "tokenizer_config.json")
    settings: dict[str, Any] = {
        "model_input_names": ["input_ids", "attention_mask"],
        "padding_side": "left",
        "clean_up_tokenization_spaces": False,
        # A template that prints the token would change its text if it got one.
        **({} if "pad_token" in (tokenizer.chat_template or "") else {"pad_token": backend.id_to_token(pad)}),
        **tokenizer.special_tokens,
        **{key: value for key, value in theirs.items() if value is not None and key != "auto_map"},
        # A family's own class would replace the rules in tokenizer.json, which the model was trained with.
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    if "bos_token" in theirs and theirs["bos_token"] is None:
        settings["bos_token"] = None
    if config.get("model_type") == "qwen2":
        # For this type alone, transformers overrides `tokenizer_class` unless there is an `auto_map`.
        (folder / "tokenization_plain.py").write_text(_PLAIN_TOKENIZER)
        settings["auto_map"] = {"AutoTokenizer": [None, "tokenization_plain.PlainTokenizer"]}
    _write_json(folder / "tokenizer_config.json", settings)
    # That file would hide the other templates of a list.
    if tokenizer.chat_template is not None and not isinstance(settings.get("chat_template"), list):
        write_text(folder / "chat_template.jinja", tokenizer.chat_template)
    for name in filter(is_settings_file, source):
        if not (folder / name).exists():
            write_text(folder / name, source[name])


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """A sibling that takes the name `out` once it is whole. It replaces a killed export's."""
    partial = None
    try:
        require(out != Path.cwd(), "The export would replace the working folder. Choose a folder inside it.")
        out.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock := out.with_name(f".{out.name}.lock"), timeout=0):
            try:
                is_free = not out.exists() or (out.is_dir() and not any(out.iterdir()))
                require(
                    is_free, f"{out} exists and is not an empty folder. Remove it, or choose another `out`."
                )
                with staged(out) as partial:
                    partial.mkdir()
                    yield partial
            finally:
                lock.unlink(missing_ok=True)
    except Timeout as error:
        raise ConfigError(
            f"Another export is writing {out}. Wait for it, or choose another `out`."
        ) from error
    except (OSError, SafetensorError) as error:
        if partial is None:
            raise ConfigError(f"Cannot create {out}: {error}. Choose another `out`.") from error
        raise RunError(f"Cannot write {out}: {error}.") from error
