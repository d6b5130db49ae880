"""Ways in which a run with valid settings can end early."""


class RunError(RuntimeError):
    """A run cannot go on. The message says why, and what was kept."""


class DivergedError(RunError):
    """The loss or the weights are no longer finite."""

    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"Training diverged: non-finite {what} by step {step}. Earlier checkpoints are untouched. "
            "Lower model.optimizer.lr and muon_lr, or lengthen the warm-up."
        )
