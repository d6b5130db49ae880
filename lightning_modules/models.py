"""The one loader for MODEL: a run folder, a checkpoint, or a Hugging Face id or folder."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import decode_source
from itertools import chain, groupby
from pathlib import Path
from typing import Any, cast, get_args

import torch
from torch import Tensor, nn

from attention import ConfigError, origin_of, require
from datamodules import DataError, Tokenizer
from datamodules.cache import digest
from decoder import Architecture, Decoder
from decoder.check.gate import require_checks
from decoder.construction import is_plugin
from decoder.huggingface import (
    PLUGIN_FILE,
    Repository,
    context_of,
    is_hub_id,
    open_weights,
    read_config,
)
from decoder.kernels import choose_kernels
from lightning_modules.checkpoints.dtype import PRECISIONS, DType
from lightning_modules.checkpoints.format import (
    KEY,
    LAST,
    Checkpoint,
    find_checkpoint,
    read_checkpoint,
)
from lightning_modules.checkpoints.plugin_copy import allowing_changed_code as allowing_changed_code
from lightning_modules.checkpoints.plugin_copy import require_plugin
from lightning_modules.checkpoints.settings import WEIGHTLESS
from lightning_modules.distributed.shards import full_tensor, map_tensors
from lightning_modules.migrations.models import digested, upgraded_export
from lightning_modules.records.caveats import Caveats, unchecked, unfinished, without_class
from lightning_modules.records.history import History
from lightning_modules.records.record import PRECISION
from lightning_modules.settings.plain import flatten

DECODER = "decoder."
# In an export, the hashes of the questions and the text that it was trained on.
TRAINED_ON_FILE = "trained_on.json"


@dataclass(frozen=True)
class StoredModel:
    """A trained model whose weights have not been read yet.

    Attributes:
        context: The longest that it, or a model that it comes from, was trained on or made for.
        weights: Reads the decoder's state dict.
        document_mask: Whether packed documents were kept apart in its training.
        trained_on: The digests of the questions that it was fine-tuned on.
        checkpoint: All that Lightning saved, with mapped tensors. Empty for a Hugging Face folder.
        seed: That it was built with. A plugin may have drawn tensors from it that are not saved.
        source_files: The settings and chat templates of the Hugging Face model that it is or comes from.
        caveats: Those of every number that comes from it.
        history: The text that it was trained on.
        folder: That of its run, if it lies in one.
    """

    architecture: Architecture
    tokenizer: Tokenizer
    context: int
    weights: Callable[[], Mapping[str, Tensor]]
    document_mask: bool = True
    trained_on: frozenset[int] = frozenset()
    checkpoint: Checkpoint = field(default_factory=dict, repr=False)
    seed: int = 0
    source_files: dict[str, str] = field(default_factory=dict, repr=False)
    caveats: Caveats = field(default_factory=dict)
    history: History = field(default_factory=History, repr=False)
    folder: Path | None = None

    def check(self, names: Sequence[str], skip: bool = False, precision: str = "32-true") -> Caveats:
        """Require these checks of its plugin. Returns the caveats that a result must carry."""
        if not skip:
            require_checks(self.architecture, names, self.context, precision)
        return self.caveats | unchecked(skip and is_plugin(self.architecture))

    @property
    def config(self) -> dict[str, Any]:
        """The settings of its run. They may be a stranger's."""
        return dict(self.checkpoint.get(KEY, {}).get("config", {}))

    def digest(self, code: str | None = None) -> str:
        """Of its weights and code, which can change under one name. `code` replaces the plugin's digest."""
        hashes = {
            name: hashlib.sha256(t.detach().float().contiguous().numpy().data).hexdigest()
            for name, t in chain(self.weights().items(), self.other_weights().items())
        }
        origin = origin_of(self.architecture.attention.name)
        return digest([digested(self.architecture.resolved()), hashes, code or (origin and origin.digest)])

    def require_embedded(self, ids: Tensor) -> None:
        """A tokenizer may have more tokens than the embedding has rows, which matters once a text has one."""
        rows = self.architecture.vocab_size
        if len(self.tokenizer) > rows and ids.numel() and (largest := int(ids.max())) >= rows:
            token = self.tokenizer.backend.id_to_token(largest)
            raise ConfigError(
                f"The input has the token {token!r} (id {largest}), but the model's embedding has only "
                f"{rows:,} rows. Remove the token from the text, or extend the embedding with transformers' "
                "`resize_token_embeddings`."
            )

    def other_weights(self) -> dict[str, Tensor]:
        """What a subclass of the LightningModule keeps beside the decoder."""
        state = self.checkpoint.get("state_dict", {})
        return {name: full_tensor(t) for name, t in state.items() if not name.startswith(DECODER)}

    def changed(self, settings: Mapping[str, Any] | None) -> "StoredModel":
        """With other values for settings under `model` that need no weights."""
        stored = self.architecture.to_dict()
        known = flatten(stored, "model.")
        for key, value in flatten(settings or {}, "model.").items():
            require(
                key in known and key.startswith(WEIGHTLESS),
                f"`{key}` cannot change for trained weights. Only the window, RoPE and norm_eps can.",
            )
            (stored["shape"] if ".shape." in key else stored)[key.rpartition(".")[2]] = value
        try:
            return replace(self, architecture=Architecture.from_dict(stored)) if settings else self
        except TypeError as error:
            raise ConfigError(f"A value in {dict(settings or {})} is of the wrong type.") from error

    def dtype_for(self, asked: DType | torch.dtype | None, device: str | torch.device = "cpu") -> torch.dtype:
        """If none is asked for, fp32 on a CPU. Elsewhere that of its run's precision, or the stored one."""
        if isinstance(asked, torch.dtype):
            return asked
        trained_in = (self.checkpoint.get(KEY, {}).get("record") or {}).get("settings", {}).get(PRECISION)
        on_gpu = {"bf16-mixed": "bfloat16", "16-mixed": "float16"}.get(str(trained_in), "stored")
        name = asked or ("float32" if torch.device(device).type == "cpu" else on_gpu)
        require(name in get_args(DType), f"`dtype` is one of {', '.join(get_args(DType))}, not {name!r}.")
        if name != "stored":
            return cast(torch.dtype, getattr(torch, name))
        stored = self.weights()["embedding.weight"].dtype
        return stored if stored in PRECISIONS else torch.float32

    def load(
        self,
        device: str | torch.device = "cpu",
        kernel: str = "auto",
        dtype: DType | torch.dtype | None = "float32",
    ) -> Decoder:
        """The decoder, in evaluation mode. It is filled block by block, to save memory."""
        weights, dtype = self.weights(), self.dtype_for(dtype, device)
        if origin_of(self.architecture.attention.name) is None:
            with torch.device("meta"):  # Drawing first weights takes longer than reading the real ones.
                decoder = Decoder(self.architecture, self.seed)
            decoder.to(dtype).to_empty(device=device)
        else:
            # A plugin may hold tensors that are not in its state dict.
            decoder = Decoder(
                self.architecture, self.seed, lambda group: nn.ModuleList(group).to(device, dtype)
            )
            decoder.to(device, dtype)
        if set(weights) != set(decoder.state_dict()):
            decoder.load_state_dict(weights)  # It names what does not fit.
        for _, names in groupby(weights, lambda name: name.split(".")[:2]):
            decoder.load_state_dict({name: weights[name] for name in names}, strict=False)
        if len(self.tokenizer) > self.architecture.vocab_size:
            decoder.embedding.register_forward_pre_hook(lambda _, given: self.require_embedded(given[0]))
        decoder.backend = choose_kernels(self.architecture, kernel, torch.device(device), dtype).backend
        return decoder.eval()


def open_model(reference: str | Path) -> StoredModel:
    """Find a MODEL and read its settings and tokenizer. Nothing that it holds or names is run.

    A plugin whose code is not the code that trained it is refused, outside `allowing_changed_code`.
    """
    path = Path(reference).expanduser()
    if (path / "config.json").is_file() and not (path / LAST).exists():
        return _open_repository(Repository(str(reference), path))
    if isinstance(reference, str) and is_hub_id(reference):
        return _open_repository(Repository.from_hub(reference))
    require(
        path.exists(),
        f"There is no checkpoint or run folder at {path}, nor a Hugging Face folder. A hub id is OWNER/NAME.",
    )
    return _open_checkpoint(reference)


def _open_repository(repository: Repository) -> StoredModel:
    config = repository.read_json("config.json")
    ours = upgraded_export(config.get(KEY, {}), repository.name)
    native, found = "architecture" not in ours, ours["caveats"]
    if native:
        architecture = read_config(config, repository.name)
    else:
        plugin = ours["plugin"]
        if plugin and plugin["source"] == PLUGIN_FILE:
            plugin |= {"source": str(repository.file(PLUGIN_FILE))}
            plugin |= {"files": {PLUGIN_FILE: decode_source(Path(plugin["source"]).read_bytes())}}
        found |= require_plugin(ours["architecture"]["attention"]["name"], plugin, repository.name)
        architecture = Architecture.from_dict(ours["architecture"])
    weights = open_weights(repository, architecture, native)
    repository.fetch_tokenizer()
    try:
        tokenizer = Tokenizer.load(repository.folder, pretrained=True)
    except DataError as error:
        raise ConfigError(f"The tokenizer of {repository.name} is unusable. {error}") from error
    # transformers leaves this file behind when it saves a model again.
    has_file = ours.get("trained_on") and repository.has(TRAINED_ON_FILE)
    seen = repository.read_json(TRAINED_ON_FILE) if has_file else {}
    return StoredModel(
        architecture,
        tokenizer,
        context_of(config),
        weights,
        ours["document_mask"],
        frozenset(seen.get("questions", ())),
        seed=ours.get("seed", 0),
        source_files=repository.read_settings(),
        caveats=found,
        history=History.from_json(seen["text"]) if seen else History(),
    )


def _open_checkpoint(reference: str | Path) -> StoredModel:
    checkpoint = read_checkpoint(path := find_checkpoint(reference))
    stored = checkpoint[KEY]
    found = require_plugin(stored["architecture"]["attention"]["name"], stored["plugin"], reference)
    found |= without_class(stored["own_class"])
    if not stored.get("stopped_early"):
        planned = stored["config"].get("trainer", {}).get("max_steps", 0)
        found |= unfinished(checkpoint.get("global_step", 0), planned)
    state = checkpoint["state_dict"]
    weights = {name.removeprefix(DECODER): t for name, t in state.items() if name.startswith(DECODER)}
    return StoredModel(
        Architecture.from_dict(stored["architecture"]),
        Tokenizer.from_dict(stored["tokenizer"]),
        stored["context"],
        lambda: map_tensors(full_tensor, weights),
        stored["document_mask"],
        frozenset(stored["trained_on"].tolist()),
        checkpoint,
        stored["seed"],
        stored["source_files"],
        stored["caveats"] | found,
        History.from_dict(stored["history"]),
        path.parent.parent if path.parent.name == LAST.parent.name else None,
    )


def load_model(
    reference: str | Path,
    device: str | torch.device = "cpu",
    kernel: str = "auto",
    dtype: DType | None = "float32",
) -> tuple[Decoder, Tokenizer]:
    """The decoder of a MODEL, in evaluation mode, and its tokenizer."""
    stored = open_model(reference)
    return stored.load(device, kernel, dtype), stored.tokenizer
