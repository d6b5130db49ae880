"""A language model whose first weights are those of another model, converted to its attention."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Tensor

from attention import Recipe, require
from attention.plugins.loading import name_for
from attention.plugins.recipe import entries_of
from attention.spec import Init
from datamodules import Corpus
from datamodules.cache import digest
from datamodules.interface import TokenData
from datamodules.roles import Input
from decoder import describe
from decoder.conversion.target import KEEP, converted_layers, target_attention, target_window
from lightning_modules.checkpoints.arguments import architecture_of
from lightning_modules.checkpoints.format import KEY, Checkpoint
from lightning_modules.checkpoints.settings import require_same_weights
from lightning_modules.conversion.stages import Stages
from lightning_modules.language_model import LanguageModel
from lightning_modules.models import StoredModel, open_model

# Matching moves a parameter by a share of its size, so none may start at zero.
INIT: Init = "fan_in"
# Their residual stream is held in memory.
MAX_CALIBRATION_TOKENS = 2**25


class Conversion(LanguageModel):
    """Starts each layer close to the source's, matches its output, and then trains as any other model.

    Args:
        source: The MODEL to convert. It is also the `teacher`, unless that is given.
        match_steps: Steps in which each layer learns the output of the source's layer.
        match_lr: Their peak rate, as a share of each parameter's size. A layer that starts close takes less.
        calibration_tokens: The training tokens that the start and the matching use.

    Attributes:
        facts: The losses and the layers' errors, once it is converted.
    """

    def __init__(
        self,
        source: Input[str | None] = None,
        match_steps: int = 100,
        match_lr: float = 0.02,
        calibration_tokens: int = 32_768,
        **kwargs: Any,
    ) -> None:
        require(source, "A conversion needs `model.source`, the MODEL to convert.")
        require(match_steps >= 0, f"`model.match_steps` must be 0 or more, not {match_steps}.")
        require(0 < match_lr < math.inf, f"`model.match_lr` must be positive, not {match_lr}.")
        require(
            0 < calibration_tokens <= MAX_CALIBRATION_TOKENS,
            f"`model.calibration_tokens` must be positive, and {MAX_CALIBRATION_TOKENS:,} at most.",
        )
        # With `pretrained`, the weights are those of a finished conversion, and the source need not exist.
        stored = None if dict(kwargs).get("pretrained") else open_model(str(source))
        kwargs |= _network(stored, str(source), kwargs) if stored else {}
        super().__init__(**kwargs)  # jsonargparse finds the further flags by this very line.
        self._source, self.facts = stored, dict[str, Any]()
        self.matching: dict[str, Any] = {
            "match_steps": match_steps,
            "match_lr": match_lr,
            "calibration_tokens": calibration_tokens,
        }
        self.hparams.update(source=str(source), **self.matching)
        self._needs_converting = stored is not None
        if stored:
            self._take_over(stored)

    def bind(self, data: TokenData) -> None:
        require(isinstance(data, Corpus), "A conversion needs text: its data class must be Corpus.")
        super().bind(data)

    def _describe(self, context: int, vocabulary: int) -> None:
        super()._describe(context, self._source.architecture.vocab_size if self._source else vocabulary)

    @cached_property
    def _source_digest(self) -> list[str]:
        return [self._source.digest()] if self._source else []

    def base_weights(self) -> str | None:
        return next(iter(self._source_digest), None) or super().base_weights()

    def teachers(self) -> list[str]:
        return [*self._source_digest, *super().teachers()]

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.convert()

    def skip_conversion(self) -> None:
        """For a run that is about to load its checkpoint."""
        self._needs_converting = False

    def convert(self, folder: Path | None = None) -> None:
        """Find the first weights, on the Trainer's device. In a folder, one rank does that for all."""
        if not self._needs_converting or self._source is None:
            return
        assert isinstance(self.data, Corpus)
        source, dtype = self._source, self.compute_dtype
        settings: dict[str, Any] = self.matching | {
            "document_mask": self.document_mask,
            "kernel": self.kernel,
            "seed": self.seed,
        }
        stages = Stages(
            source,
            self.architecture,
            self.data,
            device=self.trainer.strategy.root_device,
            dtype=dtype,
            **settings,
        )
        if folder is None:
            found = stages.run()
        else:
            code = self.origin and self.origin.digest
            text = [self.data.fingerprint(), self.context, self.data.seed, self.data.scored_bytes]
            key = digest([self._source_digest, self.architecture.to_dict(), code, text, settings, str(dtype)])
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / "lock"):
                found = replace(stages, folder=folder / key[:16]).run()
        before = asdict(describe(source.architecture, self.context))
        sizes = {
            f"teacher_{key}": before[key]
            for key in ("cache_values_per_token", "state_values", "params_total")
        }
        self.facts = found["facts"] | sizes
        changed = tuple(
            f"blocks.{n}.attention." for n in converted_layers(source.architecture, self.architecture)
        )
        weights = _Replaced(source.weights(), changed, found["weights"])
        self.pretrained = replace(
            source, architecture=self.architecture, weights=lambda: weights, checkpoint={}, seed=self.seed
        )
        self._needs_converting = False

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY]["conversion"] = self.facts

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().on_load_checkpoint(checkpoint)
        self.facts = checkpoint[KEY].get("conversion", {})


def _network(source: StoredModel, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `LanguageModel` that follow from the source."""
    theirs = source.architecture
    groups, init = given.get("layer_groups", {}), given.get("init") or INIT
    wanted = architecture_of(None, given.get("shape", {}), groups, given.get("window"), init, theirs)
    require_same_weights(wanted, theirs, name)
    require(len(theirs.groups) == theirs.shape.layers, f"{name} has layer groups, which cannot be converted.")
    attention = given.get("attention") or KEEP
    entries = []
    for one in entries_of(attention) or [attention]:
        entry = (
            one.to_dict()
            if isinstance(one, Recipe)
            else dict(one)
            if isinstance(one, Mapping)
            else {"name": one}
        )
        entries.append(entry | {"name": KEEP if entry["name"] == KEEP else name_for(entry["name"])})
    masks = source.document_mask if given.get("document_mask") is None else given["document_mask"]
    recipe = target_attention(theirs, entries)
    window = given.get("window") or target_window(theirs, recipe)
    settings = wanted.to_dict() | {"attention": recipe.to_dict(), "window": window}
    del settings["vocab_size"]
    return settings | {
        "document_mask": masks,
        "teacher": given.get("teacher", name),
        "tokenizer": source.tokenizer,
    }


class _Replaced(Mapping[str, Tensor]):
    """Stored weights, with others in place of those under some prefixes. Each is read only when asked for."""

    def __init__(
        self, stored: Mapping[str, Tensor], prefixes: tuple[str, ...], new: dict[str, Tensor]
    ) -> None:
        self._stored, self._new = stored, new
        self._names = [*(name for name in stored if not name.startswith(prefixes)), *new]

    def __getitem__(self, name: str) -> Tensor:
        return self._new[name] if name in self._new else self._stored[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
