"""A sweep's plan.json of format 1, in which each measurement had keys of its own."""

import json
from collections.abc import Mapping
from typing import Any

from datamodules.cache import digest
from datamodules.io.secrets import conceal
from lightning_modules.migrations import is_current
from lightning_modules.migrations.configs import FIRST_WEIGHTS
from lightning_modules.migrations.sizes import with_later_sizes


def upgraded_plan(stored: dict[str, Any], name: object) -> dict[str, Any]:
    return stored if is_current(stored["format"], name) else dict(conceal(_upgraded(stored)))


def _upgraded(old: Mapping[str, Any]) -> dict[str, Any]:
    """A plan of version 0.1 ends with `diversity`."""
    measurements: dict[str, Any] = {"diversity": {}} if old["diversity"] else {}
    if old.get("evaluation"):
        measurements["evaluate"] = {
            "evaluation": old["evaluation"],
            "folder": old["evaluation_folder"],
            "context": None,
        }
    if old.get("recall"):
        measurements["recall"] = {"default_base": "recall/mqar"}
    if old.get("bench") is not None:
        timed = [
            (_label(one), one["settings"]["model"], one["settings"]["data"], one["inputs"])
            for one in old["points"]
        ]
        measurements["bench"] = {
            "bench": old["bench"],
            "folder": f"bench/{digest([old['bench'], timed])[:10]}",
        }
    gone = ("inputs", "trial_inputs", "validation")
    points = [{key: value for key, value in one.items() if key not in gone} for one in old["points"]]
    return {key: old[key] for key in ("baseline", "match", "highlight") if key in old} | {
        "points": list(map(_completed, points)),
        "tuning": old.get("tuning") and old["tuning"] | {"interpolate": False},
        "measurements": measurements,
        "parts": {"recall": _upgraded(old["recall"])} if old.get("recall") else {},
    }


def _completed(point: dict[str, Any]) -> dict[str, Any]:
    settings = point["settings"] | {"model": {"init": FIRST_WEIGHTS, **point["settings"]["model"]}}
    data, per_step = settings["data"], point["tokens"] // settings["trainer"]["max_steps"]
    context = data.get("context") or per_step // data.get("batch_size", 1)
    return point | {"settings": settings, "sizes": with_later_sizes(point["sizes"], settings, context)}


def _label(point: Mapping[str, Any]) -> str:
    def name(key: str) -> str:
        short = (
            key.removesuffix(".name").removeprefix("model.").removeprefix("attention.").removeprefix("shape.")
        )
        return "pairs" if key == "data.pairs" else short

    def spelled(value: Any) -> str:
        if isinstance(value, Mapping):
            return ",".join(f"{key}:{spelled(inner)}" for key, inner in value.items())
        return value if isinstance(value, str) else json.dumps(value)

    axes = (f"{name(key)}={spelled(value)}" for key, value in point["axes"].items())
    return " ".join([point.get("display") or point["arm"], *axes])
