"""`validate`, `test` and `predict`: scores a model, and leaves the results in a folder."""

import json
from contextlib import nullcontext
from itertools import count
from typing import Any

from attention import require
from datamodules.io.atomic import write_text
from datamodules.progress import say
from lightning_modules.checkpoints.format import KEY
from lightning_modules.checkpoints.loading import StoredModel
from lightning_modules.experiment.experiment import Experiment
from lightning_modules.experiment.gate import check_plugin
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.stages import (
    Outcome,
    build_trainer,
    logging_to,
    owning,
    prepare,
    results_of,
)
from lightning_modules.question_answering import QuestionAnswering
from lightning_modules.settings.config import completed

PREDICTIONS = "predictions.jsonl"


def evaluate(experiment: Experiment) -> Outcome:
    """Run `validate`, `test` or `predict`. A training run's folder gets a subfolder for the results."""
    model, command = experiment.model, experiment.command
    folder = RunFolder.at(experiment.settings["run_dir"], command)
    if folder.holds_training():
        folder = _subfolder(experiment, folder)
    folder.require_unused_or("model")
    require(
        command == "validate" or model.pretrained, f"`{command}` needs a model: `model.pretrained=MODEL`."
    )
    trainer = build_trainer(experiment, folder, [])
    check_plugin(experiment, trainer.precision)
    if trainer.is_global_zero:
        _warn_of_weights(experiment)
    prepare(experiment, trainer, command)

    names = [PREDICTIONS, folder.metrics.name, *([folder.config.name] if folder.wrote_config() else [])]
    with owning(folder, trainer), folder.keeping_earlier(names) if trainer.is_global_zero else nullcontext():
        with logging_to(experiment, folder, trainer, 0):
            options = {"return_predictions": False} if command == "predict" else {"verbose": False}
            getattr(trainer, command)(model, datamodule=experiment.datamodule, **options)
        if not trainer.is_global_zero:
            return Outcome(folder, None)
        results = {"model": experiment.settings["model"]["pretrained"]}
        if isinstance(model, QuestionAnswering):
            write_text(
                folder.path / PREDICTIONS, "".join(json.dumps(row) + "\n" for row in model.results.rows)
            )
            results |= model.results.summary()
        summary = results_of(experiment, trainer, results)
        return Outcome(folder, folder.write_summary(summary, trainer.strategy.root_device))


def _warn_of_weights(experiment: Experiment) -> None:
    if (stored := experiment.model.pretrained) is None:
        say("Warning: these weights are untrained. Pass --ckpt_path or --model.pretrained.")
    else:
        warn_if_unfinished(stored)


def warn_if_unfinished(stored: StoredModel) -> None:
    run, step = stored.checkpoint.get(KEY, {}), stored.checkpoint.get("global_step", 0)
    planned = run.get("config", {}).get("trainer", {}).get("max_steps", 0)
    if step < planned and not run.get("stopped_early"):
        say(f"Warning: these weights are from step {step} of a run of {planned}.")


def _subfolder(experiment: Experiment, run: RunFolder) -> RunFolder:
    """The first that is unused or holds this very evaluation."""
    questions = isinstance(experiment.model, QuestionAnswering)
    stem = f"{experiment.command}-{experiment.datamodule.name}" if questions else experiment.command
    for number in count(1):
        folder = RunFolder(run.path / (f"{stem}-{number}" if number > 1 else stem))
        earlier = folder.read_config()
        if earlier is None or _scored(earlier, experiment) == _scored(experiment.settings, experiment):
            break
    return folder


def _scored(settings: dict[str, Any], experiment: Experiment) -> dict[str, Any]:
    """What an evaluation's result depends on. Earlier configs lack the settings that a release adds."""
    flat = (dict(experiment.config.defaults) | completed(settings)).items()
    decisive = ("model.", "data.", "trainer.precision")
    return {key: value for key, value in flat if key.startswith(decisive) and value is not None}
