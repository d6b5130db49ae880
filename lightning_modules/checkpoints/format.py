"""The checkpoint file: Lightning's, with one more entry that makes it self-contained.

`checkpoint["attnlab"]` holds plain data only. `DecoderModule.on_save_checkpoint` lists it.
"""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import CheckpointIO

from attention import ConfigError, require
from datamodules.io.atomic import replacing
from lightning_modules.checkpoints.files import is_intact, writing_checkpoint
from lightning_modules.checkpoints.sharded import INDEX, make_replaceable, read_sharded, remove_unlinked
from lightning_modules.distributed.shards import full_tensor, map_tensors
from lightning_modules.migrations.models import upgraded_checkpoint

KEY = "attnlab"
LAST = Path("checkpoints/last.ckpt")
BEFORE_DECAY = Path("checkpoints/before_decay.ckpt")

Checkpoint = dict[str, Any]


def find_checkpoint(reference: str | Path) -> Path:
    """A checkpoint itself, or the last one of a run folder."""
    path = Path(reference).expanduser()
    require(path.exists(), f"There is no checkpoint or run folder at {path}.")
    if path.is_dir() and not (path / INDEX).exists():
        # A sweep's run that extends a shorter one begins with only the second.
        found = [path / name for name in (LAST, BEFORE_DECAY) if (path / name).exists()]
        if found:
            return found[0]
        hint = " If it is a sweep's, name one of the runs in it." if any(path.glob(f"*/*/{LAST}")) else ""
        raise ConfigError(f"{path} is not a run folder with a checkpoint: it has no {LAST}.{hint}")
    return path


def read_checkpoint(path: Path, mapped: bool = True) -> Checkpoint:
    """Read a checkpoint without running any code in it. Mapped tensors are read only when used."""

    def read(file: Path) -> Any:
        require(
            is_intact(file),
            f"{file} is truncated, damaged or not an attnlab checkpoint. Restore it from a copy.",
        )
        return torch.load(file, map_location="cpu", weights_only=True, mmap=mapped)

    try:
        checkpoint = read_sharded(path, read) if path.is_dir() else read(path)
    except ConfigError:
        raise
    except PermissionError as error:
        raise ConfigError(f"Cannot read {path}: permission denied.") from error
    except Exception as error:  # A damaged archive raises whatever its parser trips on.
        raise ConfigError(
            f"{path} is truncated, damaged or not an attnlab checkpoint. Restore it from a copy."
        ) from error
    require(isinstance(checkpoint, dict) and KEY in checkpoint, f"{path} is not an attnlab checkpoint.")
    return upgraded_checkpoint(dict(checkpoint), path)


class AtomicCheckpointIO(CheckpointIO):
    """Lightning stages a checkpoint in TMPDIR, from where a kill or a full disk can destroy the last one."""

    def save_checkpoint(self, checkpoint: Checkpoint, path: str | Path, storage_options: Any = None) -> None:
        path = Path(path)
        with writing_checkpoint(path), replacing(path) as file:
            torch.save(checkpoint, file)
            make_replaceable(path)
        remove_unlinked(path.parent)

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> Checkpoint:
        # Not mapped: the optimizer's state would go on living in the file.
        return dict(map_tensors(full_tensor, read_checkpoint(Path(path), mapped=False)))

    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)
