"""The names that `datamodules` exports."""

from datamodules.corpus.datamodule import Corpus
from datamodules.corpus.packing import IGNORE, Batch
from datamodules.errors import DataError
from datamodules.qa import NQ, Example, HotpotQA, PopQA, Questions, QuestionSet, TriviaQA
from datamodules.synthetic.fuzzy_recall import FuzzyRecall
from datamodules.synthetic.groups import S3, Parity
from datamodules.synthetic.mqar import MQAR
from datamodules.synthetic.multi_hop import MultiHop
from datamodules.synthetic.selective_copy import SelectiveCopy
from datamodules.synthetic.task import Synthetic
from datamodules.tokenizer.tokenizer import Tokenizer

__all__ = [
    "IGNORE",
    "MQAR",
    "NQ",
    "S3",
    "Batch",
    "Corpus",
    "DataError",
    "Example",
    "FuzzyRecall",
    "HotpotQA",
    "MultiHop",
    "Parity",
    "PopQA",
    "QuestionSet",
    "Questions",
    "SelectiveCopy",
    "Synthetic",
    "Tokenizer",
    "TriviaQA",
]
