"""Runs jobs: in this process, in several at once, or on a SLURM cluster."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from attention import ConfigError, require
from datamodules.cluster import Queue, Request, Slurm, SubmissionError
from lightning_modules.errors import InterruptedRun
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.state import FAILED, STATE_FILE, RunState, forget_state, record_state
from studies.sweep.running.processes import side_by_side
from studies.sweep.worker import Job, Submitted


def launch(due: Sequence[Job], folder: Path, jobs: int | None, slurm: Slurm | None) -> Iterator[Job]:
    """Yields each job once it has ended."""
    for job in due:
        forget_state(RunFolder(job.folder))
    if slurm:
        return _on_cluster(due, folder, jobs, slurm)
    if (jobs := jobs or 1) > 1 or any(job.devices != 1 for job in due):
        # Lightning starts further ranks by repeating the command, which must be that of one run.
        return _in_subprocesses(due, jobs)
    return _in_this_process(due)


def _in_this_process(runs: Sequence[Job]) -> Iterator[Job]:
    for run in runs:
        try:
            run()
        except InterruptedRun as stop:
            stop.args = (f"Stopped, and saved {run.folder.name}. The same command continues the sweep.",)
            raise
        yield run


def _in_subprocesses(runs: Sequence[Job], jobs: int) -> Iterator[Job]:
    with closing(side_by_side(runs, jobs)) as ended:
        for run, status in ended:
            _record_crash(run, f"Its process ended with status {status}. See log.txt.")
            yield run


def _on_cluster(runs: Sequence[Job], folder: Path, jobs: int | None, slurm: Slurm) -> Iterator[Job]:
    def request(run: Job) -> Request:
        trainer = run.settings["trainer"]
        gpus = 0 if slurm.cluster == "local" or trainer["accelerator"] == "cpu" else run.devices
        wanted = {"nodes": trainer["num_nodes"], "tasks_per_node": run.devices, "gpus_per_node": gpus}
        own = folder / "submitit" / "-".join(run.folder.relative_to(folder).parts)
        wanted["name"] = folder.resolve().name
        return Request(Submitted(run), own, wanted, lambda: run.state.is_final)

    requests = list(map(request, runs))
    by_folder = {one.folder: run for one, run in zip(requests, runs, strict=True)}
    try:
        queue = Queue(slurm, jobs)
        require(all(run.devices for run in runs), "On a cluster, set `trainer.devices` to a number.")
        with closing(queue.run(requests)) as ended:
            for job in ended:
                run = by_folder[job.request.folder]
                _record_crash(run, f"Job {job.id} ended as {job.state}. See {job.log}.")
                yield run
    except SubmissionError as error:
        raise ConfigError(str(error)) from error


def _record_crash(run: Job, message: str) -> None:
    """Mark the run as failed if its process ended without recording an outcome."""
    if not (run.state.is_final or (run.folder / STATE_FILE).exists()):
        record_state(RunFolder(run.folder), RunState(FAILED, message))
