"""What `fit` and the evaluations share: the Trainer, the data, the lock, the logs and the summary."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger

from attention import require
from datamodules import Corpus
from datamodules.batching import BatchLayout
from datamodules.io.atomic import write_text
from datamodules.progress import say
from lightning_modules.callbacks.question_scores import QuestionScores
from lightning_modules.errors import RunError
from lightning_modules.experiment.experiment import Experiment
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.hardware.devices import device_count, hardware_name
from lightning_modules.hardware.memory import require_memory
from lightning_modules.loggers import WandbLog, default_project
from lightning_modules.migrations.texts import whole_history
from lightning_modules.records import caveats
from lightning_modules.reporting.metrics_file import MetricsFile
from lightning_modules.settings.plain import as_list
from lightning_modules.settings.run_text import require_own_text
from lightning_modules.trainer import make_trainer


@dataclass(frozen=True)
class Outcome:
    """A run's folder and its summary, which only the first rank has.

    An interrupted run's summary has that `state`, and is not written to `summary.json`.
    """

    folder: RunFolder
    summary: dict[str, Any] | None
    already_finished: bool = False


def planned_layout(experiment: Experiment) -> BatchLayout:
    """How a step would be dealt out, on one device unless the settings count or list more."""
    settings = experiment.settings["trainer"]
    devices = device_count(settings["devices"])
    ranks = (1 if devices is None else devices) * settings["num_nodes"]
    require(ranks > 0, "`trainer.devices` and `trainer.num_nodes` must be at least 1.")
    return _layout(experiment, ranks)


def _layout(experiment: Experiment, ranks: int) -> BatchLayout:
    batch_size = experiment.model.data.batch_size
    if most := experiment.run.micro_batch_size:
        return BatchLayout.with_micro_batch(batch_size, ranks, most)
    return BatchLayout(batch_size, 0, ranks, experiment.config["trainer.accumulate_grad_batches"])


def build_trainer(experiment: Experiment, folder: RunFolder, callbacks: list[Callback]) -> Trainer:
    settings, run = dict(experiment.trainer_settings), experiment.run
    if run.qa:
        callbacks = [*callbacks, QuestionScores(run.qa, run.qa_limit)]
    settings["callbacks"] = [*as_list(settings["callbacks"]), *callbacks]
    settings["logger"] = [
        logger for logger in as_list(settings["logger"]) if isinstance(logger, Logger)
    ] or False
    settings["default_root_dir"] = settings["default_root_dir"] or folder.path
    if run.micro_batch_size:
        # Only a Trainer knows how many ranks `devices=auto` and the cluster come to.
        ranks = make_trainer(**settings).world_size
        settings["accumulate_grad_batches"] = _layout(experiment, ranks).accumulation
    return make_trainer(run.sharded_checkpoints, run.fsdp_reduce_once, **settings)


def prepare(experiment: Experiment, trainer: Trainer, stage: str) -> None:
    """Done before the ranks meet, so that they wait for the text on a file lock, which never times out."""
    experiment.model.trainer = experiment.datamodule.trainer = trainer
    require_memory(experiment.model.description.params_total, trainer, training=stage == "fit")
    if trainer.world_size == 1:
        experiment.model.choose_kernel(trainer.strategy.root_device, experiment.model.compute_dtype)
    set_up_data(experiment, stage, trainer.is_global_zero)


def set_up_data(experiment: Experiment, stage: str, aloud: bool = False) -> None:
    """Refuses validation text that the model was trained on."""
    data, model = experiment.datamodule, experiment.model
    is_the_default = type(data) is Corpus and not data.source and (stage == "fit" or not data.validation)
    if aloud and is_the_default and model.source_context:
        say("The text is the source of Python's standard library. Name other text with --data.source.")
    data.setup(stage)
    if experiment.config.own_text and not data.tuning_split:
        require_own_text(model.history, data)
    if model.predecessor and not experiment.config.own_text:
        model.history = whole_history(model.predecessor)
    model.note_text()


def owning(folder: RunFolder, trainer: Trainer) -> Any:
    return folder.lock() if trainer.is_global_zero else nullcontext()


@contextmanager
def logging_to(
    experiment: Experiment, folder: RunFolder, trainer: Trainer, step: int, files: RunFolder | None = None
) -> Iterator[None]:
    """`files` gets the config and the metrics, if the folder is not to have them yet."""
    settings, files = experiment.settings | {"run_dir": str(folder.path)}, files or folder
    loggers: list[Logger] = [metrics := MetricsFile(files.metrics, step)]
    wandb = None
    if trainer.is_global_zero:
        if 0 < metrics.newest_step <= step - (experiment.config["trainer.log_every_n_steps"] or step):
            say(f"Warning: {folder.metrics} lacks the steps from {metrics.newest_step + 1} to {step}.")
        if experiment.run.wandb:
            wandb = _wandb(experiment, folder, same_run=step > 0 or folder.read_config() == settings)
            loggers.append(wandb)
            for row in metrics.rows if step and step == experiment.model.first_step else ():
                wandb.log_metrics(row)  # So that a branch's curves begin with its parent's.
        files.write_config(settings)
    trainer.loggers = [*loggers, *trainer.loggers]
    succeeded, failure = False, None
    try:
        yield
        succeeded = True
    except RunError as error:
        failure = error
    finally:
        if wandb is not None:
            wandb.finish(succeeded)
    # A launcher kills all ranks when one exits with an error, so the first must have closed its logs.
    trainer.strategy.barrier()
    if failure is not None:
        raise failure


def _wandb(experiment: Experiment, folder: RunFolder, same_run: bool) -> WandbLog:
    settings, id_file = experiment.settings, folder.path / "wandb" / "run_id"
    if not (same_run and id_file.exists() and id_file.stat().st_size == 12 and experiment.command == "fit"):
        write_text(id_file, secrets.token_hex(6))
    name = folder.path.resolve().name
    return WandbLog(
        folder.path,
        id=id_file.read_text(),
        name=name if name.startswith(experiment.attention) else f"{experiment.attention}-{name}",
        project=experiment.run.wandb_project or default_project(),
        group=experiment.run.wandb_group or experiment.attention,
        job_type=experiment.command,
        config={
            "attention": experiment.attention,
            **asdict(experiment.model.description),
            **settings,
            "check_skipped": caveats.UNCHECKED in experiment.model.caveats,
            "caveats": list(
                experiment.model.score_caveats()
                | caveats.of_results({"data": experiment.datamodule.summary()})
            ),
        },
    )


def results_of(experiment: Experiment, trainer: Trainer, results: dict[str, Any]) -> dict[str, Any]:
    """The content of `summary.json`: these results, the latest scores, and what was run."""
    model = experiment.model
    summary = {
        "attention": experiment.attention,
        **({"plugin_digest": model.origin.digest} if model.origin else {}),
        "kernel": model.kernel_choice.name,
        "kernel_reason": model.kernel_choice.reason,
        **results,
        **model.scores,
        **asdict(model.description),
        "vocab_size": model.architecture.vocab_size,
        "check_skipped": caveats.UNCHECKED in model.caveats,
        "seed": model.seed,
        "precision": trainer.precision,
        "hardware": hardware_name(trainer.strategy.root_device),
        "world_size": trainer.world_size,
        "accumulation": trainer.accumulate_grad_batches,
        "data": experiment.datamodule.summary(),
    }
    found = caveats.of_results(summary) | model.score_caveats()
    return summary | {"caveats": found, "record": model.record and asdict(model.record)}
