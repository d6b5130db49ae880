"""The runs of a plan, as jobs."""

from collections.abc import Iterator
from pathlib import Path

from lightning_modules.experiment import Experiment
from lightning_modules.experiment.resume import extend_from
from lightning_modules.experiment.run_folder import RunFolder
from studies.sweep.plan import Plan
from studies.sweep.tuning import scaled, trial_settings
from studies.sweep.worker import Job, Run


def training_jobs(plan: Plan, folder: Path, group: str) -> Iterator[Job]:
    """Runs go by seed, so that a half-finished sweep already compares all arms. `group` is W&B's."""
    for point in plan.points if plan.tuning else ():
        for factor, name in point.trials.items():
            own = {"seed_everything": plan.tuning and plan.tuning.seed, "run_dir": str(folder / name)}
            settings = trial_settings(point, factor) | own | {"wandb_group": f"{group}-tuning"}
            yield Run(settings, point.trial_record.content, point.checked)
    ready = filter(plan.is_ready, plan.points)
    seeds = [(order, point, seed) for point in ready for order, seed in enumerate(point.runs)]
    for _, point, seed in sorted(seeds, key=lambda entry: entry[0]):
        own = {"seed_everything": seed, "run_dir": str(folder / point.runs[seed]), "wandb_group": group}
        run = Run(scaled(point.settings, point.lr_factor) | own, point.record.content, point.checked)
        _continue_shorter(run, [folder / name for name in point.shorter.get(seed, ())])
        yield run


def _continue_shorter(run: Run, shorter: list[Path]) -> None:
    if shorter and not RunFolder(run.folder).holds_training():
        experiment = Experiment(overrides=run.settings)
        any(extend_from(RunFolder(one), experiment, RunFolder(run.folder)) for one in shorter)
