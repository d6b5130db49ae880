"""What every LightningModule here shares: a decoder, its optimizer, and a self-contained checkpoint."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from lightning.pytorch import Callback
from lightning.pytorch.trainer.states import TrainerFn

from attention import origin_of, require
from attention.kernels.registry import require_kernel
from attention.plugins.code import FRAMEWORKS
from attention.plugins.recipe import parameters_of
from attention.spec import Init
from datamodules import Corpus, Tokenizer
from datamodules.batching import Leg, global_seed
from datamodules.interface import TokenData, as_batch
from datamodules.io.secrets import conceal
from datamodules.roles import Input, Rounding
from decoder import Architecture, Decoder, Description, LayerGroups, Shape, describe
from decoder.kernels import Kernels, choose_kernels
from lightning_modules.callbacks.matmul_library import MatmulLibrary
from lightning_modules.callbacks.training_log import TrainingLog
from lightning_modules.checkpoints.arguments import (
    AttentionChoice,
    architecture_of,
    as_group,
    stored_arguments,
)
from lightning_modules.checkpoints.format import KEY, Checkpoint
from lightning_modules.checkpoints.settings import refuse_conflicts, require_same_weights
from lightning_modules.decoder_steps import DecoderSteps
from lightning_modules.distillation import Distillation
from lightning_modules.distributed.fsdp import FullySharded, load_weights
from lightning_modules.internals import attached_trainer, restore_step
from lightning_modules.migrations import FORMAT
from lightning_modules.models import DECODER, StoredModel, open_model
from lightning_modules.optim.optimizer import MuonAdamW, OptimizerSettings
from lightning_modules.optim.schedule import Schedule
from lightning_modules.records.caveats import WITHOUT_CLASS, Caveats, overlap
from lightning_modules.records.history import History
from lightning_modules.records.lineage import Fork, forked_from, lineage_of
from lightning_modules.records.record import Record
from lightning_modules.settings.plain import flatten, plain

NETWORK_METHODS = {"configure_model", "forward", "summed_loss"}


class DecoderModule(DecoderSteps):
    """Trains a decoder on the targets of its batches.

    Args:
        attention: A name, a class or a class path, or a mapping of that `name` and the attention's
            arguments. A list of those is a pattern that repeats over the layers. By default mha.
        shape: The sizes of the decoder.
        layer_groups: What neighbouring layers share.
        window: Keys that a query sees, itself included. A list is a pattern that repeats over the layers,
            with null for no limit.
        pretrained: Start from this MODEL, with its tokenizer. What is not given is the MODEL's own. Only
            settings that need no new weights may differ from it.
        document_mask: Keep packed documents from seeing each other. By default true.
        kernel: `auto` takes for each layer the fastest kernel that passes a self-test. Or one of
            xformers, sdpa, flex, blocked, fla, chunked and eager, or a plugin's.
        optimizer: The optimizer.
        schedule: How the learning rates move.
        activation_checkpointing: Compute each block again in the backward pass, to save memory.
        compile: Compile each block and the loss with torch.compile. `gpu` does so only on a GPU.
        seed: Determines the first weights. By default, the seed of `seed_everything`.
        tokenizer: For plain DataLoaders: the one that made their ids, or a hub id, folder or tokenizer.json.
        teacher: Learn this MODEL's predictions in place of the text's next tokens. A new model takes its
            tokenizer.
        trainable: `attention` freezes everything outside the attention layers.
        init: The rule for the first weights. By default zero_output.
        narrow_residual: In a mixed precision, keep the residual stream in 16 bits, which moves fewer bytes.

    Attributes:
        context: The length of the sequences that it is run on.
        config: The settings of the run, which checkpoints carry.
        scores: The results of the latest evaluation.
        record: That of the run, which checkpoints carry too.
        trained_on: The digests of the questions that the decoder has been fine-tuned on.
        history: The text that it has been trained on.
        predecessor: The stored model that it is fine-tuned or converted from.
        lineage: Where it was branched, oldest first.
        caveats: Those that come with its weights and its code.
    """

    architecture: Architecture
    description: Description
    kernel_choice: Kernels

    def __init__(
        self,
        attention: AttentionChoice | None = None,
        shape: Shape | Mapping[str, Any] = Shape(),
        layer_groups: LayerGroups | Mapping[str, Any] = LayerGroups(),
        window: int | list[int | None] | None = None,
        pretrained: Input[str | None] = None,
        document_mask: bool | None = None,
        kernel: Rounding[str] = "auto",
        optimizer: OptimizerSettings | Mapping[str, Any] | str = OptimizerSettings(),
        schedule: Schedule | Mapping[str, Any] | str = Schedule(),
        activation_checkpointing: Rounding[bool] = False,
        compile: Rounding[bool | Literal["gpu"]] = False,
        seed: int | None = None,
        tokenizer: Tokenizer | str | None = None,
        teacher: Input[str | None] = None,
        trainable: Literal["all", "attention"] = "all",
        init: Init | None = None,
        narrow_residual: Rounding[bool] = False,
    ) -> None:
        super().__init__(as_group(Schedule, schedule))
        require_kernel(kernel)
        require(
            trainable in ("all", "attention"), f"`model.trainable` is all or attention, not {trainable!r}."
        )
        self.distillation, self.trainable = Distillation(str(teacher)) if teacher else None, trainable
        stored = None if pretrained is None else open_model(pretrained)
        self.architecture = architecture_of(
            attention, shape, layer_groups, window, init, stored.architecture if stored else None
        )
        self.document_mask = (not stored or stored.document_mask) if document_mask is None else document_mask
        self._mask_given = document_mask is not None
        self.kernel, self.optimizer_settings = kernel, as_group(OptimizerSettings, optimizer)
        self.activation_checkpointing, self.narrow_residual = activation_checkpointing, narrow_residual
        self._compile, self.compile_blocks = compile, compile is True
        self.seed = global_seed() if seed is None else seed
        self.origin = origin_of(self.architecture.attention.name)
        self.pretrained = None
        self.context, self.trained_on = 1, frozenset[int]()
        self.source_context, self.source_files = 0, dict[str, str]()
        self.history, self.caveats, self._overlap = History(), Caveats(), 0.0
        self.record: Record | None = None
        self.scores = {}
        self.config: dict[str, Any] = {}
        self._data: TokenData | None = None
        self.predecessor: StoredModel | None = None
        self.lineage: list[Fork] = []
        self._has_leg = self._is_forking = False
        self._tokenizer = Tokenizer.load(tokenizer) if isinstance(tokenizer, str) else tokenizer
        if stored:
            self._start_from(stored, str(pretrained))
        elif self.distillation and self._tokenizer is None:
            self._tokenizer = self.distillation.stored.tokenizer

        arguments = self.architecture.resolved().to_dict() | {
            "pretrained": pretrained and str(pretrained),
            "document_mask": self.document_mask,
            "kernel": kernel,
            "optimizer": replace(self.optimizer_settings, lr=self.optimizer_settings.adamw_lr),
            "schedule": self.schedule,
            "activation_checkpointing": activation_checkpointing,
            "compile": compile,
            "seed": self.seed,
            "teacher": teacher and str(teacher),
            "trainable": trainable,
            "narrow_residual": narrow_residual,
        }
        del arguments["vocab_size"]
        # `TrainingLog` logs them. Lightning would refuse a DataModule that has another `seed` among its own.
        self.save_hyperparameters(plain(arguments), logger=False)

    def _start_from(self, stored: StoredModel, name: str) -> None:
        self.architecture = replace(self.architecture, vocab_size=stored.architecture.vocab_size)
        require_same_weights(self.architecture, stored.architecture, name)
        require(
            self._tokenizer is None or _same(self._tokenizer, stored.tokenizer),
            f"{name} was trained with another tokenizer. Leave `tokenizer` out.",
        )
        self.pretrained = stored
        self._take_over(stored)

    def branch(self, stored: StoredModel, parent: str, begun: bool) -> None:
        """Get ready to load the parent's checkpoint, or if the branch has `begun` its own."""
        self.architecture = replace(self.architecture, vocab_size=stored.architecture.vocab_size)
        require_same_weights(self.architecture, stored.architecture, parent)
        self.lineage = lineage_of(stored.checkpoint[KEY]) if begun else forked_from(stored, parent)
        self._tokenizer, self.history, self._is_forking = stored.tokenizer, stored.history, not begun

    def _take_over(self, stored: StoredModel) -> None:
        """All but the network."""
        self._tokenizer = stored.tokenizer
        self.context, self.trained_on = stored.context, stored.trained_on
        self.source_context, self.source_files = stored.context, stored.source_files
        self.history, self.caveats, self.predecessor = stored.history, dict(stored.caveats), stored
        if stored.checkpoint and stored.checkpoint[KEY]["own_class"] == _own_class(type(self)):
            self.caveats.pop(WITHOUT_CLASS, None)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: torch.device | str | None = None,
        strict: bool | None = True,
        weights_only: bool | None = True,
        **arguments: Any,
    ) -> Self:
        """The module of a checkpoint, or of any other MODEL, with its stored arguments under the given ones.

        It is on the CPU unless `map_location` names a device. The file is always read with `weights_only`.
        """
        stored = open_model(checkpoint_path)
        known: dict[str, Any] = stored_arguments(stored) | {
            "pretrained": str(checkpoint_path),
            "tokenizer": None,
        }
        module = cls(
            **{name: known[name] for name in parameters_of(cls, skip=0) if name in known} | arguments
        )
        if module.pretrained is None:  # A subclass need not have that argument.
            module._start_from(stored, str(checkpoint_path))
        module.configure_model()
        if stored.checkpoint:
            module.on_load_checkpoint(stored.checkpoint)
        # Again, for parameters that a subclass makes in its own `configure_model`.
        keys = module.load_state_dict(stored.other_weights(), strict=False)
        missing = [name for name in keys.missing_keys if not name.startswith(DECODER)]
        if strict is not False and missing:
            warnings.warn(f"{checkpoint_path} has no weights for {', '.join(missing)}.", stacklevel=2)
        return module.to(map_location) if isinstance(map_location, str | torch.device) else module

    def bind(self, data: TokenData) -> None:
        """Settle the tokenizer, before any text is read or any weight is made.

        A model that has one gives it to the data. A new model takes the data's.
        """
        if self._tokenizer is not None:
            data.use_tokenizer(self._tokenizer)
        self._data = data
        self._describe(data.context, data.vocabulary())

    def _describe(self, context: int, vocabulary: int) -> None:
        if not (self.pretrained or self.lineage or self._built):
            self.architecture = replace(self.architecture, vocab_size=vocabulary)
        self.context, self.description = context, describe(self.architecture, context)

    @property
    def data(self) -> TokenData:
        assert self._data is not None, "bind() comes first"
        return self._data

    @property
    def tokenizer(self) -> Tokenizer:
        return self.data.tokenizer if self._tokenizer is None else self._tokenizer

    @property
    def longest_context(self) -> int:
        """Training on short sequences does not shorten the context that the weights came with."""
        return max(self.context, self.source_context)

    @property
    def _built(self) -> bool:
        return hasattr(self, "decoder")

    def choose_kernel(self, device: torch.device, dtype: torch.dtype) -> None:
        self.kernel_choice = choose_kernels(self.architecture, self.kernel, device, dtype)
        self.compile_blocks = device.type == "cuda" if self._compile == "gpu" else bool(self._compile)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not hasattr(data, "use_tokenizer"):
            self._use_plain_loaders(getattr(data, "tokenizer", None))
        elif not self._is_bound_to(data):
            self.bind(data)
            data.setup(stage)
        self._tokenizer = self.tokenizer
        self.note_text(training=stage == "fit")
        self.choose_kernel(self.trainer.strategy.root_device, self.compute_dtype)
        if self.distillation and stage == "fit":
            self.distillation.check(self.tokenizer, self.context, skip=True)
            self.distillation.load(self.trainer.strategy.root_device, self.compute_dtype)
            self.trained_on |= self.distillation.stored.trained_on

    def note_text(self, training: bool = False) -> None:
        """Refuse validation text that the weights were trained on, and remember what they are to train on."""
        corpus = self._data if isinstance(self._data, Corpus) else None
        if corpus and training:
            teachers = [self.distillation.stored.history] if self.distillation else []
            self.history = self.history.with_training_on(corpus, teachers)
        self._overlap = self.history.overlap_with(corpus) if corpus else 0.0

    def score_caveats(self) -> Caveats:
        """With that of its validation text."""
        return self.caveats | overlap(self._overlap)

    @property
    def first_step(self) -> int:
        """At which its last leg began."""
        return self.lineage[-1].step if self.lineage else 0

    def legs(self, seed: int) -> list[Leg]:
        """`TrainingLoader` asks this, so that a run on the same text goes on where the last one stopped."""
        if self._data is None:
            return [(0, seed)]
        resumed = self.global_step > self.first_step
        self.history, self._has_leg = self.history.with_leg(self._data, seed, resumed), True
        return self.history.progress[-1].legs

    def _history_by_now(self) -> History:
        steps = self.global_step - self.first_step
        return self.history.after_draws(steps * self.data.batch_size) if self._has_leg else self.history

    def teardown(self, stage: str) -> None:
        self.history, self._has_leg = self._history_by_now(), False

    def _is_bound_to(self, data: TokenData) -> bool:
        """Another model may have given the data its own tokenizer since."""
        return data is self._data and _same(self.tokenizer, data.tokenizer)

    def _use_plain_loaders(self, theirs: Any) -> None:
        if isinstance(theirs, Tokenizer):
            self._tokenizer = self._tokenizer or theirs
            require(_same(self._tokenizer, theirs), "The DataModule's tokenizer is not that of the model.")
        require(
            self._tokenizer is not None,
            "The model needs a vocabulary. Pass it the `tokenizer` that made the ids, or use a Corpus.",
        )
        self._data = None
        self._describe(self.context, len(self.tokenizer))

    def configure_model(self) -> None:
        if not self._built:
            self._build()
        self.decoder.fixed_shapes = isinstance(self._data, Corpus)
        if hasattr(self, "kernel_choice"):
            self.decoder.backend = self.kernel_choice.backend

    def _build(self) -> None:
        strategy = attached_trainer(self) and self.trainer.strategy
        self.origin = origin_of(self.architecture.attention.name)  # Its plugin may have been loaded again.
        # On the CPU, so that the weights do not depend on the device's generator.
        with torch.device("cpu"):
            if isinstance(strategy, FullySharded):
                self.decoder = strategy.build(self.architecture, (self.pretrained or self).seed)
                if self.pretrained:
                    load_weights(self.decoder, self.pretrained.weights())
            elif self.pretrained:
                self.decoder = replace(self.pretrained, architecture=self.architecture).load().train()
            else:
                self.decoder = Decoder(self.architecture, self.seed)
        others = self.pretrained.other_weights() if self.pretrained else {}
        if others and (unused := self.load_state_dict(others, strict=False).unexpected_keys):
            warnings.warn(
                f"{type(self).__name__} has no place for the weights {', '.join(unused)}.", stacklevel=2
            )
        for name, parameter in self.decoder.named_parameters():
            if self.trainable == "attention" and ".attention." not in name:
                parameter.requires_grad_(False)
        self.decoder.activation_checkpointing = self.activation_checkpointing
        self.decoder.narrow_residual = self.narrow_residual
        if self.compile_blocks:
            self.decoder.compile_parts()

    def configure_callbacks(self) -> list[Callback]:
        present = self.trainer.callbacks  # type: ignore[attr-defined]
        return [
            kind() for kind in (TrainingLog, MatmulLibrary) if not any(isinstance(c, kind) for c in present)
        ]

    def configure_optimizers(self) -> Any:
        """Muon and AdamW as one optimizer. It follows `schedule`, unless a subclass adds a scheduler."""
        others = [p for name, p in self.named_parameters() if not name.startswith(DECODER)]
        ranks = trainer.world_size if (trainer := attached_trainer(self)) else 1
        return MuonAdamW(self.decoder, self.optimizer_settings, others, ranks)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if (rows := as_batch(batch)) and self._data is None and rows["inputs"].shape[1] > self.context:
            self._describe(rows["inputs"].shape[1], self.architecture.vocab_size)
        super().on_train_batch_start(batch, batch_idx)

    def base_weights(self) -> str | None:
        """The digest of the model that it starts from."""
        return self.pretrained.digest() if self.pretrained else None

    def teachers(self) -> list[str]:
        """The digests of the models that a result depends on, beside `pretrained`."""
        return [self.distillation.digest] if self.distillation else []

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.steps.require_finite(self.global_step, self.parameters())
        # A subclass's `save_hyperparameters()` may have put a class or a Tokenizer there.
        objects = {"attention": self.architecture.resolved().attention.to_dict(), "tokenizer": None}
        checkpoint["hyper_parameters"] = conceal(
            plain({k: objects.get(k, v) for k, v in self.hparams.items()})
        )
        checkpoint[KEY] = {
            "format": FORMAT,
            "architecture": self.architecture.resolved().to_dict(),
            "plugin": self.origin and self.origin.to_dict(),
            "tokenizer": self.tokenizer.to_dict(),
            "context": self.longest_context,
            "document_mask": self.document_mask,
            "tokens": int(self.steps.tokens),
            "scores": self.scores,
            "data": self._data and self._data.fingerprint(),
            "trained_on": torch.tensor(sorted(self.trained_on), dtype=torch.long),
            "seed": self.decoder.seed,
            "source_files": self.source_files,
            "history": self._history_by_now().to_dict(),
            "config": self.config,
            "record": self.record and asdict(self.record),
            "caveats": {kind: said for kind, said in self.caveats.items() if kind != WITHOUT_CLASS},
            "own_class": _own_class(type(self)),
            "teachers": self.teachers(),
            "lineage": list(map(asdict, self.lineage)),
        }

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        if attached_trainer(self) is None:
            return  # `load_from_checkpoint` has taken all of this already.
        stored = checkpoint[KEY]
        remedy = "Build the model with `load_from_checkpoint`."
        theirs = Architecture.from_dict(stored["architecture"])
        self.architecture, self.hparams["init"] = replace(self.architecture, init=theirs.init), theirs.init
        if not self._is_forking:  # `branch` has compared what may not change.
            refuse_conflicts(_flat(self.architecture), _flat(theirs), "the checkpoint", remedy)
            self.lineage = lineage_of(stored)
        if not self._mask_given:
            self.document_mask = self.hparams["document_mask"] = stored["document_mask"]
        require(
            _same(self.tokenizer, Tokenizer.from_dict(stored["tokenizer"])),
            f"The checkpoint was trained with another tokenizer. {remedy}",
        )
        self.trained_on, self.history = (
            frozenset(stored["trained_on"].tolist()),
            History.from_dict(stored["history"]),
        )
        self.source_context, self.source_files = (
            stored["context"],
            stored["source_files"] or self.source_files,
        )
        self.caveats |= stored["caveats"]
        self.decoder.reseed(stored["seed"])
        self.note_text(training=self.trainer.state.fn == TrainerFn.FITTING)
        if self.trainer.state.fn == TrainerFn.FITTING:
            require(
                stored["teachers"] == self.teachers(),
                "The checkpoint was trained with another teacher, or that one's weights have changed. "
                "To go on with this one, start a new run from the checkpoint with `model.pretrained`.",
            )
            self.steps.tokens = torch.tensor(stored["tokens"])
            self.scores = stored["scores"]
            if self._data and self.trainer.max_epochs == -1:  # Else only Lightning knows the epoch.
                restore_step(self.trainer, checkpoint)


def _own_class(kind: type) -> str | None:
    """The name of a user's subclass, if a plain decoder with its weights may compute something else."""
    own = (one for one in kind.__mro__ if one.__module__.partition(".")[0] not in FRAMEWORKS)
    return next((one.__name__ for one in own if vars(one).keys() & NETWORK_METHODS), None)


def _flat(architecture: Architecture) -> dict[str, Any]:
    return flatten(architecture.resolved().to_dict(), "model.")


def _same(first: Tokenizer, second: Tokenizer) -> bool:
    return first is second or first.to_dict() == second.to_dict()
