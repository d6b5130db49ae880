"""Finds and loads the tasks of lm-evaluation-harness, so that a mistake shows before any model runs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from attention import ConfigError, require
from datamodules import Tokenizer
from datamodules.errors import first_line
from lightning_modules.settings.config_files import suggestion
from studies.evaluation.harness import ruler
from studies.evaluation.settings import NEEDLES, POSITION, QA_SETS, Evaluation

OWN_TASKS = (POSITION, *NEEDLES, *QA_SETS)


def task_manager(settings: Evaluation, context: int, tokenizer: Tokenizer, folder: str) -> Any:
    """A task that makes its own examples sizes them by the tokenizer, which lies in `folder`."""
    tasks = settings.harness_tasks
    require(
        find_spec("lm_eval"),
        f"{tasks[0]} is not one of attnlab's tasks.{suggestion(tasks[0], OWN_TASKS)} Those of "
        "lm-evaluation-harness need its package: pip install 'attnlab[harness]'.",
    )
    from lm_eval.tasks import TaskManager

    metadata: dict[str, Any] = {"tokenizer": folder, "pretrained": folder, **(settings.metadata or {})}
    options = {"include_path": [str(Path(one).expanduser()) for one in settings.include_path]}
    manager = TaskManager(**options, include_defaults=False, metadata=metadata)
    if not set(tasks) <= set(manager.all_subtasks):  # Indexing the harness's own tasks takes many seconds.
        manager = TaskManager(**options, metadata=metadata)
    for task in tasks:
        hint = suggestion(task, [*OWN_TASKS, *manager.all_tasks]) if task not in manager.all_tasks else ""
        require(
            task in manager.all_tasks, f"Unknown task {task}.{hint} For one of your own, add `include_path`."
        )
        with _loading(task):
            for module, own in ruler.generators_of(manager, task).items():
                if settings.context:
                    metadata.setdefault(ruler.LENGTHS, [context])
                lengths = (own | metadata).get(ruler.LENGTHS, ruler.DEFAULT_LENGTHS)
                ruler.require_room(task, module, lengths, tokenizer)
                ruler.import_without_download()
            loaded = manager.load([task])["tasks"].values()
        require(
            not any(getattr(one, "MULTIMODAL", False) for one in loaded),
            f"The task {task} needs images or audio, which attnlab's models do not take.",
        )
        require(
            settings.confirm_run_unsafe_code or not any(getattr(one, "UNSAFE_CODE", False) for one in loaded),
            f"The task {task} runs the code that a model writes. To allow that, set "
            "`confirm_run_unsafe_code` to true.",
        )
    return manager


@contextmanager
def _loading(task: str) -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):  # Some tasks print their progress.
            yield
    except ConfigError:
        raise
    except Exception as error:  # A task runs its own code, and reads from the hub.
        raise ConfigError(
            f"The harness cannot load {task}. {type(error).__name__}: {first_line(error)}."
        ) from error
