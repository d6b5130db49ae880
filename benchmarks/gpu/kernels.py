"""The stage `kernels`: whether the fast kernels beside xformers' pass their start-up self-tests."""

from functools import partial
from importlib.util import find_spec

import torch

from benchmarks.gpu.models import DTYPE, Scale
from benchmarks.gpu.stage import Row, Stage, expect
from decoder.kernels import choose_kernels

# An attention for each of them. Those with fla come last, since each of its operators takes minutes to build.
KERNELS = {
    "mla": "splitk",
    **dict.fromkeys(("alibi", "dsa", "moba"), "flex"),
    **dict.fromkeys(("forgetting", "gated_deltanet", "mamba2", "linear", "gla", "kda", "rwkv7"), "fla"),
}


def run(stage: Stage) -> None:
    stage.measure({name: partial(_chosen, name, stage.host.device) for name in KERNELS})


def _chosen(attention: str, device: torch.device) -> Row:
    """On a GPU the fast kernel must work, unless it is the optional one and is not installed."""
    choice, wanted = (
        choose_kernels(Scale.on(device).architecture(attention), "auto", device, DTYPE),
        KERNELS[attention],
    )
    required = device.type == "cuda" and (wanted != "fla" or find_spec("fla"))
    expect(wanted in choice.name.split("+") or not required, f"{wanted} is not used. {choice.reason}.")
    return {"found": f"{choice.name}: {choice.reason}"}
