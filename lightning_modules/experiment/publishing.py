"""Puts a command's files into its folder. It replaces only its own, once the new ones exist."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock

from datamodules.cache import file_digest
from datamodules.io.atomic import write_text
from datamodules.progress import say
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.reporting.figures import skipping_figure

# The digest of each file that was last published in a folder.
WRITTEN = ".written.json"


@dataclass
class Draft:
    """Where a command writes.

    Attributes:
        whole: No figure has failed, whose earlier version would then be the only one.
    """

    path: Path
    whole: bool = True

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.path)

    @contextmanager
    def drawing(self, name: str) -> Iterator[None]:
        """A figure that cannot be drawn costs no results."""
        with skipping_figure(name):
            try:
                yield
            except Exception:
                self.whole = False
                raise


@contextmanager
def publishing(folder: Path, keep_earlier: bool = True) -> Iterator[Draft]:
    """Once the block has ended well, the draft's files take their places in the folder.

    Args:
        keep_earlier: Move results that differ from the new ones to `earlier-N/`.
    """
    draft = Draft(folder / ".draft")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".draft.lock"):
        shutil.rmtree(draft.path, ignore_errors=True)
        draft.path.mkdir()
        try:
            yield draft
            _publish(draft, RunFolder(folder), keep_earlier)
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)


def _publish(draft: Draft, run: RunFolder, keep_earlier: bool) -> None:
    folder = run.path
    # The summary goes last, since it says that the work is done.
    files = sorted(filter(Path.is_file, draft.path.rglob("*")), key=lambda path: path == draft.run.summary)
    new = {path.relative_to(draft.path).as_posix(): file_digest(path) for path in files}
    for name in [
        name for name in new if not (folder / name).parent.resolve().is_relative_to(folder.resolve())
    ]:
        say(f"Warning: {folder / name} is not written, since a link leads out of the folder.")
        del new[name]
    before, now = (one.summary_if_whole() | {"command": None} for one in (run, draft.run))
    ours = _unchanged(folder)
    if "versions" in before and not (folder / WRITTEN).exists():
        # attnlab wrote here, but which of these files are its own is not known.
        _move_to_earlier(folder, [name for name in new if (folder / name).is_file()])
    elif keep_earlier and before != now:
        _move_to_earlier(folder, list(ours))
    run.rename_users_files(
        name
        for name in new
        if name not in ours and (folder / name).is_file() and file_digest(folder / name) != new[name]
    )
    stale = {name: one for name, one in ours.items() if name not in new and (folder / name).exists()}
    for name in new:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft.path / name).replace(folder / name)
    write_text(folder / WRITTEN, json.dumps(new if draft.whole else stale | new, indent=1))
    for name in stale if draft.whole else ():
        (folder / name).unlink()


def _unchanged(folder: Path) -> dict[str, str]:
    """The files that are still as they were published. The list may be a stranger's, so paths are checked."""
    with suppress(OSError, ValueError, TypeError):
        return {
            name: digest
            for name, digest in dict(json.loads((folder / WRITTEN).read_bytes())).items()
            if (path := folder / name).resolve().is_relative_to(folder.resolve()) and path.is_file()
            if file_digest(path) == digest
        }
    return {}


def _move_to_earlier(folder: Path, names: list[str]) -> None:
    earlier = next(path for number in count(1) if not (path := folder / f"earlier-{number}").exists())
    for name in names:
        (earlier / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(earlier / name)
    if names:
        say(f"The earlier results are now in {earlier}.")
