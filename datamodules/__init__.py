"""Text in, token batches out."""

from datamodules.corpus import Corpus
from datamodules.errors import DataError
from datamodules.packing import IGNORE, Batch
from datamodules.tokenizer import Tokenizer

__all__ = ["IGNORE", "Batch", "Corpus", "DataError", "Tokenizer"]
