"""Converts between safetensors files and the decoder's state dict. Pickled weights are never read."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from attention import ConfigError, require
from decoder.architecture import Architecture
from decoder.description import skeleton
from decoder.huggingface.config import family_of
from decoder.huggingface.families import Family
from decoder.huggingface.repository import Repository

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class ExportFiles:
    """An export's config.json, its weights under their stored names, and its Python files by name."""

    config: dict[str, Any]
    weights: dict[str, Tensor]
    code: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Naming:
    """How a family stores the decoder's tensors. Without one, they keep their names behind a prefix."""

    family: Family | None
    architecture: Architecture

    def grouped(self, state: Mapping[str, Tensor]) -> dict[str, list[str]]:
        """For each stored name, the decoder's tensors that it holds."""
        groups = defaultdict(list)
        for name in state:
            stored = (
                self.family.stored_name(name, self._attention(name)) if self.family else f"decoder.{name}"
            )
            groups[stored].append(name)
        return groups

    def stored(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            stored: self._joined(names[0], [state[name] for name in names])
            for stored, names in self.grouped(state).items()
        }

    def _joined(self, name: str, parts: Sequence[Tensor]) -> Tensor:
        t, blocks = parts[0], self._blocks(name)
        if len(parts) > 1:
            t = torch.cat([part.unflatten(0, (blocks, -1)) for part in parts], dim=1).flatten(0, 1)
        return self._adjusted(name, t, -1)

    def part(self, name: str, among: Mapping[str, Tensor], stored: Tensor) -> Tensor:
        """One of the tensors that a stored one holds. `among` has their shapes."""
        t, blocks = self._adjusted(name, stored, 1), self._blocks(name)
        if len(among) == 1:
            return t
        parts: Sequence[Tensor] = torch.unflatten(t, 0, (blocks, -1)).split(
            [len(one) // blocks for one in among.values()], dim=1
        )
        return parts[list(among).index(name)].flatten(0, 1)

    def _attention(self, name: str) -> str:
        in_block = name.startswith("blocks.")
        return self.architecture.attention.at(int(name.split(".")[1])).name if in_block else ""

    def _blocks(self, name: str) -> int:
        by_head = self.family and self.family.interleaved and self._attention(name) != "gated_deltanet"
        return self.architecture.shape.heads if by_head else 1

    def _adjusted(self, name: str, t: Tensor, sign: int) -> Tensor:
        if self.family and self.family.gain_offset and re.search(r"(?<!head_)norm\.weight$", name):
            return t.double() + sign * self.family.gain_offset
        transposed = self.family and self.family.transposed and name.startswith("blocks.") and t.ndim == 2
        return t.T if transposed else t


class StoredWeights(Mapping[str, Tensor]):
    """The decoder's state dict. Each tensor is read when it is asked for, so no file stays in memory.

    Local files are checked at once, and others when they have been downloaded.
    """

    def __init__(self, repository: Repository, architecture: Architecture, family: Family | None) -> None:
        self._repository, self._filenames = repository, _filenames(repository)
        self._naming = Naming(family, architecture)
        self._expected = skeleton(architecture).state_dict()
        self._groups = self._naming.grouped(self._expected)
        self._stored_as = {name: stored for stored, names in self._groups.items() for name in names}
        if repository.revision is None or all(
            (repository.folder / name).exists() for name in self._filenames
        ):
            self.checked()

    def checked(self) -> "StoredWeights":
        """With all files downloaded, and their tensors' names and shapes compared with the network's."""
        _ = self._places
        return self

    def __iter__(self) -> Iterator[str]:
        return iter(self._expected)

    def __len__(self) -> int:
        return len(self._expected)

    def __getitem__(self, name: str) -> Tensor:
        stored = self._stored_as[name]
        among = {one: self._expected[one] for one in self._groups[stored]}
        return self._naming.part(name, among, _read(*self._places[stored]))

    @cached_property
    def _places(self) -> dict[str, tuple[Path, str]]:
        """Each tensor's file and its name there."""
        family, model = self._naming.family, self._repository.name
        places, tensors = {}, {}
        for path in map(self._repository.file, self._filenames):
            with _opened(path) as file:
                for key in file.offset_keys():
                    name = key
                    for pattern, replacement in family.renames.items() if family else ():
                        name = re.sub(pattern, replacement, name)
                    # Older files hold masks, and RoPE's frequencies. transformers too computes those anew.
                    if name in self._groups or (name and not name.endswith(".inv_freq")):
                        places[name], tensors[name] = (path, key), file.get_tensor(key).to("meta")
        if family and "head.weight" not in self._expected:
            head, table = family.stored_name("head.weight"), family.stored_name("embedding.weight")
            if place := places.pop(head, None):  # A file may keep the shared table under either name.
                tensors.setdefault(table, tensors.pop(head))
                require(
                    torch.equal(_read(*place), _read(*places.setdefault(table, place))),
                    f"{model} holds an {head} of its own. Set its tie_word_embeddings to false.",
                )
        _require_match(tensors, self._naming.stored(self._expected), model)
        return places


def open_weights(
    repository: Repository, architecture: Architecture, native: bool
) -> Callable[[], Mapping[str, Tensor]]:
    """Return a function that gives the state dict of a family's model, or of an export with custom code."""
    family = family_of(repository.read_json("config.json")) if native else None
    return StoredWeights(repository, architecture, family).checked


def _read(path: Path, key: str) -> Tensor:
    with _opened(path) as file:
        return torch.as_tensor(file.get_tensor(key))


def write_weights(weights: Mapping[str, Tensor], folder: Path) -> None:
    """As one file, or as shards with an index if there are more than `SHARD_BYTES`."""
    shards: list[dict[str, Tensor]] = [{}]
    for name, tensor in weights.items():
        if shards[-1] and sum(t.nbytes for t in (*shards[-1].values(), tensor)) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = tensor
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        filename = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else SINGLE
        save_file(unshared(shard), folder / filename, metadata={"format": "pt"})
        (folder / filename).chmod(folder.stat().st_mode & 0o666)  # safetensors leaves it private.
        files |= dict.fromkeys(shard, filename)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(t.nbytes for t in weights.values())}, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def unshared(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy the tensors that layers share, since safetensors cannot store one tensor under two names."""
    tensors: dict[str, Tensor] = {}
    seen: set[int] = set()
    for name, tensor in weights.items():
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = (tensor.clone() if storage in seen else tensor).contiguous()
        seen.add(storage)
    return tensors


def _filenames(repository: Repository) -> list[str]:
    # Local files are tried first, so that a cached model needs no network.
    for filename in sorted((SINGLE, INDEX), key=lambda name: not (repository.folder / name).exists()):
        if not repository.has(filename):
            continue
        if filename == SINGLE:
            return [SINGLE]
        shards = repository.read_json(INDEX).get("weight_map")
        if not isinstance(shards, dict):
            raise ConfigError(f"The {INDEX} of {repository.name} has no weight_map.")
        return sorted(set(shards.values()))
    raise ConfigError(
        f"{repository.name} has no {SINGLE}. attnlab reads no pickles such as pytorch_model.bin, "
        "since those can run code. transformers converts them with `model.save_pretrained`."
    )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"{path} is truncated, damaged or unreadable ({error}). Fetch it again.") from error


def _require_match(stored: Mapping[str, Tensor], expected: Mapping[str, Tensor], model: str) -> None:
    both = [(name, stored[name], expected[name]) for name in expected if name in stored]
    faults = {
        "missing": [name for name in expected if name not in stored],
        "unexpected": [name for name in stored if name not in expected],
        "of another shape": [name for name, found, wanted in both if found.shape != wanted.shape],
        "quantised": [
            name
            for name, found, wanted in both
            if wanted.is_floating_point() and (not found.is_floating_point() or found.itemsize < 2)
        ],
    }
    listed = [f"{len(names)} {fault}, such as {names[0]}" for fault, names in faults.items() if names]
    require(not listed, f"The tensors of {model} do not fit its config.json: {'; '.join(listed)}.")
