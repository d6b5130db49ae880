"""A tokenizer's files, read by transformers, since its classes amend the rules in tokenizer.json."""

import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers

from datamodules.corpus.documents import END_OF_TEXT
from datamodules.errors import DataError, first_line

USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_MODEL_OPTIONS = ("unk_token", "fuse_unk", "byte_fallback", "ignore_merges", "end_of_word_suffix")


def read_tokenizer(file: Path, pretrained: bool) -> dict[str, Any]:
    """The arguments of `Tokenizer`, from a tokenizer.json and the files beside it."""
    model = _read_settings(file.with_name("config.json"))
    settings = {name: _read_settings(file.with_name(name)) for name in _SETTINGS}
    try:
        backend = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
        theirs = _in_transformers(backend, settings, model.get("model_type", ""))
    except Exception as error:  # `tokenizers` raises the base class.
        raise DataError(
            f"Cannot read a tokenizer from {file}: {first_line(error)}. "
            "Give `data.tokenizer` a tokenizer.json, a folder with one, or a hub id."
        ) from error
    # The token cache knows a tokenizer by its text, so the file's own stays unless the ids could differ.
    if _rules(backend) != _rules(theirs.backend_tokenizer):
        backend = theirs.backend_tokenizer

    eos_id, bos_id = theirs.eos_token_id, theirs.bos_token_id
    if eos_id is None:
        usual = [backend.token_to_id(token) for token in USUAL_END_TOKENS]
        eos_id = _first_token(backend, model.get("eos_token_id"), usual)
        bos_id = _first_token(backend, bos_id, model.get("bos_token_id"))
    if eos_id is None:
        raise DataError(
            f"{file} has no token to end a document with. "
            'Name one in a tokenizer_config.json beside it, as {"eos_token": "..."}.'
        )
    path = file.with_name("chat_template.jinja")
    template = path.read_text(encoding="utf-8-sig") if path.exists() else theirs.chat_template
    found = {
        "backend": backend,
        "eos_id": eos_id,
        "bos_id": bos_id,
        "chat_template": (template.get("default") if isinstance(template, dict) else template) or None,
        "special_tokens": theirs.special_tokens_map,
    }
    if not pretrained:
        return found
    generation = _read_settings(file.with_name("generation_config.json")) or model
    prefix, _ = added_around(theirs.backend_tokenizer)
    return found | {"prefix_ids": prefix, "stop_ids": _listed_ids(generation.get("eos_token_id"))}


def added_around(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that it puts before a text, and those after."""
    backend.no_padding()
    encoding = backend.encode("a")
    own = [place for place, text in enumerate(encoding.sequence_ids) if text == 0]
    return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else ([], [])


def _in_transformers(
    backend: tokenizers.Tokenizer, settings: Mapping[str, Mapping[str, Any]], model_type: str
) -> Any:
    """It gets copies, because it takes no byte-order mark, and no other name for tokenizer.json."""
    from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

    own = dict(settings["tokenizer_config.json"])
    for key, value in own.items():
        if key.endswith("_token") and isinstance(value, dict):
            own[key] = {"__type": "AddedToken", **value}
    with TemporaryDirectory() as folder:
        backend.save(f"{folder}/tokenizer.json", pretty=False)
        for name, content in {**settings, "tokenizer_config.json": own}.items():
            Path(folder, name).write_text(json.dumps(content))
        # `auto_map` names a class in the folder's own code, which is never run.
        if own.get("tokenizer_class") and not own.get("auto_map"):
            config = PreTrainedConfig.from_dict({"model_type": model_type})
            found = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
            # Every Qwen2 is given Qwen's BPE, which makes nonsense of another kind of vocabulary.
            if found.is_fast and type(found.backend_tokenizer.model) is type(backend.model):
                return found
        return PreTrainedTokenizerFast.from_pretrained(folder)


def _rules(backend: tokenizers.Tokenizer) -> list[object]:
    """What decides the ids, beside the vocabulary and the merges."""
    return [
        [part and part.__getstate__() for part in (backend.normalizer, backend.pre_tokenizer)],
        {index: repr(token) for index, token in backend.get_added_tokens_decoder().items()},
        [getattr(backend.model, option, None) or None for option in _MODEL_OPTIONS],
    ]


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, TypeError, ValueError) as error:
        raise DataError(f"Cannot read {path}: {first_line(error)}. Repair or remove it.") from error


def _first_token(backend: tokenizers.Tokenizer, *settings: object) -> int | None:
    return next((one for ids in settings for one in _listed_ids(ids) if backend.id_to_token(one)), None)


def _listed_ids(setting: object) -> list[int]:
    listed = setting if isinstance(setting, list) else [setting]
    return [one for one in listed if isinstance(one, int) and one >= 0]
