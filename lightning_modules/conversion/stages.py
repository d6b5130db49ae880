"""The stages before distillation: each layer's start and its matching, and the loss after each."""

import math
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from attention import Attention
from datamodules import Corpus
from datamodules.io.atomic import replacing
from datamodules.progress import progress, say
from decoder import Architecture, Decoder
from decoder.construction import build_group
from decoder.conversion.calibration import Calibration
from decoder.conversion.matching import Example, match, start
from decoder.conversion.target import converted_layers
from decoder.description import skeleton
from decoder.kernels import choose_kernels
from decoder.loss import require_finite
from lightning_modules.checkpoints.files import is_intact
from lightning_modules.distillation import frozen_dtype
from lightning_modules.hardware.matmul import matmul_library, using_library
from lightning_modules.models import StoredModel

# The tokens of a matching step, and of a batch in validation.
MATCH_TOKENS, VALIDATION_TOKENS = 512, 2048
HELD_OUT_SHARE = 1 / 8

Record = dict[str, Any]


@dataclass(frozen=True)
class Stages:
    """Runs on one device.

    Attributes:
        student: The source's architecture, with the new attention.
        folder: Keeps each finished part, so that another process or a later command need not repeat it.
    """

    source: StoredModel
    student: Architecture
    data: Corpus
    match_steps: int
    match_lr: float
    calibration_tokens: int
    document_mask: bool
    kernel: str
    seed: int
    device: torch.device
    dtype: torch.dtype
    folder: Path | None = None

    def run(self) -> Record:
        """`weights` has those of the converted layers' attentions, and `facts` the summary's entries."""
        with using_library(matmul_library(self.device)):
            return self._kept("converted", self._convert)

    def _convert(self) -> Record:
        decoder = self.source.load(self.device, dtype=frozen_dtype(self.device, self.dtype))
        backend = choose_kernels(self.student, self.kernel, self.device, self.dtype).backend
        loss = self._kept("teacher_loss", partial(self._loss, "teacher_loss", decoder))
        facts = dict.fromkeys(("teacher_loss", "start_loss", "matched_loss"), loss["loss"])
        layers: dict[int, Record] = {}
        if converted := converted_layers(self.source.architecture, self.student):
            count = max(math.ceil(self.calibration_tokens / max(MATCH_TOKENS, self.data.context)), 2)
            drawn = islice(self._data(MATCH_TOKENS).train_dataloader(), count)
            batches = list(
                map(self._inputs, progress("Drawing calibration text", drawn, unit="batch", total=count))
            )
            calibration = Calibration(decoder, batches, backend, self._precision)
            walk = islice(enumerate(calibration.layers()), converted[-1] + 1)
            for layer, examples in progress("Converting layers", walk, unit="layer", total=converted[-1] + 1):
                attention = decoder.blocks[layer].attention
                if layer in converted:
                    layers[layer] = self._kept(
                        f"layer_{layer}", partial(self._layer, layer, attention, examples)
                    )
                    attention = self._attention(layer, layers[layer]["matched"])
                if layer == 0 and any(self._reads_first_memory()):
                    calibration.remember_first_layer(attention, examples)
            # The teacher's decoder becomes the student, so that only one model is in memory.
            decoder.architecture, decoder.backend = self.student, backend
            for stage in ("start", "matched") if self.match_steps else ("start",):
                for layer, record in layers.items():
                    decoder.blocks[layer].attention = self._attention(layer, record[stage])
                loss = self._kept(f"{stage}_loss", partial(self._loss, f"{stage}_loss", decoder))
                facts |= {f"{stage}_loss": loss["loss"], "matched_loss": loss["loss"]}
        weights = {
            f"blocks.{layer}.attention.{name}": t
            for layer, one in layers.items()
            for name, t in one["matched"].items()
        }
        return {
            "weights": weights,
            "facts": facts | {"layer_errors": [one["errors"] for one in layers.values()]},
        }

    def _layer(self, layer: int, teacher: Attention, examples: list[Example]) -> Record:
        student, held_out = self._attention(layer), math.ceil(HELD_OUT_SHARE * len(examples))
        torch.manual_seed(self.seed + layer)  # For a plugin's dropout.
        how = start(student, teacher, examples[held_out:])
        started = _state(student)
        errors = match(student, examples[held_out:], examples[:held_out], self.match_steps, self.match_lr)
        about = {"layer": layer, "attention": self.student.attention.at(layer).name, "start": how}
        about |= dict(zip(("start_error", "matched_error"), errors, strict=True))
        return {"start": started, "matched": _state(student), "errors": about}

    def _attention(self, layer: int, weights: dict[str, Tensor] | None = None) -> Attention:
        (block,) = build_group(self.student, range(layer, layer + 1), self.seed)
        if weights is not None:
            block.attention.load_state_dict(weights)
        return block.attention.to(self.device).eval()

    def _reads_first_memory(self) -> Iterable[bool]:
        return (block.attention.reads_first_memory for block in skeleton(self.student).blocks)

    @torch.no_grad()
    def _loss(self, name: str, decoder: Decoder) -> Record:
        nats, tokens = 0.0, 0
        for batch in progress(
            f"Measuring {name}", self._data(VALIDATION_TOKENS).val_dataloader(), unit="batch"
        ):
            ids, positions = self._inputs(batch)
            with self._precision():
                nats += float(decoder.loss(ids.to(self.device), batch["targets"].to(self.device), positions))
            tokens += int((batch["targets"] >= 0).sum())
        require_finite(torch.tensor(nats), self.dtype)
        say(f"{name} {nats / tokens:.4f}")
        return {"loss": nats / tokens}

    def _inputs(self, batch: Any) -> tuple[Tensor, Tensor | None]:
        for ids in (batch["inputs"], batch["targets"]):
            self.source.require_embedded(ids)
        return batch["inputs"], batch["positions"] if self.document_mask else None

    def _data(self, tokens: int) -> Corpus:
        """The run's text in batches of about so many tokens, whatever its devices."""
        data = copy(self.data)
        data.trainer, data.batch_size, data.num_workers = None, max(tokens // data.context, 1), 0
        return data

    def _precision(self) -> torch.autocast:
        half = self.dtype.itemsize == 2
        return torch.autocast(self.device.type, self.dtype if half else None, enabled=half)

    def _kept(self, name: str, work: Callable[[], Record]) -> Record:
        if self.folder is None:
            return work()
        path = self.folder / f"{name}.ckpt"
        if path.exists() and is_intact(path):
            return dict(torch.load(path, weights_only=True))
        record = work()
        with replacing(path) as file:
            torch.save(record, file)
        return record


def _state(module: nn.Module) -> dict[str, Tensor]:
    return {name: t.detach().to("cpu", copy=True) for name, t in module.state_dict().items()}
