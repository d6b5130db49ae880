"""Measures each attention and kernel at one shape."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import pandas
import torch

from attention import require
from attention.kernels import BACKENDS
from datamodules.batching import Layout
from datamodules.progress import say
from decoder import Decoder
from lightning_modules.callbacks.training_log import peak_flops
from lightning_modules.decoder_module import DecoderModule
from lightning_modules.devices import best_device, gpu_has_bf16
from lightning_modules.experiment import Experiment
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.runs import planned_layout, rehearse
from lightning_modules.figures import literal, new_figure, save_figure
from studies.bench.instruments import peak_bytes, seconds
from studies.bench.workloads import Decoding, TrainingStep, random_ids
from studies.style import line_styles, log_axis

STEPS_PER_REPEAT = 4
PANELS = {
    "prefill_tokens_per_second": "prefill (tokens per second)",
    "decode_tokens_per_second": "decoding (tokens per second)",
    "decode_peak_bytes": "decoding's peak memory (MB); the cache is faint",
}


@dataclass(frozen=True)
class Bench:
    """What is measured.

    Attributes:
        contexts: Prompt lengths to prefill and decode after.
        decode_batch: Sequences decoded together.
        repeats: Each time is the median of this many, after one to warm up.
        device: By default the GPU, if there is one.
    """

    contexts: Sequence[int] = (128, 512, 2048)
    decode_batch: int = 4
    repeats: int = 3
    device: str = field(default_factory=best_device)

    def __post_init__(self) -> None:
        require(
            self.contexts and min(*self.contexts, self.decode_batch, self.repeats) > 0,
            "--contexts, --decode_batch and --repeats take positive numbers.",
        )


def run_bench(experiments: dict[str, Experiment], bench: Bench, folder: Path) -> dict[str, Any]:
    """Write `bench.png` and `summary.json` for the experiments, by label, and return the summary."""
    run, device = RunFolder(folder), torch.device(bench.device)
    run.require_unused_or("decoding")
    for experiment in experiments.values():
        _require_runnable(experiment, device)
    training, decoding, too_large = [], [], []
    with run.lock():
        for number, (label, experiment) in enumerate(experiments.items(), 1):
            say(f"[{number}/{len(experiments)}] {label}")
            module, dtype = experiment.model, _dtype(experiment, device)
            names = {"label": label, "attention": experiment.attention, "kernel": module.kernel_choice.name}
            try:
                training.append(names | _training(module, planned_layout(experiment), bench, dtype))
                for row in _decoding(module, bench, dtype):
                    decoding.append(names | row)
            except RuntimeError as error:
                # A CPU's allocator has no error of its own.
                if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
                    raise
                too_large.append(label)
        require(decoding, "Nothing fits in memory. Lower --data.batch_size, --contexts or --decode_batch.")
        _draw(pandas.DataFrame(training), pandas.DataFrame(decoding), folder)
        facts = {
            "out_of_memory": too_large,
            "threads": torch.get_num_threads(),
            "decode_batch": bench.decode_batch,
            "models": {label: experiment.settings["model"] for label, experiment in experiments.items()},
        }
        return run.write_summary({"training": training, "decoding": decoding, **facts}, device)


def _require_runnable(experiment: Experiment, device: torch.device) -> None:
    rehearse(experiment, prepare=False)
    accelerator = str(experiment.settings["trainer"]["accelerator"]).replace("gpu", "cuda")
    require(
        accelerator in ("auto", device.type),
        f"The settings ask for the accelerator {accelerator}, but `bench` would run on {device}. "
        "Make --device and --trainer.accelerator agree.",
    )
    experiment.model.choose_kernel(device, _dtype(experiment, device))


def _dtype(experiment: Experiment, device: torch.device) -> torch.dtype:
    """As in `fit`."""
    precision = experiment.settings["trainer"]["precision"]
    require(
        precision in (None, 32, "32", "32-true", "bf16-mixed"),
        "`bench` takes the precisions 32 and bf16-mixed.",
    )
    has_bf16 = device.type == "cuda" and gpu_has_bf16()
    return torch.bfloat16 if precision == "bf16-mixed" or (precision is None and has_bf16) else torch.float32


def _decoder(module: DecoderModule, device: str) -> Decoder:
    decoder = Decoder(module.architecture).to(device)
    decoder.backend = BACKENDS[module.kernel_choice.name]
    return decoder


def _training(module: DecoderModule, layout: Layout, bench: Bench, dtype: torch.dtype) -> dict[str, Any]:
    decoder, device, context = _decoder(module, bench.device), torch.device(bench.device), module.data.context
    decoder.activation_checkpointing = module.activation_checkpointing
    if module.compile_blocks:
        torch.compiler.reset()  # Or the variants together would reach the limit of recompilations.
        for block in decoder.blocks:
            block.compile()
    rows, turns = layout.micro_batch, layout.accumulation
    step = TrainingStep(decoder, module.optimizer_settings, rows, context, dtype, module.document_mask)

    def one_step() -> float:
        """Every micro-batch after the first is like the second, which finds gradients in place."""
        first = seconds(step.accumulate, device)
        later = seconds(step.accumulate, device) * (turns - 1) if turns > 1 else 0.0
        return first + later + seconds(step.update, device)

    one_step()
    speed = turns * rows * context / median(one_step() for _ in range(bench.repeats))
    kept = [*decoder.parameters(), *(t for state in step.optimizer.state.values() for t in state.values())]
    peak = peak_flops(device, dtype)
    return {
        "dtype": str(dtype).removeprefix("torch."),
        "batch": rows,
        "accumulation": turns,
        "context": context,
        "tokens_per_second": speed,
        "mfu": peak and speed * module.description.flops_per_token / peak,
        "peak_bytes": sum(t.nbytes for t in kept) + peak_bytes(one_step, device),
    }


def _decoding(module: DecoderModule, bench: Bench, dtype: torch.dtype) -> Iterator[dict[str, Any]]:
    decoder, device = _decoder(module, bench.device).to(dtype).eval(), torch.device(bench.device)
    steps = STEPS_PER_REPEAT * bench.repeats
    for context in sorted(set(bench.contexts)):
        ids = random_ids(module.architecture.vocab_size, bench.decode_batch, context, device)
        run = Decoding(decoder, ids, steps + 2)
        run.prefill()
        prefill = median(seconds(run.prefill, device) for _ in range(bench.repeats))
        run.step()
        step = median(seconds(run.step, device) for _ in range(steps))
        yield {
            "context": context,
            "prefill_tokens_per_second": ids.numel() / prefill,
            "decode_tokens_per_second": len(ids) / step,
            "cache_bytes": run.cache.nbytes,
            "decode_peak_bytes": run.cache.nbytes + peak_bytes(run.step, device),
        }


def _draw(training: pandas.DataFrame, decoding: pandas.DataFrame, folder: Path) -> None:
    figure, (first, *others) = new_figure(2, size=(5.0, 3.3), rows=2)
    styles = line_styles(dict(zip(training["label"], training["attention"], strict=True)))
    labels = [literal(label) for label in styles]
    bars = first.barh(
        labels, training["tokens_per_second"], color=[style["color"] for style in styles.values()]
    )
    first.bar_label(bars, [f" {size / 1e6:,.0f} MB" for size in training["peak_bytes"]], fontsize=8)
    first.set(xlabel="training (tokens per second), with its peak memory", xmargin=0.2)
    first.invert_yaxis()
    for axes, (key, name) in zip(others, PANELS.items(), strict=True):
        unit = 1e6 if key.endswith("bytes") else 1
        for label, part in decoding.groupby("label", sort=False):
            axes.plot(part["context"], part[key] / unit, label=literal(str(label)), **styles[str(label)])
            if unit > 1:
                axes.plot(
                    part["context"], part["cache_bytes"] / unit, color=styles[str(label)]["color"], alpha=0.25
                )
        axes.set(xlabel="context (tokens)", yscale="log")
        axes.set_title(name, fontsize=10)
        log_axis(axes, decoding["context"])
    figure.legend(
        *others[0].get_legend_handles_labels(), frameon=False, fontsize=8, loc="outside right upper"
    )
    speeds = training[["label", "tokens_per_second", "peak_bytes"]].add_prefix("train_")
    save_figure(figure, decoding.join(speeds.set_index("train_label"), on="label"), folder / "bench")
