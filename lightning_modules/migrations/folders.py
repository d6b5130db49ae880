"""The summaries, states and records of run folders of format 1."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from datamodules.io.atomic import write_text
from datamodules.io.secrets import conceal
from lightning_modules.migrations import FORMAT, is_current
from lightning_modules.migrations.configs import NAMED, record_of
from lightning_modules.migrations.models import WRITTEN_BY
from lightning_modules.migrations.plugins import todays_digest
from lightning_modules.records import caveats
from lightning_modules.records.record import HELD_OUT, PLUGIN, PRECISION, TOKENS, TRAINING_TEXT, Record

# Where version 0.1's sweeps wrote why a run has no summary.
STATE_FILE = "failure.json"
# Once a sweep has recognised such a run as one of its experiments, this file holds its whole record.
ADOPTED = "record.json"


def upgraded_summary(
    summary: dict[str, Any], path: Path, config: Callable[[], Mapping[str, Any] | None]
) -> dict[str, Any]:
    if "format" not in summary or is_current(summary["format"], path):  # The first is a user's own file.
        return summary
    new: dict[str, Any] = dict(conceal(summary), format=FORMAT)
    if "scores" in summary and "results" in summary:
        return new | {"scores": [row | _about_score(row, new) for row in new["scores"]]}
    if "steps" in summary and "state" not in summary:
        new |= _state(summary["steps"], (config() or {}).get("trainer", {}))
    return new | {"caveats": _as_counted(caveats.of_results(new))} if "data" in summary else new


def recovered_record(
    folder: Path, summary: Mapping[str, Any], stored: Mapping[str, Any], config: Mapping[str, Any] | None
) -> Record | None:
    """Of a folder whose summary has none. `stored` is attnlab's entry in its checkpoint, if it has one."""
    if stored.get("record") and WRITTEN_BY not in stored:
        return Record(**stored["record"])
    with suppress(OSError, ValueError, TypeError):
        return Record(**json.loads((folder / ADOPTED).read_bytes()))
    if not config:
        return None
    record = Record(**stored["record"]) if stored.get("record") else record_of(config)
    data, settings, code = summary.get("data", {}), dict(record.settings), dict(record.code)
    settings[PRECISION] = summary.get("precision", settings[PRECISION])
    if "plugin_digest" in summary:
        code[PLUGIN] = todays_digest(summary["attention"], summary["plugin_digest"])
    elif not stored and config.get("plugin"):
        code[PLUGIN] = None
    known = {TRAINING_TEXT: data.get("train_digest"), HELD_OUT: data.get("validation_digest")}
    known = {key: value for key, value in known.items() if value}
    if len(known) == 2 and not stored:  # These say more than the names do.
        known[TOKENS] = None
    return replace(record, settings=settings, code=code, inputs=record.inputs | known)


def adopt(folder: Path, record: Record) -> None:
    write_text(folder / ADOPTED, json.dumps(asdict(record), indent=1) + "\n")


def with_texts_told(records: Sequence[Record]) -> list[Record]:
    """Version 0.1 knew its validation text by name. Another run on the same tokens may know its digest."""
    texts = {one.inputs.get(TOKENS): one.inputs.get(HELD_OUT) for one in sorted(records, key=_has_digest)}
    return [
        one
        if _has_digest(one)
        else replace(one, inputs=one.inputs | {HELD_OUT: texts[one.inputs.get(TOKENS)]})
        for one in records
    ]


def _has_digest(record: Record) -> bool:
    return not str(record.inputs.get(HELD_OUT)).startswith(NAMED)


def _state(steps: int, trainer: Mapping[str, Any]) -> dict[str, str]:
    """Version 0.1 wrote a summary however the Trainer had come to stop."""
    if steps >= trainer.get("max_steps", 0):
        return {"state": "finished"}
    if "EarlyStopping" in str(trainer.get("callbacks")) and not trainer.get("max_time"):
        return {"state": "stopped_early"}
    return {"state": "interrupted", "reason": f"It stopped at step {steps} of {trainer['max_steps']}."}


def _about_score(row: Mapping[str, Any], summary: Mapping[str, Any]) -> dict[str, Any]:
    details = summary["results"][row["model"]][row["task"]]
    found = caveats.of_results(details | {"check_skipped": summary.get("check_skipped")})
    context = details.get("context") or details.get("max_length")
    return {
        "context": context,
        "dtype": summary.get("dtypes", {}).get(row["model"]),
        "caveats": _as_counted(found),
    }


def _as_counted(found: caveats.Caveats) -> caveats.Caveats:
    """Format 1 scored the questions that a model was trained on, so such a score has overlap."""
    if found.pop(caveats.TRAINED_ON, None):
        found[caveats.OVERLAP] = "Its scores include questions that the model was trained on."
    return found
