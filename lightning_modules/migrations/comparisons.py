"""What `lightning compare` measured in version 0.2, so that the same command continues a folder from then."""

from collections.abc import Mapping
from typing import Any

FIRST_ORDER = (
    *("base", "set", "seeds", "baseline", "match", "arms", "diversity", "tune", "evaluate", "bench"),
    *("recall", "highlight", "convert"),
)


def in_first_order(content: Mapping[str, Any]) -> dict[str, Any]:
    """A file is known by a digest of its text."""
    return {key: content[key] for key in (*FIRST_ORDER, *content) if key in content}


def first_template(given: Mapping[str, Any]) -> dict[str, Any]:
    """A config with a sweep's keys replaced the default one."""
    return dict(given) or {
        "base": "scale/tiny",
        "set": {"sample_tokens": 0},
        "seeds": [0, 1, 2],
        "match": {"params": "non_embedding", "vary": "ffn_width"},
        "tune": {"factors": [1, 2, 4]},
        "evaluate": {"tasks": ["position"]},
        "recall": {
            "set": {"data.pairs": [4, 8], "model.shape.heads": 4},
            "seeds": [0, 1],
            "tune": {"factors": [1, 2], "extend": 0},
        },
        "bench": {"contexts": [128, 512, 2048], "repeats": 3},
    }
