"""Checkpoints and exports of format 1."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch

from datamodules.io.secrets import conceal
from decoder import Architecture
from lightning_modules.migrations import FORMAT, is_current
from lightning_modules.migrations.configs import as_first_stored, record_of, upgraded_config
from lightning_modules.migrations.plugins import upgraded_origin
from lightning_modules.records import caveats
from lightning_modules.records.history import HeldOut, History, Progress
from lightning_modules.records.record import BASE_WEIGHTS, PLUGIN, TEACHER, TOKENS

KEY = "attnlab"
# The release that wrote an upgraded checkpoint.
WRITTEN_BY = "written_by"


def upgraded_checkpoint(checkpoint: dict[str, Any], name: object) -> dict[str, Any]:
    old = checkpoint[KEY]
    if is_current(old["format"], name):
        return checkpoint
    config, provenance = upgraded_config(old["config"]), old.get("provenance", {})
    arguments = conceal(config.get("model", {}) | checkpoint.get("hyper_parameters", {}))
    new = {key: old[key] for key in old.keys() - {"provenance", "check_skipped"}} | {
        "format": FORMAT,
        WRITTEN_BY: "0.2" if "seed" in old else "0.1",
        "config": config,
        "plugin": upgraded_origin(old["architecture"]["attention"]["name"], old["plugin"]),
        "context": max(old["context"], provenance.get("context", 0)),
        "source_files": provenance.get("files", {}),
        "trained_on": old.get("trained_on", torch.empty(0, dtype=torch.long)),
        # 0.1 loaded a pretrained model with the seed 0.
        "seed": old.get("seed", 0 if arguments.get("pretrained") else arguments.get("seed") or 0),
        "own_class": None,
        "teachers": old.get("teachers", []),
        "caveats": caveats.unchecked(old.get("check_skipped")),
        "history": _history(old, config, checkpoint.get("global_step", 0)).to_dict(),
    }
    return checkpoint | {KEY: new | {"record": _record(new)}, "hyper_parameters": arguments}


def upgraded_export(ours: Mapping[str, Any], name: object) -> dict[str, Any]:
    """The entry `attnlab` of a config.json, which a model from elsewhere does not have."""
    if ours and is_current(ours.get("format", 1), name):
        return dict(ours)
    new = {"document_mask": True, **ours, "caveats": caveats.unchecked(ours.get("check_skipped"))}
    if "architecture" in ours:
        new["plugin"] = upgraded_origin(ours["architecture"]["attention"]["name"], ours["plugin"])
    return new


def digested(architecture: Architecture) -> dict[str, Any]:
    """The settings that count in a model's digest, which runs of format 1 hold for their teachers."""
    settings = {key: value for key, value in architecture.to_dict().items() if key != "init"}
    return settings | {"attention": as_first_stored(settings["attention"])}


def _history(old: Mapping[str, Any], config: Mapping[str, Any], step: int) -> History:
    """Its text is known by the fingerprint alone. Every run began at the start of its order."""
    data, tokens = config.get("data", {}), old.get("data")
    if not tokens or "batch_size" not in data:
        return History(held_out=HeldOut(tokens) if tokens else None)
    own = None if "shots" in data else data.get("seed")  # A QA set's seed picks its sample.
    seed = int(config.get("seed_everything", 0) if own is None else own)
    progress = Progress(
        [tokens], data.get("context") or old["context"], [(0, seed)], step * data["batch_size"]
    )
    return History(held_out=HeldOut(tokens), progress=[progress])


def _record(new: Mapping[str, Any]) -> dict[str, Any] | None:
    if not (config := new["config"]):
        return None
    record, model = record_of(config), config.get("model", {})
    learned_from = [BASE_WEIGHTS] * bool(model.get("source")) + [TEACHER] * bool(model.get("teacher"))
    inputs = {TOKENS: new["data"]} | dict(zip(learned_from, new["teachers"], strict=False))
    code = {PLUGIN: new["plugin"]["digest"]} if new["plugin"] else {}
    return asdict(replace(record, code=record.code | code, inputs=record.inputs | inputs))
