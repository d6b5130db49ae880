"""The text that a model's weights have seen, in their own run and in those that they come from."""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch

from attention import require
from datamodules import Corpus
from datamodules.batching import Leg
from datamodules.corpus.held_out import text_digest
from datamodules.corpus.sketch import Sketch
from datamodules.interface import TokenData

# Texts share stock phrases. More than this share of them is the same text.
MOST_SEEN = 0.05
# With more than this share of its phrases seen, a training text continues the last one.
SAME_TEXT = 0.25


@dataclass(frozen=True)
class HeldOut:
    """The latest run's split. A digest that is None is not known.

    Attributes:
        tokens: The corpus's fingerprint.
        source: The digest of its source's bytes.
        text: That of its validation text.
        kept: That of the run's copy of this text, which may hold only its start.
        exact: Whether the copy gives the very tokens that the run was validated on.
        overlap: The share of the text that also occurs in what the weights were trained on.
    """

    tokens: str
    source: str | None = None
    text: str | None = None
    kept: str | None = None
    exact: bool = False
    overlap: float = 0.0

    def is_that_of(self, corpus: Corpus) -> bool:
        if corpus.prepared.train and self.tokens in (corpus.fingerprint(), corpus.streams_digest()):
            return True
        return corpus.prepared.validation_digest in (self.text, self.kept)


@dataclass(frozen=True)
class Progress:
    """How far the weights have come through the training order of one text, in rows of one length.

    Attributes:
        text: Digests, of which any one identifies the text.
    """

    text: list[str]
    context: int
    legs: list[Leg]
    drawn: int


@dataclass(frozen=True)
class History:
    """`progress` ends with the latest run's."""

    seen: Sketch = field(default_factory=Sketch)
    held_out: HeldOut | None = None
    progress: list[Progress] = field(default_factory=list)

    def share_seen(self, corpus: Corpus) -> float:
        """Of the corpus's validation text."""
        if self.held_out and self.held_out.is_that_of(corpus):
            return self.held_out.overlap
        return self.seen.share_of(corpus.scored.validation)

    def overlap_with(self, corpus: Corpus) -> float:
        """The same, but more than a little is refused, unless the run itself was validated on that text."""
        share = self.share_seen(corpus)
        require(
            share <= MOST_SEEN or (self.held_out and self.held_out.is_that_of(corpus)),
            f"The model was trained on at least {share:.0%} of the text that it would be scored on. Name "
            "text that it has not seen, or name none to score it on its own held-out text.",
        )
        return share

    def with_training_on(self, corpus: Corpus, teachers: Sequence["History"] = ()) -> "History":
        if self.held_out and self.held_out.kept and self.held_out.tokens == corpus.fingerprint():
            return self
        prepared, before = corpus.prepared, self.overlap_with(corpus)
        seen, kept = self.seen.including(prepared.train), text_digest(prepared.validation_texts())
        # The corpus compares whole lines, and so misses copies that were edited or wrapped anew.
        phrases = max([seen.share_of(prepared.validation), *(one.share_seen(corpus) for one in teachers)])
        held_out = HeldOut(
            corpus.fingerprint(),
            corpus.source_digest(),
            prepared.validation_digest,
            kept,
            exact=prepared.has_text and kept == prepared.validation_digest,
            overlap=max(before, prepared.validation_overlap, phrases * (phrases > MOST_SEEN)),
        )
        progress = list(self.progress)
        # A text that has grown is shuffled much as before, so the start of its order would be a replay.
        if progress and self.seen.share_of(prepared.train[0]) > SAME_TEXT:
            progress[-1] = replace(progress[-1], text=[*progress[-1].text, corpus.fingerprint()])
        return History(seen, held_out, progress)

    def with_leg(self, data: TokenData, seed: int, resumed: bool) -> "History":
        """With the present run's part of the order. A new run's begins where the last on this text ended."""
        summary = data.summary()
        training = "" if getattr(data, "tuning_split", False) else summary.get("train_digest")
        text = [one for one in (data.fingerprint(), training) if one]
        same = [one for one in self.progress if one.context == data.context and set(one.text) & set(text)]
        legs: list[Leg] = [(0, seed)]
        for last in same[-1:]:
            legs = (
                [*last.legs[:-1], (last.legs[-1][0], seed)] if resumed else [*last.legs, (last.drawn, seed)]
            )
        others = [one for one in self.progress if one not in same]
        return replace(self, progress=[*others, Progress(text, data.context, legs, legs[-1][0])])

    def after_draws(self, count: int) -> "History":
        """Of the present run."""
        *others, own = self.progress
        return replace(self, progress=[*others, replace(own, drawn=own.legs[-1][0] + count)])

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"seen": torch.from_numpy(self.seen.hashes.copy())}

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"seen": b64encode(self.seen.hashes.astype("<i8").tobytes()).decode()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "History":
        hashes = np.frombuffer(b64decode(stored["seen"]), "<i8").astype(np.int64)
        return cls.from_dict({**stored, "seen": torch.from_numpy(hashes)})

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "History":
        held_out = HeldOut(**stored["held_out"]) if stored["held_out"] else None
        progress = [Progress(**one) for one in stored["progress"]]
        return cls(Sketch(stored["seen"].numpy().copy()), held_out, progress)
