"""A run's config of format 1, and the record that it stands for."""

import json
from collections.abc import Mapping
from typing import Any

from attention.plugins.hybrid import is_hybrid
from attention.plugins.recipe import LAYERS
from datamodules.io.secrets import conceal
from datamodules.qa import named_sets
from lightning_modules.checkpoints.settings import resolved_network
from lightning_modules.records.record import (
    BASE_WEIGHTS,
    CLASS_SETTINGS,
    HELD_OUT,
    PRECISION,
    TEACHER,
    TOKENIZER,
    TOKENS,
    TRAINING_TEXT,
    Record,
    code_key,
    recorded,
)
from lightning_modules.settings.plain import as_list, flatten

# Format 1 kept some inputs by their names alone. Such a name stands in a record in place of a digest.
NAMED = "named "
MOVED_CLASSES = {
    "lightning_modules.reporting.wandb_log.WandbLog": "lightning_modules.loggers.WandbLog",
    "lightning_modules.loggers.MetricsFile": "lightning_modules.reporting.metrics_file.MetricsFile",
}
# What a rate or a vocabulary of None meant.
RATES, VOCABULARY = {"muon": 0.015, "adamw": 0.004}, 2048
FIRST_WEIGHTS = "fan_in"
# The recurrent layers' arguments that format 1 did not have.
LATER_SIZES = {"heads", "key_dim", "value_dim", "expand_k", "expand_v"}
SHORT_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}

# The roles of format 1's settings. All others define the experiment.
ROUNDING = (
    *("micro_batch_size", "fsdp_reduce_once", "model.kernel", "model.compile"),
    *("model.activation_checkpointing", "data.num_workers", "trainer.accelerator", "trainer.strategy"),
    *("trainer.devices", "trainer.num_nodes", "trainer.accumulate_grad_batches", "trainer.max_time"),
    *("trainer.deterministic", "trainer.benchmark", "trainer.detect_anomaly"),
)
INPUTS_AND_SHOWN = (
    *("plugin", "run_dir", "ckpt_path", "checkpoint_every", "sharded_checkpoints", "sample_prompts"),
    *("sample_tokens", "qa", "qa_limit", "wandb", "wandb_project", "wandb_group", "skip_check"),
    *("model.pretrained", "model.teacher", "model.source", "data.source", "data.validation", "data.train"),
    *("data.tokenizer", "data.revision", "data.validation_bytes", "data.scored_bytes", "data.cache_dir"),
    *("trainer.logger", "trainer.val_check_interval", "trainer.num_sanity_val_steps", "trainer.profiler"),
    *("trainer.log_every_n_steps", "trainer.enable_checkpointing", "trainer.enable_progress_bar"),
    *("trainer.enable_model_summary", "trainer.barebones", "trainer.default_root_dir"),
    *("trainer.enable_autolog_hparams", "trainer.model_registry"),
)
GROUPS = ("model.attention", "model.shape", "model.layer_groups", "model.optimizer", "model.schedule")
WATCHERS = (
    *("ProgressBar", "ProgressLines", "Monitor", "ModelSummary", "ModelCheckpoint", "Checkpoint", "Timer"),
    *("HeadDiversity", "Environment", "CheckpointIO"),
)
FRAMEWORKS = ("lightning.", "lightning_modules.", "studies.", "datamodules.", "torch.")
TEXT_NAMES = ("source", "validation", "train", "tokenizer", "revision", "validation_bytes")
VALIDATION_NAMES = ("validation", "validation_split", "validation_bytes", "column", "documents", "subset")
SPLIT_NAMES = ("source", "train", "split", "holdout", "limit", "seed")


def upgraded_config(config: Mapping[str, Any]) -> dict[str, Any]:
    found = dict(conceal(_with_moved_classes(config)))
    if (
        isinstance(data := found.get("data"), dict)
        and "validation_bytes" in data
        and "class_path" not in data
    ):
        data.setdefault("scored_bytes", None)  # Its `validation_bytes` then still says what is held out.
    if isinstance(model := found.get("model"), dict):
        model.setdefault("init", FIRST_WEIGHTS)
    return found


def as_first_stored(attention: Mapping[str, Any]) -> dict[str, Any]:
    """Without the later arguments, so that a digest of it stays the same."""
    later = (
        {*LATER_SIZES, "output_gate", "max_beta", "key_heads"} if attention.keys() >= LATER_SIZES else set()
    )
    has_it_since = "rope" in attention or attention["name"] == "gated"
    later |= {"rope_fraction"} if has_it_since and attention.get("rope_fraction") == 1 else set()
    found = {key: value for key, value in attention.items() if key not in later}
    return found | ({LAYERS: list(map(as_first_stored, found[LAYERS]))} if is_hybrid(found["name"]) else {})


def completed(config: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, with the values that version 0.1 left to a rule."""
    flat = flatten({key: value for key, value in config.items() if key != "derived"})
    model, data = config.get("model", {}), config.get("data", {})
    rules: dict[str, Any] = {
        "model.document_mask": True,
        "model.optimizer.lr": RATES.get(flat.get("model.optimizer.name", "")),
    }
    if "class_path" not in data and not data.get("tokenizer") and not model.get("pretrained"):
        rules["data.vocab_size"] = VOCABULARY
    unset = {
        key: value for key, value in rules.items() if "derived" not in config and flat.get(key, 0) is None
    }
    return flat | unset | {key: value for key, value in resolved_network(model).items() if key in flat}


def record_of(config: Mapping[str, Any]) -> Record:
    """As far as an upgraded config tells. Its checkpoint and its summary know some of the digests."""
    trainer = config.get("trainer", {})
    classes = {key: config.get(key) for key in CLASS_SETTINGS}
    for name in ("callbacks", "plugins"):
        classes[f"trainer.{name}"] = [one for one in as_list(trainer.get(name)) if not _only_watches(one)]
    flat = completed(config) | resolved_network(config.get("model", {}))
    # A record holds a mapping or a class as one value, unless that is one of the model's groups.
    whole = {
        f"{section}.{key}": value
        for section in ("model", "data", "trainer")
        for key, value in config.get(section, {}).items()
        if isinstance(value, Mapping) and f"{section}.{key}" not in GROUPS
    }
    flat |= whole
    nested = tuple(f"{key}." for key in (*whole, "optimizer", "lr_scheduler"))
    settings: dict[str, Any] = {"model.trainable": "all"} if "model.kernel" in flat else {}
    settings |= {
        k: v for k, v in flat.items() if k not in (*ROUNDING, *INPUTS_AND_SHOWN) and not k.startswith(nested)
    }
    precision = str(trainer.get("precision") or "")
    settings |= classes | {PRECISION: SHORT_PRECISIONS.get(precision, precision) or None}
    if classes["trainer.callbacks"]:
        settings["trainer.val_check_interval"] = trainer.get("val_check_interval")

    paths = [flat.get("model.class_path"), flat.get("data.class_path")]
    named = [*classes.values(), *(value for key, value in whole.items() if key in settings)]
    paths += [one.get("class_path") for value in named for one in as_list(value)]
    own = [path for path in paths if path and "." in path and not path.startswith(FRAMEWORKS)]
    return Record(
        recorded(settings),
        dict.fromkeys(code_key(path.rpartition(".")[2]) for path in own),
        dict.fromkeys((TRAINING_TEXT, TOKENIZER)) | named_inputs(config),
        {key: flat.get(key) for key in ROUNDING},
        dict.fromkeys(named_sets(config.get("qa", ()))),
    )


def named_inputs(config: Mapping[str, Any]) -> dict[str, str | None]:
    model, data = config.get("model", {}), config.get("data", {})
    validation = (*VALIDATION_NAMES, "revision", *(() if data.get("validation") else SPLIT_NAMES))
    names = {
        TOKENS: [data.get(key) for key in TEXT_NAMES],
        HELD_OUT: [data.get(key) for key in validation],
        BASE_WEIGHTS: model.get("pretrained") or model.get("source"),
        TEACHER: model.get("teacher"),
    }
    return {key: NAMED + json.dumps(name) for key, name in names.items() if name}


def _only_watches(named: Mapping[str, Any]) -> bool:
    path: str = named["class_path"]
    return path.startswith(FRAMEWORKS) and path.endswith(WATCHERS)


def _with_moved_classes(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_moved_classes(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_with_moved_classes, value))
    return MOVED_CLASSES.get(value, value) if isinstance(value, str) else value
