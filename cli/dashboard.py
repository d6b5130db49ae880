"""`dashboard`."""

import json
import os
import sys

from attention import require
from cli.parsing import CommandParser
from lightning_modules.errors import RunError
from lightning_modules.loggers import default_project, wandb_mode
from lightning_modules.reporting.dashboard import build_workspace, definition

HOW_TO_SAVE = """W&B is offline or has no key, so the workspace's definition was printed instead. To save it:
  wandb login
  wandb sync runs/*/wandb/offline-run-*
  lightning dashboard"""


def dashboard_command(arguments: list[str]) -> None:
    parser = CommandParser(
        "dashboard", "Save a W&B workspace that compares attentions, or print it if there is no key."
    )
    add = parser.add_argument
    add("--project", default=default_project(), help="By default $WANDB_PROJECT, else attnlab.")
    add("--entity", default=os.environ.get("WANDB_ENTITY"), help="By default $WANDB_ENTITY, else your own.")
    add("--layers", type=int, default=4, help="Layers that get panels of their own. By default 4.")
    options = parser.parse(arguments)
    require(0 <= options.layers <= 256, f"--layers is from 0 to 256, not {options.layers}.")
    if wandb_mode() != "online":
        workspace = build_workspace(options.entity, options.project, options.layers)
        print(json.dumps(definition(workspace), indent=1))
        print(HOW_TO_SAVE, file=sys.stderr)
        return
    import wandb

    try:
        workspace = build_workspace(
            options.entity or wandb.Api().default_entity, options.project, options.layers
        )
        workspace.save()
    except Exception as error:  # W&B's errors have no common base class.
        raise RunError(
            f"W&B did not take the workspace: {error}. Check --entity, --project and your key."
        ) from error
    print(workspace.url)
