"""Copies a teacher layer's weights into any other attention, wherever they fit."""

import re

import torch
from torch import Tensor

from attention import Attention

# The names under which plugins tend to keep the three projections.
ROLES = {"to_query": "q|query|queries", "to_key": "k|key|keys", "to_value": "v|value|values"}


def copy_what_fits(teacher: Attention, student: Attention) -> list[str]:
    """By name and shape. Key and value heads are repeated, or averaged in groups (Ainslie et al., 2023).

    Returns the names of the student's parameters that were set.
    """
    theirs, copied = dict(teacher.named_parameters()), []
    for name, parameter in student.named_parameters():
        usual = _usual_name(name)
        if (source := theirs.get(name, theirs.get(usual))) is None:
            continue
        across_heads = usual == "key_norm.weight" and len(parameter) > teacher.spec.head_dim
        if across_heads or usual.startswith(("to_key.", "to_value.")):
            source = _regrouped(source, len(parameter), teacher.spec.head_dim)  # type: ignore[assignment]
        if source is not None and source.shape == parameter.shape:
            parameter.data.copy_(source)
            copied.append(name)
    return copied


def _usual_name(name: str) -> str:
    module, _, leaf = name.rpartition(".")
    for usual, words in ROLES.items():
        if re.fullmatch(rf"(to_|w_?|proj_)?({words})(_proj|_projection|_linear)?", module, re.IGNORECASE):
            return f"{usual}.{leaf}"
    return name


def _regrouped(heads: Tensor, rows: int, head_dim: int) -> Tensor:
    if rows % head_dim or len(heads) % head_dim or not rows:
        return heads
    have, want = len(heads) // head_dim, rows // head_dim
    spread = torch.unflatten(heads, 0, (have, head_dim)).repeat_interleave(want, dim=0)
    return torch.unflatten(spread, 0, (want, have)).double().mean(dim=1).flatten(0, 1)
