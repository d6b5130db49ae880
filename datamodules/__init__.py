"""Text or questions in, token batches out."""

from datamodules.corpus import Corpus
from datamodules.errors import DataError
from datamodules.packing import IGNORE, Batch
from datamodules.qa import NQ, Example, HotpotQA, PopQA, Questions, QuestionSet, TriviaQA
from datamodules.tokenizer import Tokenizer

__all__ = [
    "IGNORE",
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
