"""Which text is for training and which for validation, decided by content alone."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from datamodules.corpus.documents import EmptyRows, Piece, first_bytes
from datamodules.corpus.overlap import KnownText, Overlap
from datamodules.corpus.passages import PASSAGE_CHARACTERS, PassageSample, Survey, passages
from datamodules.corpus.sources import Source, empty_source, read_sources
from datamodules.corpus.tokens.workers import Workers
from datamodules.errors import DataError
from datamodules.progress import progress

SHORTEST_PASSAGE = 256
FEWEST_PASSAGES = 8
HOLDOUT_BYTES = 2_000_000


class CorpusSplit:
    """The two sides of a corpus. Building one reads the files once, and a hub stream's head.

    Args:
        sources: The text to train on. May be empty when `validation` is not.
        validation: The text to validate on. If empty, passages of `sources` are held out.
        share: The share of the sources to hold out.
        validation_bytes: A bound on the validation text.
        sample_bytes: How much training text to keep for training a tokenizer.
        folder: Keeps what was found in each part, for another process or a later command.

    Attributes:
        sizes: The bytes of text that were read of each source.
        empty_rows: Of both sides.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        validation: Sequence[Source],
        share: float,
        validation_bytes: int | None,
        sample_bytes: int,
        folder: Path | None = None,
        workers: Workers | None = None,
    ) -> None:
        self._sources, self._validation, self._validation_bytes = sources, validation, validation_bytes
        self._folder, self._workers = folder, workers or Workers()
        self._sample = PassageSample(sample_bytes, "tokenizer")
        samples = [self._sample] if sample_bytes else []
        # Whoever brings a validation set has chosen the split: their documents are not edited.
        self.known = KnownText(remove_lines=not validation)
        self.passage_size, self.empty_rows = PASSAGE_CHARACTERS, EmptyRows()
        if validation:
            # First, so that a mistake in it is found before the long read.
            self.validation_size = self._learn_validation()
            self.sizes = self._survey(samples)
        else:
            limit = validation_bytes or HOLDOUT_BYTES
            self.passage_size = self._choose_passage_size(share, limit)
            self._held_out = PassageSample(limit, "validation")
            self.sizes = self._survey([*samples, self._held_out])
            self._held_out.shrink(min(limit, round(share * sum(self.sizes))))
            self.validation_size = self._learn_validation()

    def validation(self, count: EmptyRows | None = None) -> Iterator[Piece]:
        if self._validation:
            pieces = read_sources(self._validation)
            return passages(first_bytes(count(pieces) if count else pieces, self._validation_bytes))
        return (Piece(text, opens=True) for text in self._held_out.texts())

    def training_sample(self) -> list[str]:
        pieces = (Piece(text, opens=True) for text in self._sample.texts())
        return [piece.text for piece in Overlap(self.known).remove(pieces)]

    def _learn_validation(self) -> int:
        size = 0
        for text, _ in self.validation(self.empty_rows):
            # Memory stays bounded: of a large validation set, lines are compared for the start only.
            self.known.learn(text, by_line=not self._validation or size < HOLDOUT_BYTES)
            size += len(text.encode())
        return size

    def _survey(self, samples: Sequence[PassageSample]) -> list[int]:
        budgets, owners = {sample.purpose: sample.budget for sample in samples}, []
        surveys: list[Survey] = []
        for owner, source in enumerate(self._sources):
            most = source.survey_bytes() if source.streamed else None
            for part in [source] if source.streamed else source.parts():
                folder = (self._folder or Path()) / f"survey-{len(surveys)}"
                surveys.append(Survey(part, folder, self.passage_size, budgets, most))
                owners.append(owner)
        sizes, blank = [0] * len(self._sources), set(owners)
        with progress("Reading", total=sum(one.survey_bytes() for one in self._sources), unit="B") as bar:
            for survey, owner in zip(self._workers.ahead(surveys), owners, strict=True):
                found = survey.work(bar.update) if self._folder else survey.read(bar.update)
                sizes[owner] += found.size
                self.empty_rows.count += found.empty_rows
                blank -= set() if found.blank else {owner}
                for sample in samples:
                    for text in found.samples[sample.purpose]:
                        sample.offer(text)
        if blank:
            raise empty_source(self._sources[min(blank)])
        return sizes

    def _head(self) -> Iterator[Piece]:
        for source in self._sources:
            size = 0
            for piece in passages(read_sources([source])):
                yield piece
                size += len(piece.text.encode())
                if source.streamed and size >= source.survey_bytes():
                    break

    def _choose_passage_size(self, share: float, limit: int) -> int:
        """Many documents are held out whole. A few are cut finely enough to draw from all over them."""
        size = documents = 0
        for text, opens in self._head():
            size += len(text)
            documents += opens
            if size * share >= FEWEST_PASSAGES * PASSAGE_CHARACTERS:
                break
        parts = 1 if documents * share >= 1 else FEWEST_PASSAGES
        return min(max(int(min(size * share, limit) / parts), SHORTEST_PASSAGE), PASSAGE_CHARACTERS)


def nothing_left(source: Source | None) -> DataError:
    return DataError(
        f"No training text{f' of {source.name}' if source else ''} is left once the validation text is taken "
        "out: the source is tiny, repeats itself, or is the validation set. Give `data.source` more text, or "
        "`data.validation` other text."
    )
