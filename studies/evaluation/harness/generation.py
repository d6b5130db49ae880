"""Generation under a model's and a task's settings, which mean what they mean to the harness's `hf` model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, StoppingCriteriaList

from attention import ConfigError
from datamodules.errors import first_line
from decoder import Decoder, Sampling
from decoder.generation.decoding import generate_ids
from decoder.huggingface.modeling import DecoderForCausalLM
from decoder.loss import require_finite
from studies.evaluation.task import LoadedModel

_DEFAULTS = {"top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0, "num_beams": 1}
# The settings that attnlab's own batched decoding follows.
_OWN = {*_DEFAULTS, "do_sample", "temperature", "max_new_tokens"}
# A model's settings that the harness overrides, or that do not change a text.
_IDLE = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_length", "do_sample", "use_cache"),
    *("cache_implementation", "return_dict_in_generate", "transformers_version", "_from_model_config"),
)


@dataclass(frozen=True)
class Writer:
    """Continues prompts for one task.

    Attributes:
        room: The task's `max_gen_toks`.
        options: Its other settings for transformers' `generate`.
    """

    model: LoadedModel
    stops: Sequence[str]
    room: int
    options: Mapping[str, Any]

    def __call__(self, prompts: Sequence[list[int]], seed: int) -> list[list[int]]:
        settings = self._settings
        if settings.keys() - _OWN or settings["num_beams"] != 1:
            return [self._by_transformers(prompt, seed + n) for n, prompt in enumerate(prompts)]
        sampled: dict[str, Any] = {}
        if settings["do_sample"]:
            sampled = {key: settings[key] for key in ("temperature", "top_p")}
            sampled["top_k"] = settings["top_k"] or None
        sampling = Sampling(**sampled, seed=seed, repetition_penalty=settings["repetition_penalty"])
        written: list[list[int]] = [[] for _ in prompts]
        room = settings.get("max_new_tokens", self.room)
        for step in generate_ids(self.model.decoder, prompts, room, sampling, lambda _, ids: self._ends(ids)):
            for row, token in step.items():
                written[row].append(token)
        return written

    @cached_property
    def _settings(self) -> dict[str, Any]:
        files = self.model.source_files
        stored = json.loads(files.get("generation_config.json") or files.get("config.json", "{}"))
        known = vars(GenerationConfig()).keys() - _IDLE  # type: ignore[no-untyped-call]
        stored = {key: value for key, value in stored.items() if key in known}
        given = (one for settings in (stored, self.options) for one in settings.items())
        found = _DEFAULTS | {key: value for key, value in given if value is not None}
        return found | {"temperature": (found["do_sample"] and found.get("temperature")) or 1.0}

    @cached_property
    def _reach(self) -> dict[str, int]:
        """In how many of the newest tokens the harness looks for each stop string."""
        return {stop: len(self.model.tokenizer.encode(stop)) + 2 for stop in self.stops}

    def _ends(self, ids: list[int]) -> bool:
        return ids[-1] in self.model.tokenizer.stop_ids or self._spells_a_stop(ids)

    def _spells_a_stop(self, ids: list[int]) -> bool:
        decode = self.model.tokenizer.backend.decode
        return any(stop in decode(ids[-n:], skip_special_tokens=False) for stop, n in self._reach.items())

    def _by_transformers(self, prompt: list[int], seed: int) -> list[int]:
        """One prompt at a time, since padding would count as text in a ban on repeats or a least length."""
        tokenizer, decoder = self.model.tokenizer, self.model.decoder
        ids = torch.tensor([prompt], device=decoder.head_weight.device)

        def ends(rows: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            found = self._spells_a_stop(rows[0, len(prompt) :].tolist())  # The harness asks the best beam.
            return torch.tensor(found, device=rows.device).expand(len(rows))

        lengths = {} if "max_new_tokens" in self._settings else {"max_length": len(prompt) + self.room}
        tokens = {"eos_token_id": list(tokenizer.stop_ids), "pad_token_id": tokenizer.eos_id}
        torch.manual_seed(seed)
        try:
            written = _Generator(decoder).generate(
                ids,
                attention_mask=torch.ones_like(ids),
                stopping_criteria=StoppingCriteriaList([ends]),
                **lengths | tokens | self._settings,
            )
        except ConfigError:
            raise
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"transformers refuses the generation settings: {first_line(error)}."
            ) from error
        return list(written[0, len(prompt) :].tolist())


class _Generator(DecoderForCausalLM):  # type: ignore[no-untyped-call]
    """Lends transformers' `generate` to a decoder that is already loaded."""

    def __init__(self, decoder: Decoder) -> None:
        PreTrainedModel.__init__(self, PreTrainedConfig.from_dict({"vocab_size": len(decoder.head_weight)}))
        self.decoder = decoder
        self.register_forward_hook(
            lambda _, given, result: require_finite(result.logits, result.logits.dtype)
        )
