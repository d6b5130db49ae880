"""What every task is given, and what it returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from datamodules import Tokenizer
from datamodules.progress import progress
from decoder import Decoder
from lightning_modules.distributed.ranks import all_gather_objects
from lightning_modules.records.caveats import Caveats
from studies.statistics import Interval

Answer = TypeVar("Answer")
Row = dict[str, Any]


@dataclass(frozen=True)
class LoadedModel:
    """A model on this rank's device.

    Attributes:
        context: The shortest that any model of the evaluation was trained on.
        batch_tokens: About how many tokens it takes at once.
        source_files: The settings of the Hugging Face model that it is or comes from.
    """

    name: str
    decoder: Decoder
    tokenizer: Tokenizer
    context: int
    batch_tokens: int
    rank: int = 0
    ranks: int = 1
    source_files: Mapping[str, str] = field(default_factory=dict)

    def in_batches(
        self, task: str, batches: Iterable[Sequence[int]], work: Callable[[Sequence[int]], Iterable[Answer]]
    ) -> list[Answer]:
        """Deal out batches of indices to the ranks. Each rank gets all results, in the indices' order."""
        ours, found = list(batches)[self.rank :: self.ranks], dict[int, Answer]()
        for batch in progress(f"{self.name}: {task}", ours, unit="batch", disable=self.rank > 0):
            found |= zip(batch, work(batch), strict=True)
        found = {index: answer for part in all_gather_objects(found) for index, answer in part.items()}
        return [found[index] for index in range(len(found))]


@dataclass(frozen=True)
class Score:
    """One number, with its 95% interval over the examples.

    Attributes:
        higher_is_better: None where that is not known.
        per_token: It compares only between models with one tokenizer.
        terms: One for each example, whose mean is the value. They pair it with another model's.
    """

    metric: str
    value: float
    ci95: Interval | None
    higher_is_better: bool | None
    per_token: bool = False
    terms: Sequence[float] = ()


@dataclass(frozen=True)
class TaskResult:
    """One model on one task.

    Attributes:
        digest: Identifies the examples and how they were posed. Only scores with equal ones are paired.
        context: The most tokens that were read at once.
        details: Further entries for the summary.
        samples: A row for each example.
    """

    task: str
    examples: int
    digest: str
    context: int
    scores: list[Score]
    details: Row = field(default_factory=dict)
    samples: list[Row] = field(default_factory=list)
    caveats: Caveats = field(default_factory=dict)


Work = Callable[[LoadedModel], list[TaskResult]]
"""A task whose examples are ready, so that a mistake in them has shown before any model runs."""
