"""Ways in which a run with valid settings can end early."""

import signal
from pathlib import Path


class RunError(RuntimeError):
    """A run cannot go on. The message says why, and what was kept.

    Attributes:
        status: What the command exits with.
    """

    status = 1


class DivergedError(RunError):
    """The loss or the weights are no longer finite."""

    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"Training diverged: non-finite {what} by step {step}. Earlier checkpoints are untouched. "
            "Lower model.optimizer.lr and muon_lr, or lengthen the warm-up."
        )


class InterruptedRun(RunError):
    """A signal stopped the run, which has saved its state."""

    def __init__(self, number: int, step: int, folder: Path) -> None:
        name = signal.Signals(number).name
        super().__init__(
            f"Stopped by {name} and saved at step {step}. The same command with --run_dir {folder} continues."
        )
        self.status = 128 + number
