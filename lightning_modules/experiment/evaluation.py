"""`validate`, `test` and `predict`: scores a model, and leaves the results in a folder."""

import json
from contextlib import nullcontext
from itertools import count

from attention import require
from attention.plugins.code import code_digest
from datamodules.io.atomic import write_text
from datamodules.progress import say
from lightning_modules.checkpoints.format import KEY
from lightning_modules.checkpoints.plugin_copy import allowing_changed_code, changed_code
from lightning_modules.experiment.experiment import Experiment
from lightning_modules.experiment.gate import check_plugin
from lightning_modules.experiment.publishing import Draft, publishing
from lightning_modules.experiment.recording import record_of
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
from lightning_modules.records.record import BASE_WEIGHTS, Record, code_key

PREDICTIONS = "predictions.jsonl"


def evaluate(experiment: Experiment) -> Outcome:
    """Run `validate`, `test` or `predict`. A training run's folder gets a subfolder for the results."""
    model, command = experiment.model, experiment.command
    folder = RunFolder.at(experiment.run.run_dir, command)
    if not folder.holds_training():
        folder.require_unused_or("model")
    require(
        command == "validate" or model.pretrained, f"`{command}` needs a model: `model.pretrained=MODEL`."
    )
    _require_same_class(experiment)
    trainer = build_trainer(experiment, folder, [])
    check_plugin(experiment, trainer.precision)
    if trainer.is_global_zero and model.pretrained is None:
        say("Warning: these weights are untrained. Pass --ckpt_path or --model.pretrained.")
    prepare(experiment, trainer, command)
    model.record = record_of(experiment)
    if folder.holds_training():
        folder = _subfolder(experiment, folder, model.record)
        folder.require_unused_or("model")

    first = trainer.is_global_zero
    with (
        owning(folder, trainer),
        publishing(folder.path) if first else nullcontext(Draft(folder.path)) as draft,
    ):
        with logging_to(experiment, folder, trainer, 0, files=draft.run):
            options = {"return_predictions": False} if command == "predict" else {"verbose": False}
            getattr(trainer, command)(model, datamodule=experiment.datamodule, **options)
        if not first:
            return Outcome(folder, None)
        results = {"model": experiment.settings["model"]["pretrained"]}
        if isinstance(model, QuestionAnswering):
            write_text(
                draft.path / PREDICTIONS, "".join(json.dumps(row) + "\n" for row in model.results.rows)
            )
            results |= model.results.summary()
        summary = results_of(experiment, trainer, results)
        return Outcome(folder, draft.run.write_summary(summary, trainer.strategy.root_device))


def _require_same_class(experiment: Experiment) -> None:
    """The user's LightningModule runs the weights, as a plugin does."""
    model, kind = experiment.model, experiment.config.model_class
    record = model.pretrained and model.pretrained.checkpoint.get(KEY, {}).get("record")
    if record and record["code"].get(code_key(kind.__name__)) not in (None, code_digest(kind)):
        with allowing_changed_code(experiment.run.allow_changed_code):
            model.caveats |= changed_code(kind.__name__, experiment.config["model.pretrained"], "Restore it.")


def _subfolder(experiment: Experiment, run: RunFolder, record: Record) -> RunFolder:
    """The first that is unused or holds this very evaluation, perhaps of the run's earlier weights."""
    questions = isinstance(experiment.model, QuestionAnswering)
    stem = f"{experiment.command}-{experiment.datamodule.name}" if questions else experiment.command
    for number in count(1):
        folder = RunFolder(run.path / (f"{stem}-{number}" if number > 1 else stem))
        if (earlier := folder.read_record()) is None or not earlier.differences(record, [BASE_WEIGHTS]):
            break
    return folder
