"""The networks that are timed: the 124M shape on a GPU, and a tiny one on a CPU."""

import copy
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

import torch
import torch._dynamo.config
import torch._inductor.config
import yaml

from attention import Recipe
from attention.kernels.selection import AUTO
from benchmarks.gpu.kit import ROOT
from decoder import Architecture, Decoder, Shape
from decoder.kernels import choose_kernels, tasks_of
from lightning_modules.optim.optimizer import OptimizerSettings
from studies.bench.workloads import TrainingStep

BASELINE = "mha"
DTYPE = torch.bfloat16


def kernels_for(attention: str, device: torch.device) -> tuple[str, ...]:
    """The fast kernel for this attention, on a GPU that has its library, and then the portable one."""
    fast, portable = AUTO[tasks_of(Scale.on(torch.device("cpu")).architecture(attention))[0]]
    usable = device.type == "cuda" and fast != portable and (fast != "fla" or find_spec("fla"))
    return (fast, portable) if usable else (portable,)


@dataclass(frozen=True)
class Scale:
    """A network's shape, and its optimizer step of `accumulation` micro-batches of `rows` sequences."""

    shape: Shape
    vocabulary: int
    context: int
    rows: int
    accumulation: int

    @classmethod
    def on(cls, device: torch.device) -> "Scale":
        if device.type == "cpu":
            return cls(Shape(layers=2, width=32, heads=4), vocabulary=64, context=16, rows=2, accumulation=2)
        config = yaml.safe_load((ROOT / "configs/scale/124m.yaml").read_text())
        data, rows = config["data"], config["micro_batch_size"]
        accumulation = data["batch_size"] // rows
        return cls(Shape(**config["model"]["shape"]), data["vocab_size"], data["context"], rows, accumulation)

    def architecture(self, attention: str) -> Architecture:
        return Architecture(Recipe.parse(attention), self.vocabulary, self.shape, init="fan_in")

    def __str__(self) -> str:
        return f"{self.shape.layers} layers of width {self.shape.width}, context {self.context}"


@dataclass(frozen=True)
class Case:
    """One way to run one attention. With `documents`, a row holds several that do not see each other."""

    attention: str
    kernel: str
    compiled: bool = False
    documents: bool = True

    def __str__(self) -> str:
        name = f"{self.attention}, {self.kernel}, {'compiled' if self.compiled else 'eager'}"
        return name if self.documents else f"{name}, one document a row"

    def decoder(self, scale: Scale, device: torch.device) -> Decoder:
        """If the case is compiled, the caller compiles the part that it times."""
        decoder = copy.deepcopy(_initialized(self.attention, scale)).to(device)
        decoder.backend = choose_kernels(decoder.architecture, self.kernel, device, DTYPE).backend
        if self.compiled:
            torch.compiler.reset()  # Or the cases together would reach the limit of recompilations.
            # Past that limit, torch would run eagerly under the name of a compiled row.
            torch._dynamo.config.fail_on_recompile_limit_hit = True
            # Launch settings that were tuned while other processes shared the GPU must not be kept.
            torch._inductor.config.autotune_local_cache = False
        return decoder

    def training_step(self, scale: Scale, device: torch.device) -> TrainingStep:
        decoder = self.decoder(scale, device)
        decoder.fixed_shapes = True  # As `fit` sets it for a corpus.
        if self.compiled:
            decoder.compile_parts()
        return TrainingStep(decoder, OptimizerSettings(), scale.rows, scale.context, DTYPE, self.documents)


@cache
def _initialized(attention: str, scale: Scale) -> Decoder:
    """Drawing the first weights takes longer than a measurement."""
    return Decoder(scale.architecture(attention))
