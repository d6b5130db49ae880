"""The text that a model's weights have seen, in their own run and in those that they come from."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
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

    def overlap_with(self, corpus: Corpus) -> float:
        """The share of the corpus's validation text that was trained on. More than a little is refused."""
        if self.held_out and self.held_out.is_that_of(corpus):
            return self.held_out.overlap
        share = self.seen.share_of(corpus.scored.validation) if len(self.seen.hashes) else 0.0
        require(
            share <= MOST_SEEN,
            f"The model was trained on at least {share:.0%} of the text that it would be scored on. Name "
            "text that it has not seen, or name none to score it on its own held-out text.",
        )
        return share

    def with_training_on(self, corpus: Corpus) -> "History":
        if self.held_out and self.held_out.kept and self.held_out.tokens == corpus.fingerprint():
            return self
        prepared = corpus.prepared
        kept = text_digest(prepared.validation_texts())
        held_out = HeldOut(
            corpus.fingerprint(),
            corpus.source_digest(),
            prepared.validation_digest,
            kept,
            exact=prepared.has_text and kept == prepared.validation_digest,
            overlap=max(self.overlap_with(corpus), prepared.validation_overlap or 0),
        )
        return replace(self, seen=self.seen.including(prepared.train), held_out=held_out)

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
