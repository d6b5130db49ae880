"""The sets by name. Each has its place on the hub, and its rule in `scoring.RULES`."""

from collections.abc import Sequence
from typing import Any

from datamodules.errors import DataError
from datamodules.qa.question_set import QuestionSet


class PopQA(QuestionSet):
    """Facts about entities of every popularity (Mallen et al., 2022)."""

    name, hub_id = "popqa", "akariasai/PopQA"


class TriviaQA(QuestionSet):
    """Quiz questions (Joshi et al., 2017)."""

    # `rc.nocontext` repeats questions.
    name, hub_id, hub_subset = "triviaqa", "mandarjoshi/trivia_qa", "unfiltered.nocontext"


class HotpotQA(QuestionSet):
    """Questions that join two Wikipedia paragraphs (Yang et al., 2018)."""

    name, hub_id, hub_subset = "hotpotqa", "hotpotqa/hotpot_qa", "distractor"
    closed_book = True


class NQ(QuestionSet):
    """Search queries: the open form (Lee et al., 2019) of Natural Questions (Kwiatkowski et al., 2019)."""

    name, hub_id = "nq", "google-research-datasets/nq_open"


class Questions(QuestionSet):
    """Your own questions."""


SETS = {kind.name: kind for kind in (PopQA, TriviaQA, HotpotQA, NQ, Questions)}


def named_sets(references: Sequence[str], **settings: Any) -> dict[str, QuestionSet]:
    """`NAME` for a set on the hub, or `NAME=FILE`. A name that is no set's stands for your own questions."""
    found: dict[str, QuestionSet] = {}
    for reference in dict.fromkeys(references):
        name, _, source = reference.partition("=")
        key = name.lower().replace("_", "").replace("-", "").removesuffix("open")
        if not name.replace("-", "_").isidentifier() or not (source or key in SETS):
            raise DataError(
                f"{reference!r} is not a QA set. Give NAME=FILE, or one of: popqa, triviaqa, hotpotqa, nq."
            )
        name = key if key in SETS else name
        if name in found:
            raise DataError(f"The QA set {name} is named twice. Keep one.")
        found[name] = SETS.get(name, Questions)(source or None, **settings)
    return found
