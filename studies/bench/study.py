"""Measures each attention and kernel at one shape, in turns."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import torch
from pandas import DataFrame

from attention import require
from attention.plugins.policies import FULL, policies_of
from datamodules.progress import progress
from decoder import compile_decoding
from decoder.check.policies import require_policies
from lightning_modules.callbacks.training_log import peak_flops
from lightning_modules.experiment import Experiment
from lightning_modules.experiment.publishing import publishing
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.runs import check_settings
from lightning_modules.experiment.stages import planned_layout
from lightning_modules.hardware.devices import best_device, gpu_has_bf16
from lightning_modules.hardware.matmul import matmul_library, using_library
from lightning_modules.hardware.memory import is_out_of_memory
from studies.bench import measure
from studies.bench.figure import draw
from studies.bench.measure import Row


@dataclass(frozen=True)
class Bench:
    """What is measured.

    Attributes:
        contexts: Prompt lengths to prefill and decode after.
        decode_batch: Sequences decoded together.
        repeats: How often each is timed. They take turns, so that a drift in the machine's speed hits all.
        device: By default the GPU, if there is one.
        compile_decoding: Time the compiled decoding step, as `generate --compile` runs it.
        kv_cache: Cache policies to time decoding under, beside the full cache.
    """

    contexts: Sequence[int] = (128, 512, 2048)
    decode_batch: int = 4
    repeats: int = 5
    device: str = field(default_factory=best_device)
    compile_decoding: bool = False
    kv_cache: Any = None

    def __post_init__(self) -> None:
        require(
            self.contexts and min(*self.contexts, self.decode_batch, self.repeats) > 0,
            "`contexts`, `decode_batch` and `repeats` take positive numbers.",
        )
        require(not (self.kv_cache and self.compile_decoding), "A step under `kv_cache` cannot be compiled.")


def run_bench(experiments: dict[str, Experiment], bench: Bench, folder: Path) -> dict[str, Any]:
    """Write `bench.png` and `summary.json` for the experiments, by label, and return the summary."""
    run, device = RunFolder(folder), torch.device(bench.device)
    run.require_unused_or("decoding")
    for experiment in experiments.values():
        _require_runnable(experiment, device)
        require_policies(experiment.model.architecture, policies_of(bench.kv_cache), skip_check=True)
    with run.lock(), publishing(folder) as draft:
        tables, too_large = _take_turns(experiments, bench)
        advice = "Lower `data.batch_size`, `contexts` or `decode_batch`."
        require(tables["decoding"], f"Nothing fits in memory. {advice}")
        for row in tables["training"]:
            experiment = experiments[row["label"]]
            peak = peak_flops(device, _dtype(experiment, device))
            row["mfu"] = (
                peak and row["tokens_per_second"] * experiment.model.description.flops_per_token / peak
            )
        facts = {
            "out_of_memory": too_large,
            "threads": torch.get_num_threads(),
            "decode_batch": bench.decode_batch,
            "compile_decoding": bench.compile_decoding,
            "models": {label: experiment.settings["model"] for label, experiment in experiments.items()},
        }
        summary = draft.run.write_summary(tables | facts, device)
        with draft.drawing("bench.png"):
            draw(DataFrame(tables["training"]), DataFrame(tables["decoding"]), draft.path)
        return summary


def _take_turns(experiments: dict[str, Experiment], bench: Bench) -> tuple[dict[str, list[Row]], list[str]]:
    """The two tables, and the labels that ran out of memory. Only one model exists at a time."""
    turns: dict[tuple[str, str, int], list[Row]] = defaultdict(list)
    too_large = set()
    schedule = list(product(range(bench.repeats), experiments.items()))
    for turn, (label, experiment) in progress("Timing", schedule, unit="model"):
        names = {
            "label": label,
            "attention": experiment.attention,
            "kernel": experiment.model.kernel_choice.name,
        }
        try:
            for table, row in _one_turn(experiment, bench, memory=turn == 0 or label in too_large):
                own = label if row.get("kv_cache", FULL) == FULL else f"{label}, {row['kv_cache']}"
                turns[table, own, row["context"]].append(names | row | {"label": own})
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            too_large.add(label)
    tables: dict[str, list[Row]] = {"training": [], "decoding": []}
    for (table, _, _), rows in turns.items():
        tables[table].append(_merged(rows))
    return tables, sorted(too_large)


def _one_turn(experiment: Experiment, bench: Bench, memory: bool) -> Iterator[tuple[str, Row]]:
    module, device = experiment.model, torch.device(bench.device)
    dtype = _dtype(experiment, device)
    with using_library(matmul_library(device)):
        training = measure.training(module, planned_layout(experiment), device, dtype, memory)
    yield "training", training
    decoder = measure.build(module, device).to(dtype).eval()
    if bench.compile_decoding:
        torch.compiler.reset()  # Or the variants together would reach the limit of recompilations.
        compile_decoding(decoder)
    for policy, context in product([None, *policies_of(bench.kv_cache)], sorted(set(bench.contexts))):
        decoder.cache_policy = policy
        row = measure.decoding(decoder, bench.decode_batch, context, memory)
        yield "decoding", row | {"kv_cache": policy.label if policy else FULL}


def _merged(turns: list[Row]) -> Row:
    """The first turn's row, with the median and the range of each speed."""
    row = dict(turns[0])
    for key in (key for key in turns[0] if key.endswith("per_second")):
        speeds = [turn[key] for turn in turns]
        row |= {key: median(speeds), f"{key}_low": min(speeds), f"{key}_high": max(speeds)}
    return row


def _require_runnable(experiment: Experiment, device: torch.device) -> None:
    check_settings(experiment)
    accelerator = str(experiment.config["trainer.accelerator"]).replace("gpu", "cuda")
    require(
        accelerator in ("auto", device.type),
        f"The settings ask for the accelerator {accelerator}, but `bench` would run on {device}. "
        "Make `device` and `trainer.accelerator` agree.",
    )
    experiment.model.choose_kernel(device, _dtype(experiment, device))


def require_precision(experiment: Experiment) -> None:
    require(
        experiment.config["trainer.precision"] in (None, 32, "32", "32-true", "bf16-mixed"),
        "`bench` takes the precisions 32 and bf16-mixed.",
    )


def _dtype(experiment: Experiment, device: torch.device) -> torch.dtype:
    """The dtype that `fit` would compute in."""
    require_precision(experiment)
    precision = experiment.config["trainer.precision"]
    has_bf16 = device.type == "cuda" and gpu_has_bf16()
    return torch.bfloat16 if precision == "bf16-mixed" or (precision is None and has_bf16) else torch.float32
