"""Recognises a run of format 1 as one of today's experiments, by what that format kept of its inputs."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch.utilities import rank_zero_only

from attention import origin_of
from attention.plugins.hybrid import is_hybrid
from datamodules import Corpus
from datamodules.cache import digest
from datamodules.progress import say
from decoder import Shape
from decoder.construction import depends_on_constructor
from lightning_modules.decoder_module import DecoderModule
from lightning_modules.migrations.configs import NAMED, as_first_stored, completed, named_inputs
from lightning_modules.migrations.models import WRITTEN_BY, digested
from lightning_modules.migrations.plugins import earlier_digests
from lightning_modules.models import StoredModel
from lightning_modules.records.record import CALLBACKS, HELD_OUT, PLUGIN, PRECISION, TOKENS, Record, recorded
from lightning_modules.settings.attention_choice import NAME, PATTERN
from lightning_modules.settings.plain import as_list, flatten

# A sweep named its runs by a digest of their inputs and of all settings but these.
UNNAMED = (
    *("wandb", "wandb_project", "checkpoint_every", "sharded_checkpoints", "plugin", "skip_check"),
    *("data.source", "data.validation", "data.train", "data.cache_dir", "data.num_workers"),
    *("trainer.enable_progress_bar", "seed_everything", "run_dir", "wandb_group"),
)
# Version 0.2 wrote this into the runs of 0.1 whose plugin has several files.
PINNED_CODE = "plugin_digest.txt"
# The settings of a network that 0.1 did not have, with the values that stand for its behaviour.
LATER: dict[str, dict[str, Any]] = {
    "attention": {"softcap": None, "sinks": False, "rope_fraction": 1.0, "logit_scale": None}
    | {"norm_across_heads": False, "norm_latent": True},
    "shape": {"rope_yarn": False, "rope_beta_fast": 32.0, "rope_beta_slow": 1.0, "rope_truncate": True}
    | {"rope_attention_factor": None, "norm": "rms", "block": "pre_norm", "ffn_bias": False}
    | {"output_bias": False, "learned_positions": None, "embedding_scale": 1.0, "logit_softcap": None}
    | {"rope_local_thetas": None},
}


def recognised(stored: Record, wanted: Record, model: DecoderModule) -> Record:
    """With today's digest for each input that has the same name, and for what format 1 did not know."""
    names, inputs = named_inputs(model.config), dict(stored.inputs)
    for key, value in stored.inputs.items():
        # The tokens tell whether the validation text is the same.
        if value is None or (value.startswith(NAMED) and (value == names.get(key) or key == HELD_OUT)):
            inputs[key] = wanted.inputs.get(key)
    data = model.data if wanted.inputs and is_recovered(stored) else None
    if isinstance(data, Corpus) and wanted.inputs[TOKENS] != inputs.get(TOKENS) == data.streams_digest():
        inputs[TOKENS] = wanted.inputs[TOKENS]
        rank_zero_only(say)(
            "Warning: attnlab 0.1 began this run, and opened documents with the end of text. They now open "
            "with the model's own prefix, such as BOS, so the run's earlier losses are not comparable. "
            "`validate` scores it again."
        )
    return _with_todays(stored, wanted, inputs, model)


def has_other_first_weights(stored: Mapping[str, Any], model: DecoderModule) -> bool:
    """Version 0.1 overwrote the values that a plugin's constructor gives its weights."""
    return (
        stored.get(WRITTEN_BY) == "0.1"
        and not model.pretrained
        and depends_on_constructor(model.architecture)
    )


def is_recovered(record: Record) -> bool:
    """Whether it was made from what format 1 kept, and so lacks some digests."""
    return None in record.inputs.values()


def adopted(
    runs: Mapping[Path, Record], identity: str, wanted: Record, model: DecoderModule, ignoring: Sequence[str]
) -> dict[Path, Record]:
    """A sweep's runs with this digest in their names, if that shows them to be of this experiment.

    Each record has today's digests. Once `adopt` has stored it, any later change shows.
    """
    code = wanted.code.get(PLUGIN)
    records = {
        folder: replace(
            _with_todays(one, wanted, wanted.inputs, model), code=wanted.code, questions=wanted.questions
        )
        for folder, one in runs.items()
    }
    first = next(iter(records.values()))
    if first.differences(wanted, ignoring) or not all(_pinned(one) in (None, code) for one in runs):
        return {}
    if not any(identity in _identities(config, model, wanted) for config in filter(None, map(_config, runs))):
        return {}
    return records


def _with_todays(
    stored: Record, wanted: Record, inputs: Mapping[str, str | None], model: DecoderModule
) -> Record:
    precision = stored.settings.get(PRECISION) or wanted.settings[PRECISION]
    code = {key: value for key, value in stored.code.items() if value or key in wanted.code}
    known: dict[str, str | None] = {key: value for key, value in inputs.items() if value}
    settings = stored.settings | {PRECISION: precision}
    if None in stored.code.values():  # A callback could not yet say that it only watches.
        given = as_list(recorded({CALLBACKS: model.config["trainer"]["callbacks"]})[CALLBACKS])
        watching = [one for one in given if one not in as_list(wanted.settings[CALLBACKS])]
        settings[CALLBACKS] = [one for one in as_list(settings[CALLBACKS]) if one not in watching] or None
        if not settings[CALLBACKS]:
            settings.pop("trainer.val_check_interval", None)
    return replace(stored, settings=settings, code=code, inputs=known)


def _config(run: Path) -> dict[str, Any] | None:
    """As it was written, since its name was made from that."""
    with suppress(OSError, ValueError, TypeError, yaml.YAMLError):
        config = dict(yaml.safe_load((run / "config.yaml").read_bytes()))
        return config if "default_root_dir" in (config.get("trainer") or ()) else None
    return None


def _pinned(run: Path) -> str | None:
    path = run / PINNED_CODE
    text = path.read_text(errors="replace") if path.exists() else ""
    return text if re.fullmatch("[0-9a-f]{16}", text) else None


def _identities(config: dict[str, Any], model: DecoderModule, wanted: Record) -> Iterator[str]:
    """The digests that 0.2 and 0.1 would have given these settings with today's inputs."""
    grouped, shape = config["model"]["layer_groups"]["size"] > 1, Shape(**config["model"]["shape"])
    whole = {key: value for key, value in completed(config).items() if key not in UNNAMED}
    if layers := whole.get(PATTERN):
        whole[PATTERN] = list(map(as_first_stored, layers)) if is_hybrid(whole[NAME]) else layers
    whole |= {} if grouped else {"model.layer_groups.size": 0, "model.layer_groups.share": None}
    changed = {
        key: value
        for key, value in flatten(config).items()
        if value != _first_defaults().get(key) and key not in UNNAMED
        if grouped or not key.startswith("model.layer_groups")
    } | {"model.shape.head_dim": shape.head_size, "model.shape.ffn_width": shape.ffn_size}

    base, name = model.pretrained, model.architecture.attention.name
    rest = [*wanted.questions.values(), *model.teachers()]
    own = ["constructor"] if not base and depends_on_constructor(model.architecture) else []
    for code in earlier_digests(name) if origin_of(name) else [None]:
        start = [code, wanted.inputs[TOKENS], *own]
        yield digest([whole, json.dumps([*start, *([base.digest(code)] if base else []), *rest])])[:10]
        yield digest([changed, *start, *([_summed_digest(base, code)] if base else []), *rest])[:10]


def _summed_digest(model: StoredModel, code: str | None) -> str:
    """Version 0.1 knew a pretrained model by its tensors' sums."""
    sums = {name: int(t.float().flatten().view(torch.int32).sum()) for name, t in model.weights().items()}
    settings = digested(model.architecture)
    for group, later in LATER.items():
        settings[group] = {
            key: value for key, value in settings[group].items() if (key, value) not in later.items()
        }
    return digest([settings, sums, code])


@cache
def _first_defaults() -> dict[str, Any]:
    """Version 0.1 left out each setting that had its default."""
    return dict(json.loads(Path(__file__).with_name("first_defaults.json").read_bytes()))
