"""What the author of a sparse attention sets."""

from dataclasses import dataclass
from math import ceil

from attention.errors import require


@dataclass(frozen=True)
class Selection:
    """How many keys each query attends to. Counts are in tokens.

    Attributes:
        top_k: The most keys that a query sees, with those below.
        block_size: Keys are pooled, scored and chosen in blocks, counted from each document's start. With
            more than one token in a block, a query always sees its own block, up to itself.
        keep_first: The blocks that hold so many of the document's first tokens are always chosen.
        keep_recent: And those that hold so many of the newest, the query's own included.
        groups: The heads of each of so many groups choose together, by the mean softmax of their scores.
        warmup_steps: In so many first steps of training, attention is dense and only the indexer selects.
        reuse: Take the selection of the nearest earlier layer that makes one.
    """

    top_k: int
    block_size: int = 1
    keep_first: int = 0
    keep_recent: int = 0
    groups: int | None = None
    warmup_steps: int = 0
    reuse: bool = False

    def __post_init__(self) -> None:
        least = {"top_k": 1, "block_size": 1, "keep_first": 0, "keep_recent": 0, "warmup_steps": 0}
        for name, lowest in (least | ({} if self.groups is None else {"groups": 1})).items():
            value = getattr(self, name)
            require(
                type(value) is int and value >= lowest,
                f"A selection's {name} is a whole number from {lowest}, not {value!r}.",
            )
        size = self.block_size
        first = ceil(self.keep_first / size) * size
        # The own block is whole, or so short that the newest tokens just reach into one more.
        owns = (size, (self.keep_recent - 2) % size + 1) if size > 1 else (0,)
        always = first + max(own + ceil(max(self.keep_recent - own, 0) / size) * size for own in owns)
        require(
            always <= self.top_k,
            f"A top_k of {self.top_k} cannot hold the {always} tokens that a query may always see, with "
            f"blocks of {size}, the first {self.keep_first} and the newest {self.keep_recent}.",
        )


@dataclass(frozen=True)
class Index:
    """The parts of a layer that only its scores use. They are found when it is built.

    Attributes:
        entries: Of the memory.
        reads_input: Their gradient would reach the layer's input.
    """

    parameters: tuple[str, ...] = ()
    entries: tuple[str, ...] = ()
    reads_input: bool = False
