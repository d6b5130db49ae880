"""Training and evaluation with Lightning, and the loader of trained models."""

from lightning_modules.conversion import Conversion
from lightning_modules.inference.completion import complete
from lightning_modules.language_model import LanguageModel
from lightning_modules.models import load_model
from lightning_modules.optim.optimizer import OptimizerSettings
from lightning_modules.optim.schedule import Schedule
from lightning_modules.question_answering import QuestionAnswering
from lightning_modules.recall import Recall
from lightning_modules.trainer import make_trainer

__all__ = [
    "Conversion",
    "LanguageModel",
    "OptimizerSettings",
    "QuestionAnswering",
    "Recall",
    "Schedule",
    "complete",
    "load_model",
    "make_trainer",
]
