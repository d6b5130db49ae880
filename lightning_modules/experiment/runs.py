"""`fit`: trains or continues an experiment, and leaves its results in the run folder."""

import logging
import shutil
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from attention import Origin, require
from datamodules import Corpus
from datamodules.corpus.held_out import holds_documents, text_digest, write_documents
from datamodules.progress import say
from lightning_modules.callbacks.attention_statistics import AttentionStatistics
from lightning_modules.callbacks.checkpoints import Checkpoints
from lightning_modules.callbacks.matmul_library import MatmulLibrary
from lightning_modules.callbacks.samples import Samples
from lightning_modules.callbacks.training_log import TrainingLog
from lightning_modules.checkpoints.format import KEY, read_checkpoint
from lightning_modules.checkpoints.plugin_copy import files_in_the_way, keep_copy
from lightning_modules.conversion import Conversion
from lightning_modules.conversion import figure as layer_errors
from lightning_modules.errors import RunError
from lightning_modules.experiment.branching import Branching
from lightning_modules.experiment.experiment import Experiment
from lightning_modules.experiment.gate import check_plugin
from lightning_modules.experiment.recording import record_of, record_without_inputs
from lightning_modules.experiment.resume import Start, find_start, keep_precision, set_aside_shorter_run
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.stages import (
    Outcome,
    build_trainer,
    logging_to,
    owning,
    planned_layout,
    prepare,
    results_of,
)
from lightning_modules.experiment.state import DIVERGED, record_state, recording_state, state_after
from lightning_modules.reporting.figures import draw_loss, figure_files, loss_is_drawn, skipping_figure
from lightning_modules.reporting.metrics_file import read_metrics
from lightning_modules.settings.run_text import KEPT_FILE
from lightning_modules.trainer import ignore_needless_warnings, make_trainer

FILES = ("metrics.csv", "loss.png", "loss.pdf", "loss.csv", "state.json")
# A conversion's finished parts, until the run ends.
STAGES = ".conversion"


def fit(experiment: Experiment) -> Outcome:
    """Train, continuing from the run folder's checkpoint if it has one."""
    model, run = experiment.model, experiment.run
    folder = RunFolder.at(run.run_dir, experiment.attention.replace("&", "_"))
    callbacks: list[Callback] = [log := TrainingLog(), matmul := MatmulLibrary(), AttentionStatistics()]
    if (
        experiment.config["trainer.enable_checkpointing"] is not False
        and not experiment.config["trainer.fast_dev_run"]
    ):
        # First, so that the log's clock starts after a checkpoint is written.
        callbacks.insert(0, Checkpoints(folder.path, run.checkpoint_every, run.keep_every))
    samples = Samples(run.sample_prompts, run.sample_tokens)
    if run.sample_tokens:
        callbacks.append(samples)
    keep_precision(experiment, folder)
    trainer = build_trainer(experiment, folder, callbacks)
    _require_steps(experiment)
    # A conflict shows before the text is prepared.
    find_start(experiment, folder, record_without_inputs(experiment))
    if fault := check_plugin(experiment, trainer.precision):
        samples.prompts = ()
        if trainer.is_global_zero:
            say(f"Warning: this run writes no samples, and `generate` will refuse it. {fault}")
    prepare(experiment, trainer, "fit")
    model.record = record_of(experiment)

    with owning(folder, trainer):
        start = find_start(experiment, folder, model.record)
        if start.finished:
            return (
                _already_finished(experiment, folder)
                if trainer.is_global_zero
                else Outcome(folder, None, True)
            )
        if trainer.is_global_zero and not (folder.wrote_config() or folder.holds_training()):
            own = figure_files([layer_errors.NAME]) if isinstance(model, Conversion) else []
            folder.rename_users_files([*FILES, *own, *files_in_the_way(model.origin, folder.path)])
        if trainer.is_global_zero:
            keep_copy(model.origin, folder.path)
            _keep_text(experiment, folder)
        if start.branching and start.checkpoint:
            trainer.callbacks.append(branching := Branching(start.checkpoint))  # type: ignore[attr-defined]
            if trainer.is_global_zero:
                branching.copy_log(folder)
        if isinstance(model, Conversion):
            _convert(model, folder, start, trainer)
        # Once the ranks have met, since each looks at the folder before that.
        trainer.callbacks.append(LambdaCallback(on_fit_start=lambda *_: _begin(trainer, folder, start)))  # type: ignore[attr-defined]
        with (
            recording_state(folder) if trainer.is_global_zero else nullcontext(),
            logging_to(experiment, folder, trainer, start.step),
        ):
            if trainer.max_steps == 0:
                trainer.validate(model, experiment.datamodule, start.checkpoint, verbose=False)
            trainer.fit(model, datamodule=experiment.datamodule, ckpt_path=start.checkpoint)
        if not trainer.is_global_zero:
            return Outcome(folder, None)
        results: dict[str, Any] = {
            "steps": trainer.global_step,
            "tokens": int(model.steps.tokens),
            **log.speed,
        }
        results |= {"lineage": list(map(asdict, model.lineage))} if model.lineage else {}
        if isinstance(model, Conversion):
            results |= model.facts
            shutil.rmtree(folder.path / STAGES, ignore_errors=True)
        return _conclude(
            experiment, folder, trainer, results | {"matmul": matmul.name, "samples": samples.latest}
        )


def _keep_text(experiment: Experiment, folder: RunFolder) -> None:
    """So that the run can be scored on its own held-out text, whatever becomes of the source."""
    if isinstance(data := experiment.datamodule, Corpus) and not data.tuning_split:
        texts = data.prepared.validation_texts()
        if not holds_documents(folder.path / KEPT_FILE, text_digest(texts)):
            folder.rename_users_files([KEPT_FILE])
            write_documents(folder.path / KEPT_FILE, texts)


def _convert(model: Conversion, folder: RunFolder, start: Start, trainer: Trainer) -> None:
    if start.checkpoint:
        model.skip_conversion()
    with recording_state(folder) if trainer.is_global_zero else nullcontext():
        model.convert(folder.path / STAGES)


def _begin(trainer: Trainer, folder: RunFolder, start: Start) -> None:
    trainer.should_stop = start.stopped_early  # Only its summary is then left to write.
    for callback in trainer.early_stopping_callbacks if not start.stopped_early else ():
        callback.stopping_reason = EarlyStoppingReason.NOT_STOPPED
    if trainer.is_global_zero and not start.branching:
        set_aside_shorter_run(folder, start)


def _conclude(
    experiment: Experiment, folder: RunFolder, trainer: Trainer, results: dict[str, Any]
) -> Outcome:
    state = state_after(trainer, experiment.config["trainer.max_steps"])
    summary = results_of(experiment, trainer, {"state": state.name} | results)
    if state.has_result:
        summary = folder.write_summary(summary, trainer.strategy.root_device)
    else:
        record_state(folder, state)
    _draw(experiment, folder, summary)
    if state.name == DIVERGED:
        raise RunError(state.reason)
    if not state.has_result:
        say(f"Not finished. {state.reason} The same command with --run_dir {folder.path} continues.")
    return Outcome(folder, summary)


def _already_finished(experiment: Experiment, folder: RunFolder) -> Outcome:
    """Files that follow from the others are written again if they are damaged."""
    if folder.config_is_damaged():
        folder.write_config((folder.read_config() or experiment.settings) | {"run_dir": str(folder.path)})
    if experiment.model.origin and folder.checkpoint.exists():
        stored = read_checkpoint(folder.checkpoint)[KEY]["plugin"]
        keep_copy(stored and Origin(**stored), folder.path)
    _keep_text(experiment, folder)
    summary = folder.read_summary()
    _draw_layer_errors(experiment, folder, summary)
    if folder.metrics.exists() and summary["steps"]:
        with skipping_figure("loss.png"):
            read_metrics(folder.metrics, summary["steps"])
            if not loss_is_drawn(folder.path, summary["steps"]):
                draw_loss(folder.metrics, experiment.attention, summary.get("lineage", ()))
    return Outcome(folder, summary, True)


def _draw(experiment: Experiment, folder: RunFolder, summary: dict[str, Any]) -> None:
    if folder.metrics.exists() and summary["steps"]:
        with skipping_figure("loss.png"):
            draw_loss(folder.metrics, experiment.attention, summary.get("lineage", ()))
    _draw_layer_errors(experiment, folder, summary)


def _draw_layer_errors(experiment: Experiment, folder: RunFolder, summary: dict[str, Any]) -> None:
    if errors := summary.get("layer_errors"):
        with skipping_figure(layer_errors.NAME):
            targets = ", ".join(dict.fromkeys(one["attention"] for one in errors))
            layer_errors.draw_layer_errors(
                errors, f"{experiment.config['model.source']} to {targets}", folder.path
            )


def check_settings(experiment: Experiment) -> None:
    """Raise what `fit` would raise before it reads any text, as far as that is the same on any machine."""
    _require_steps(experiment)
    here: dict[str, Any] = {
        "accelerator": "cpu",
        "devices": 1,
        "num_nodes": 1,
        "precision": "32-true",
        "logger": False,
    }
    make_trainer(**experiment.trainer_settings | here)
    planned_layout(experiment)


def _require_steps(experiment: Experiment) -> None:
    steps = experiment.config["trainer.max_steps"]
    least = 0 if isinstance(experiment.model, Conversion) else 1
    require(steps >= least, f"`trainer.max_steps` must be {least} or more, not {steps}.")
    require(
        least or repr(experiment.config["trainer.limit_val_batches"]) in ("None", "1.0"),
        "A conversion measures all its losses on the same text. Limit that with `data.validation_bytes`, "
        "in place of `trainer.limit_val_batches`.",
    )


def quieten_lightning() -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    ignore_needless_warnings()
