"""An experiment: its settings from configs and flags, and the run folder that it fills."""

from lightning_modules.experiment.experiment import Experiment
from lightning_modules.experiment.runs import Outcome, evaluate, fit

__all__ = ["Experiment", "Outcome", "evaluate", "fit"]
