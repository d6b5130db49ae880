"""The names that `datamodules` exports."""

from datamodules.corpus.datamodule import Corpus
from datamodules.corpus.packing import IGNORE, Batch
from datamodules.errors import DataError
from datamodules.qa import NQ, Example, HotpotQA, PopQA, Questions, QuestionSet, TriviaQA
from datamodules.recall.mqar import MQAR
from datamodules.tokenizer.tokenizer import Tokenizer

__all__ = [
    "IGNORE",
    "MQAR",
    "NQ",
    "Batch",
    "Corpus",
    "DataError",
    "Example",
    "HotpotQA",
    "PopQA",
    "QuestionSet",
    "Questions",
    "Tokenizer",
    "TriviaQA",
]
