"""Runs every model on every set, and fills the run folder."""

from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas
import torch

from attention import require
from datamodules.cache import digest
from datamodules.io.atomic import replacing
from datamodules.qa import named_sets
from datamodules.qa.prompts import Prompt
from decoder.analysis.editing import with_logits
from decoder.check.gate import BATCHED_DECODING, BATCHES
from decoder.description import skeleton
from lightning_modules.distributed.launch import launch
from lightning_modules.experiment.publishing import publishing
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.loggers import WandbLog, default_project
from lightning_modules.models import StoredModel, open_model
from lightning_modules.records.caveats import UNCHECKED, Caveats, of_results
from lightning_modules.reporting.figures import write_csv
from lightning_modules.settings.plain import flatten
from studies.pathways.analysis import Findings, analyse
from studies.pathways.model import StagedModel
from studies.pathways.report.page import write_report
from studies.pathways.settings import Settings
from studies.pathways.stages import Stages

TABLES = {
    "delta_p": ["dataset", "layer", "group", "n", "delta_p", "low", "high"],
    "probes": [],
    "controls": [],
}


def run_pathways(settings: Settings, run_dir: str | None = None) -> tuple[Path, dict[str, Any] | None]:
    """Returns the folder and, on the first rank, its summary. `datasets` there is the first model's."""
    models = {name: open_model(name) for name in settings.models}
    for name, model in models.items():
        with_logits(skeleton(model.architecture), None, f"The pathways study of {name}")
    checks = BATCHES + BATCHED_DECODING
    found = {
        name: model.check(checks, settings.skip_check, settings.precision) for name, model in models.items()
    }
    prompts = _prompts(settings, models)
    folder = RunFolder.at(run_dir, "pathways")
    folder.require_unused_or("datasets")
    fabric = launch(settings.accelerator, settings.devices, settings.precision)
    folder = fabric.broadcast(folder)
    with folder.lock() if fabric.is_global_zero else nullcontext():
        findings: dict[tuple[str, str], Findings] = {}
        for name, model in models.items():
            decoder = model.load(fabric.device, settings.kernel, settings.dtype)
            narrow = [str(dtype)] if (dtype := decoder.head_weight.dtype) != torch.float32 else []
            identity = digest([model.digest(), settings.precision, *narrow])
            for dataset, asked in prompts[name].items():
                stages = Stages(fabric, folder.path / "stages" / dataset, f"{Path(name).name} on {dataset}")
                staged = StagedModel(decoder, model.tokenizer, identity, stages, settings)
                findings[name, dataset] = analyse(staged, asked, model.trained_on)
            del decoder, staged  # Free this model's memory before the next one loads.
        if not fabric.is_global_zero:
            return folder.path, None
        with publishing(folder.path) as draft:
            return folder.path, _write_results(
                findings, settings, folder.path, draft.run, fabric.device, found
            )


def _prompts(settings: Settings, models: dict[str, StoredModel]) -> dict[str, dict[str, list[Prompt]]]:
    """Build the prompts of every model and QA set first, so that any mistake shows before the long work."""
    sets = named_sets(
        settings.data, limit=settings.limit, seed=settings.seed, chat=settings.chat, paragraphs=False
    )
    prompts: dict[str, dict[str, list[Prompt]]] = {name: {} for name in models}
    for dataset, questions in sets.items():
        require(questions.examples()[0].answers, f"The QA set {dataset} has no answers to label with.")
        for name, model in models.items():
            questions.use_tokenizer(model.tokenizer)
            questions.fit_to(model.context, settings.max_new_tokens)
            prompts[name][dataset] = questions.prompts()
            unseen = any(one.digest not in model.trained_on for one in questions.examples())
            require(unseen, f"{name} was fine-tuned on every question of {dataset}. Choose other questions.")
    return prompts


def _write_results(
    findings: dict[tuple[str, str], Findings],
    settings: Settings,
    home: Path,
    folder: RunFolder,
    device: torch.device,
    found: dict[str, Caveats],
) -> dict[str, Any]:
    def joined(parts: dict[tuple[str, str], pandas.DataFrame], first: list[str]) -> pandas.DataFrame:
        named = [part.assign(model=model, dataset=dataset) for (model, dataset), part in parts.items()]
        table = pandas.concat(named, ignore_index=True) if named else pandas.DataFrame()
        return table.reindex(columns=list(dict.fromkeys([*first, "model", "dataset", *table])))

    tables = {
        name: joined({key: one.tables[name] for key, one in findings.items() if name in one.tables}, first)
        for name, first in TABLES.items()
    }
    samples = joined({key: one.samples for key, one in findings.items()}, [])
    with replacing(folder.path / "samples.parquet") as file:
        samples.to_parquet(file, index=False)
    write_csv(tables["delta_p"], folder.path / "delta_p.csv")
    models: dict[str, dict[str, Any]] = {name: {} for name in settings.models}
    for (model, dataset), one in findings.items():
        models[model][dataset] = one.summary | {"caveats": found[model] | of_results(one.summary)}
    check_skipped = any(UNCHECKED in one for one in found.values())
    finding, figures = write_report(folder.path, models, tables, samples, settings)
    results = {
        "finding": finding,
        "datasets": models[settings.models[0]],
        "models": models,
        "check_skipped": check_skipped,
    }
    summary = folder.write_summary(results | {"settings": asdict(settings)}, device)
    if settings.wandb:
        log = WandbLog(
            home,
            project=default_project(),
            name=home.resolve().name,
            job_type="pathways",
            config=asdict(settings) | {"check_skipped": check_skipped},
        )
        numbers = flatten(models if len(models) > 1 else summary["datasets"])
        log.log_metrics(
            {key.replace(".", "/"): value for key, value in numbers.items() if isinstance(value, int | float)}
        )
        log.log_table("delta_p_table", dataframe=tables["delta_p"])
        log.log_images(figures)
        log.finish(succeeded=True)
    return summary
