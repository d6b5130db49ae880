"""Settles which classes an experiment uses, since those decide what its other settings are."""

import re
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TypeVar, cast

import torch

from attention import ConfigError, load_plugin, require
from attention.plugins.code import reload_if_edited
from attention.plugins.loading import search_last
from lightning_modules.checkpoints.dtype import PRECISIONS
from lightning_modules.checkpoints.format import KEY, LAST, find_checkpoint, read_checkpoint
from lightning_modules.checkpoints.plugin_copy import is_copy
from lightning_modules.hardware.devices import fastest_precision
from lightning_modules.models import StoredModel
from lightning_modules.settings.assignments import FLAG, Assignment, last_values
from lightning_modules.settings.attention_choice import class_paths
from lightning_modules.settings.plain import as_list

Base = TypeVar("Base")

PRECISION, DTYPE = "trainer.precision", "dtype"
# Settings whose class may be in the working folder.
TAKE_CLASSES = (
    "model.class_path",
    "data.class_path",
    "trainer.callbacks",
    "trainer.logger",
    "trainer.plugins",
    "optimizer",
    "lr_scheduler",
)


def load_plugins(assignments: Sequence[Assignment]) -> tuple[list[str], list[Assignment]]:
    """Load every plugin named, class paths too. Returns those, and the other assignments."""
    plugins: list[str] = []
    rest = []
    # A run's copy takes the place of the originals, which the run's config names.
    flags = [one.value for one in assignments if one.key in ("plugin", "plugin+") and one.origin == FLAG]
    copy_named = any(is_copy(str(plugin)) for value in flags for plugin in as_list(value))
    for one in assignments:
        if one.key in ("plugin", "plugin+"):
            require(one.value is not None or one.origin != FLAG, "--plugin needs a file or a module.")
            if one.origin == FLAG or not copy_named:
                plugins += map(str, as_list(one.value))
            continue
        plugins += class_paths(one)
        if one.key.startswith(TAKE_CLASSES):
            search_last(Path.cwd())
            for module in (
                re.findall(r"([\w.]+)\.\w+", str(one.value)) if not isinstance(one.value, type) else ()
            ):
                reload_if_edited(module)
        rest.append(one)
    for plugin in plugins:
        load_plugin(plugin)
    # Absolute, so that a saved config works from any folder.
    return list(
        dict.fromkeys(str(Path(p).expanduser().resolve()) if p.endswith(".py") else p for p in plugins)
    ), rest


def choose_precision(assignments: Sequence[Assignment]) -> list[Assignment]:
    """Replace `auto` by what the run took when it began, or for a new run by this machine's fastest."""
    last = last_values(assignments)
    if last.get(PRECISION) != "auto":
        return [one for one in assignments if (one.key, one.value) != (PRECISION, "auto")]
    folder = last.get("run_dir")
    begun = folder and Path(folder, LAST).expanduser().exists()
    if checkpoint := folder if begun else last.get("ckpt_path"):
        config = read_checkpoint(find_checkpoint(checkpoint))[KEY]["config"]
        precision = config.get("trainer", {}).get("precision")
    else:
        precision = fastest_precision(last.get("trainer.accelerator", "auto"))
    return [*(one for one in assignments if one.key != PRECISION), Assignment(PRECISION, precision, "auto")]


def choose_dtype(
    assignments: Sequence[Assignment], model: StoredModel | None, command: str
) -> list[Assignment]:
    """An evaluation's `dtype` stands for the precision in which the weights have that type."""
    last, others = last_values(assignments), [one for one in assignments if one.key != DTYPE]
    if command not in ("validate", "test", "predict") or model is None:
        require(DTYPE not in last, "`dtype` is for scoring a MODEL. In training, set `trainer.precision`.")
        return others
    asked, accelerator = last.get(DTYPE), last.get("trainer.accelerator", "auto")
    require(not (asked and last.get(PRECISION)), "Give either `dtype` or `trainer.precision`, not both.")
    on_gpu = accelerator in ("auto", "cuda", "gpu") and torch.cuda.is_available()
    if last.get(PRECISION) or not (asked or on_gpu):
        return others
    dtype = model.dtype_for(asked, "cuda")
    # fp32 weights keep a GPU's usual mixed precision.
    return (
        [*others, Assignment(PRECISION, PRECISIONS[dtype], DTYPE)] if asked or dtype.itemsize == 2 else others
    )


def choose_accumulation(assignments: Sequence[Assignment]) -> list[Assignment]:
    """An accumulation that is given after a config's micro-batch size takes its place."""
    kept: list[Assignment] = []
    for one in assignments:
        if one.key == "trainer.accumulate_grad_batches":
            kept = [
                other
                for other in kept
                if other.key != "micro_batch_size" or other.origin == one.origin != FLAG
            ]
        kept.append(one)
    return kept


def choose_class(
    assignments: Sequence[Assignment], section: str, default: type[Base], base: type, package: str
) -> type[Base]:
    """The class that `section.class_path` names: a dotted path, or a name in the package."""
    named = [one for one in assignments if one.key == f"{section}.class_path"]
    if not named:
        return default
    path = named[-1].value
    module, _, name = str(path).rpartition(".")
    # Importing a class runs its module, which only the user may ask for.
    require(
        not (module and named[-1].stored),
        f"{named[-1].origin} was trained with {path}. Pass --{section}={path}.",
    )
    try:
        chosen = path if isinstance(path, type) else getattr(import_module(module or package), name)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"Cannot find the {section} class {path!r}: {error}.") from error
    require(
        isinstance(chosen, type) and issubclass(chosen, base),
        f"The {section} class {path!r} must be a {base.__name__}.",
    )
    return cast(type[Base], chosen)
