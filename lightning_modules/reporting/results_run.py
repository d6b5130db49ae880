"""One W&B run with the tables and figures of a command that trains nothing."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from datamodules.io.atomic import write_text
from lightning_modules.loggers import WandbLog, default_project

Rows = Sequence[Mapping[str, Any]]
ID_BYTES = 6


def log_results(
    folder: Path,
    command: str,
    tables: Mapping[str, Rows],
    values: Mapping[str, Any],
    project: str | None = None,
) -> None:
    """Each key begins with the command. The same folder keeps its run, so that it has one answer."""
    id_file, name = folder / "wandb" / f"{command}_id", folder.resolve().name
    if not (id_file.exists() and id_file.stat().st_size == 2 * ID_BYTES):
        write_text(id_file, secrets.token_hex(ID_BYTES))
    about = {"name": f"{name}-{command}", "group": name, "job_type": command, "config": {"command": command}}
    log = WandbLog(folder, id=id_file.read_text(), project=project or default_project(), **about)
    for key, rows in tables.items():
        if columns := list(dict.fromkeys(column for row in rows for column in row)):
            log.log_table(
                f"{command}/{key}", columns, [[_cell(row.get(one)) for one in columns] for row in rows]
            )
    log.log_images(sorted(path for path in folder.glob("*.png") if path.stat().st_size), f"{command}/")
    log.log_metrics({f"{command}/{key}": value for key, value in values.items()})
    log.finish(succeeded=True)


def _cell(value: Any) -> Any:
    """W&B wants one type in a column."""
    return value if value is None or isinstance(value, int | float | str) else str(value)
