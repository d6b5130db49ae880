"""The DataModule for language modelling."""

import math
from fractions import Fraction
from typing import get_args

from lightning.pytorch import LightningDataModule

from datamodules.batching import BatchLayout, EvaluationLoader, TrainingLoader, global_seed
from datamodules.cache import cache_at, digest
from datamodules.corpus.documents import DocumentUnit
from datamodules.corpus.held_out import LOSSY_SHARE, Documents
from datamodules.corpus.mixture import MixedRows, shares_of
from datamodules.corpus.packing import Batch, PackedRows, Row
from datamodules.corpus.sources import (
    Files,
    HubDataset,
    Reading,
    RemoteFiles,
    Source,
    content_of,
    require_one_split,
    standard_library,
)
from datamodules.corpus.tokens.binary import token_files
from datamodules.corpus.tokens.prepared import Prepared
from datamodules.corpus.tokens.preparing import Preparation
from datamodules.corpus.tokens.token_import import TokenImport
from datamodules.corpus.tokens.workers import Workers
from datamodules.corpus.tuning import TuningRows
from datamodules.errors import DataError, check_settings
from datamodules.io.files import find_files
from datamodules.io.remote import find_remote, is_address
from datamodules.io.secrets import conceal
from datamodules.progress import say
from datamodules.roles import Input, Rounding, Shown
from datamodules.tokenizer.streaming import Integers
from datamodules.tokenizer.tokenizer import Tokenizer, check_trainable, size_of

DEFAULT_VOCABULARY = 2048
LARGEST_VOCABULARY = 2**22
NOTABLE_OVERLAP = 0.01


class Corpus(LightningDataModule):
    """Documents, tokenized once into a shared cache and packed into rows.

    Args:
        source: Training text: a file, folder, glob, fsspec address or hub data set id, or a list of them.
            Files hold text, JSONL, CSV or Parquet, compressed or not, or the .bin tokens of nanoGPT or llm.c.
            By default, the source of Python's standard library.
        validation: Validation text, in the same forms. By default, a part of the source is held out.
        context: Tokens in a sequence.
        batch_size: Sequences in an optimizer step, over all devices and accumulated batches.
        tokenizer: A hub id, a folder or a tokenizer.json. By default, a byte-level BPE is trained on a
            sample of the training text.
        vocab_size: Rows of the embedding. A trained tokenizer grows up to it (default 2048). A given
            tokenizer is padded to it (default: its own size).
        column: The column of a table that holds the text.
        encoding: The encoding of files that are not Unicode, such as cp1252.
        documents: What one document is. `auto`: a table's row, or a text file split at <|endoftext|> lines.
            `file`: a whole file or hub split, its rows joined. Or each `line`, or each `paragraph`.
        subset: The configuration of a hub data set.
        split: The split of a hub data set to train on.
        validation_split: The split of a hub data set to validate on: of `validation` if that is a hub id
            (default `validation`), else of the source.
        revision: The commit or tag of a hub data set.
        token_limit: Keep only this many training tokens, from the start of the source.
        holdout: The share of the source to hold out when no validation text is named.
        validation_bytes: Use only this much of the validation text (default: all of it), or hold out
            about this much at most (default: 2 MB).
        seed: Orders the batches, and nothing else. By default, the seed of `seed_everything`.
        num_workers: Processes that load batches. The batches do not depend on it.
        cache_dir: Where tokens are kept. By default $ATTNLAB_CACHE, else ~/.cache/attnlab.
        tuning_split: Validate on training sequences that are set aside, as a sweep does to choose a
            learning rate. They are about as many as the validation text has, and at most a tenth.
        weights: Each source's share of the training sequences, such as [3, 1]. By default, the sources are
            one text, so each counts by its size.
        scored_bytes: Validate on only the start of the validation text. Unlike `validation_bytes`, this
            leaves what is held out as it is.

    Attributes:
        workers: Who helps to fill the cache, such as `Processes(8)`. The tokens do not depend on it.
    """

    def __init__(
        self,
        source: Input[str | list[str] | None] = None,
        validation: Input[str | list[str] | None] = None,
        context: int = 128,
        batch_size: int = 16,
        tokenizer: Input[str | None] = None,
        vocab_size: int | None = None,
        column: str = "text",
        encoding: str | None = None,
        documents: DocumentUnit = "auto",
        subset: str | None = None,
        split: str = "train",
        validation_split: str | None = None,
        revision: Input[str | None] = None,
        token_limit: int | None = None,
        holdout: float = 0.05,
        validation_bytes: Input[int | None] = None,
        seed: int | None = None,
        num_workers: Rounding[int] = 0,
        cache_dir: Shown[str | None] = None,
        tuning_split: bool = False,
        weights: list[float] | None = None,
        scored_bytes: Input[int | None] = None,
    ) -> None:
        super().__init__()
        self.source, self.validation = _names(source, "source"), _names(validation, "validation")
        self.context, self.batch_size = context, batch_size
        self.tokenizer_name, self.vocab_size = tokenizer, vocab_size
        self.reading = Reading(column, encoding, documents)
        self.subset, self.revision = subset, revision
        self.split, self.validation_split = split, validation_split
        self.token_limit, self.holdout, self.validation_bytes = token_limit, holdout, validation_bytes
        self.seed, self.num_workers, self.cache_dir = seed, num_workers, cache_dir
        self.tuning_split, self.weights, self.workers = tuning_split, weights, Workers()
        self.scored_bytes = scored_bytes
        self._given_tokenizer: Tokenizer | None = None
        self._prepared: Prepared | None = None
        self._check_settings()

    def _check_settings(self) -> None:
        counts = ("context", "batch_size", "vocab_size", "token_limit", "validation_bytes", "scored_bytes")
        check_settings(self, positive=counts, not_negative="num_workers", encoding=self.reading.encoding)
        if self.reading.rule not in get_args(DocumentUnit):
            raise DataError(f"`data.documents` must be one of {', '.join(get_args(DocumentUnit))}.")
        if self.vocab_size is not None and self.vocab_size > LARGEST_VOCABULARY:
            raise DataError(f"`data.vocab_size` can be {LARGEST_VOCABULARY:,} at most.")
        if self.vocab_size is not None and self.tokenizer_name is None:
            check_trainable(self.vocab_size)
        if self.weights is not None and (
            len(self.weights) != len(self.source) or not all(0 < one < math.inf for one in self.weights)
        ):
            raise DataError(
                f"`data.weights` needs a positive number for each of the {len(self.source)} names in "
                f"`data.source`, not {self.weights}."
            )

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Adopts a model's own tokenizer in place of the `tokenizer` and `vocab_size` settings."""
        self._given_tokenizer, self.vocab_size, self._prepared = tokenizer, None, None

    def vocabulary(self) -> int:
        """The rows that the embedding needs. Reads no text."""
        if self._given_tokenizer is not None:
            size = len(self._given_tokenizer)
        elif self.tokenizer_name is not None:
            size = size_of(self.tokenizer_name)
        else:
            return self.vocab_size or DEFAULT_VOCABULARY
        if self.vocab_size is not None and self.vocab_size < size:
            raise DataError(
                f"`data.vocab_size={self.vocab_size}` is less than the {size:,} tokens of "
                f"{self.tokenizer_name}. Raise it, or set it to null to take the tokenizer's size."
            )
        return self.vocab_size or size

    def prepare_data(self) -> None:
        """Fills the cache. Any number of processes may call this at once."""
        stage = self.trainer.state.fn if self.trainer else None
        self.setup(stage or "fit")

    def setup(self, stage: str = "fit") -> None:
        """Opens the cache, and fills it first if need be."""
        BatchLayout.of(self.trainer, self.batch_size)  # Refuses an impossible batch before any long work.
        training = stage == "fit" or self.tuning_split
        if self._prepared is None or (training and not self._prepared.train):
            self._prepared = self._preparation(training).prepare()
            self._scored = self._first_part(self._prepared)
            self._report(self._prepared)
        if training:
            self._training_rows()

    @property
    def tokenizer(self) -> Tokenizer:
        return self.prepared.tokenizer

    def summary(self) -> dict[str, int | float | str]:
        """Counts for each side that `setup` opened. Tokens are targets: the text's, and an EOT a document."""
        prepared, scored = self.prepared, self.scored
        summary: dict[str, int | float | str] = {}
        for side, streams in (("train", prepared.train), ("validation", [scored.validation])):
            for count in ("tokens", "documents", "bytes") if streams else ():
                summary[f"{side}_{count}"] = sum(getattr(stream.header, count) for stream in streams)
        for number, stream in enumerate(prepared.train if len(prepared.train) > 1 else ()):
            summary[f"train_tokens/{number}"] = stream.header.tokens
        if train_digest := self._train_digest():
            overlap = {key: getattr(prepared, key) for key in ("removed_bytes", "validation_overlap")}
            summary |= {"train_digest": train_digest[:10]} | overlap
        summary |= {"skipped_rows": prepared.skipped_rows} if prepared.skipped_rows else {}
        summary |= {"lost_share": scored.lost_share} if self.is_lossy else {}
        text = digest([self.fingerprint(), self.context]) if self.tuning_split else scored.validation_digest
        return summary | {"validation_digest": text, "cache": str(prepared.folder)}

    @property
    def is_lossy(self) -> bool:
        """Whether the tokens stand for less than the validation text, so that bits per byte would flatter."""
        return self.scored.lost_share > LOSSY_SHARE

    def fingerprint(self) -> str:
        """Identifies the training and validation tokens by content, wherever they came from."""
        return digest([self.streams_digest(), self._prefix]) if self._prefix else self.streams_digest()

    def streams_digest(self) -> str:
        """Of the tokens as the cache holds them, without the model's prefix."""
        sides = [self._train_digest(), self.prepared.validation.header.digest]
        return digest(sides + ["tuning"] * self.tuning_split)

    def source_digest(self) -> str:
        """Of the source's bytes, whatever is held out of them. It needs no `setup`."""
        return digest([content_of(source, cache_at(self.cache_dir)) for source in self._sources()])

    def _train_digest(self) -> str | None:
        digests = [stream.header.digest for stream in self.prepared.train]
        return (
            digest([digests, list(map(str, self._shares))]) if len(digests) > 1 else next(iter(digests), None)
        )

    def train_dataloader(self) -> TrainingLoader[Row, Batch]:
        seed = global_seed() if self.seed is None else self.seed
        layout, rows = BatchLayout.of(self.trainer, self.batch_size), self._training_rows()
        draw = rows.draw if isinstance(rows, MixedRows) else None
        return TrainingLoader(rows, layout, seed, self.trainer, self.num_workers, draw)

    def val_dataloader(self) -> EvaluationLoader[Row, Batch]:
        rows = self._training_rows(set_aside=True) if self.tuning_split else self._rows_of(self.scored)
        return EvaluationLoader(rows, BatchLayout.of(self.trainer, self.batch_size), self.num_workers)

    def validation_documents(self) -> list[Integers]:
        """The ids of each document, without the tokens that open and end it."""
        return self.scored.validation.mapped_documents()

    @property
    def prepared(self) -> Prepared:
        """The cache entry, with all of the held-out text."""
        if self._prepared is None:
            raise RuntimeError("Call setup() first.")
        return self._prepared

    @property
    def scored(self) -> Prepared:
        """The entry whose validation text is scored."""
        return self.prepared if self.scored_bytes is None else self._scored

    def _first_part(self, whole: Prepared) -> Prepared:
        if self.scored_bytes is None or self.scored_bytes >= whole.validation.header.bytes:
            return whole
        return self._validation_entry(whole, whole.tokenizer, self.scored_bytes)

    def validation_with(self, tokenizer: Tokenizer) -> "Corpus":
        """The text that is scored, set up with another model's tokenizer."""
        if tokenizer.to_dict() == self.tokenizer.to_dict():
            return self
        other = Corpus(context=self.context, cache_dir=self.cache_dir)
        other._prepared = self._validation_entry(self.scored, tokenizer, None)
        return other

    def _validation_entry(self, entry: Prepared, tokenizer: Tokenizer, most: int | None) -> Prepared:
        text = [Documents("held-out text", entry.validation_texts())]
        return Preparation(
            cache_at(self.cache_dir), [], text, self.holdout, most, [], tokenizer, len(tokenizer)
        ).prepare()

    @property
    def _prefix(self) -> tuple[int, ...]:
        """What opens a document in place of EOT. Only a pretrained model's tokenizer has any."""
        tokenizer = self.tokenizer
        return () if tokenizer.prefix_ids == (tokenizer.eos_id,) else tokenizer.prefix_ids

    def _rows_of(self, entry: Prepared) -> PackedRows:
        return PackedRows(entry.validation, self.context, keep_partial_row=True, prefix=self._prefix)

    @property
    def _shares(self) -> list[Fraction]:
        return shares_of(self.weights or [1])

    def _training_rows(self, set_aside: bool = False) -> PackedRows | TuningRows | MixedRows:
        if not (streams := self.prepared.train):
            raise RuntimeError("Call setup('fit') first.")
        sources: list[PackedRows | TuningRows] = []
        for number, (stream, share) in enumerate(zip(streams, self._shares, strict=True)):
            if stream.header.tokens < self.context:
                text = self.source[number] if len(streams) > 1 else "The training text"
                raise DataError(
                    f"{text} is too small: {stream.header.tokens:,} tokens do not fill one sequence "
                    f"of {self.context:,}. Give `data.source` more text, or lower `data.context`."
                )
            rows = PackedRows(stream, self.context, keep_partial_row=False, prefix=self._prefix)
            wanted = math.ceil(share * len(self._rows_of(self.prepared)))
            sources.append(TuningRows.of(rows, wanted, set_aside) if self.tuning_split else rows)
        return MixedRows(sources, self._shares) if len(sources) > 1 else sources[0]

    def _known_tokenizer(self) -> Tokenizer | None:
        if self._given_tokenizer is None and self.tokenizer_name is not None:
            self._given_tokenizer = Tokenizer.load(self.tokenizer_name)
        return self._given_tokenizer

    def _preparation(self, training: bool) -> Preparation | TokenImport:
        tokenizer = self._known_tokenizer()
        validation = self._validation_sources()
        sources: list[Source] = []
        if training or not validation or tokenizer is None:
            sources = self._sources()
            self._check_hub_settings([*sources, *validation])
        cache = cache_at(self.cache_dir)
        limit = self.token_limit
        limits = [limit and math.ceil(share * limit) for share in self._shares] if sources else []
        text = (cache, sources, validation, self.holdout, self.validation_bytes, limits)
        if not any(map(token_files, (*sources, *validation))):
            require_one_split(sources, validation)
            return Preparation(*text, tokenizer, self.vocabulary(), self.workers)
        if tokenizer is None:
            raise DataError(
                "A .bin file holds tokens. Set `data.tokenizer` to the tokenizer that wrote it, which for "
                "nanoGPT and llm.c is usually openai-community/gpt2."
            )
        return TokenImport(*text, tokenizer)

    def _sources(self) -> list[Source]:
        return self._find(self.source, "source", self.split) or [standard_library(self.reading.rule)]

    def _validation_sources(self) -> list[Source]:
        if self.validation or self.validation_split is None:
            return self._find(self.validation, "validation", self.validation_split or "validation")
        sources = self._find(self.source, "source", self.validation_split)
        return [source for source in sources if source.streamed]

    def _find(self, names: list[str], setting: str, split: str) -> list[Source]:
        def find(name: str) -> Source:
            if is_address(name):
                return RemoteFiles(name, tuple(find_remote(name, f"data.{setting}")), self.reading)
            if paths := find_files(name, f"data.{setting}"):
                return Files(name, tuple(paths), self.reading)
            return HubDataset(name, self.subset, split, self.revision, self.reading)

        return list(map(find, names))

    def _check_hub_settings(self, sources: list[Source]) -> None:
        """Ignoring `split` would train on a local folder's test files while the config says otherwise."""
        if any(source.streamed for source in sources):
            return
        defaults = {"subset": None, "split": "train", "validation_split": None, "revision": None}
        for name, default in defaults.items():
            if getattr(self, name) != default:
                raise DataError(
                    f"`data.{name}` applies to hub data sets only. Set it to {default or 'null'}, and pick "
                    "local files with `data.source` and `data.validation`."
                )

    def _report(self, prepared: Prepared) -> None:
        if self.trainer and self.trainer.global_rank:
            return
        if prepared.skipped_rows:
            say(f"Skipped {prepared.skipped_rows:,} rows, whose `{self.reading.column}` is empty.")
        if not (self.validation or self.validation_split):
            return
        if prepared.removed_bytes:
            say(f"Left {prepared.removed_bytes:,} bytes out of training, as they are also validation text.")
        if prepared.validation_overlap >= NOTABLE_OVERLAP:
            say(
                f"Warning: {prepared.validation_overlap:.0%} of the validation lines also occur inside "
                "training documents, so the validation loss will be too low. Check `data.validation`."
            )


def _names(value: str | list[str] | None, setting: str) -> list[str]:
    if value is None:
        return []
    names = [value] if isinstance(value, str) else list(value)
    if not names or not all(name.strip() for name in names):
        raise DataError(f"`data.{setting}` is empty. Name a file, folder, glob or hub id, or leave it out.")
    return list(conceal(names))
