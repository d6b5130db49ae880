"""Question answering sets: files or hub rows to examples, prompts and official scores."""

from datamodules.qa.example import Example
from datamodules.qa.question_set import QuestionSet
from datamodules.qa.scoring import RULES, Rule
from datamodules.qa.sets import NQ, HotpotQA, PopQA, Questions, TriviaQA, named_sets

__all__ = [
    "NQ",
    "RULES",
    "Example",
    "HotpotQA",
    "PopQA",
    "QuestionSet",
    "Questions",
    "Rule",
    "TriviaQA",
    "named_sets",
]
