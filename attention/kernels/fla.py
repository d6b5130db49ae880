"""Recurrences through the Triton kernels of flash-linear-attention (`fla-core`), where that is installed."""

from functools import cache
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from attention.kernels.chunked import Chunked
from attention.kernels.interface import Backend
from attention.memo import remember
from attention.operations.mask import Mask
from attention.operations.recurrence import Updates
from attention.precision import compute_dtype

# By whether there is a beta, and whether each channel has its own decay.
OPERATORS = {
    (False, False): "chunk_simple_gla",
    (False, True): "chunk_gla",
    (True, False): "chunk_gated_delta_rule",
    (True, True): "chunk_kda",
}


@cache
def library() -> Any:
    return import_module("fla.ops")


class FlashLinearAttention(Backend):
    """Takes passes in 16 bits that start from no state. `Chunked` takes decoding steps and fp32."""

    tasks = ("recurrence",)

    def unavailable_reason(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return f"fla-core runs on CUDA devices only, and this is a {device.type} device"
        try:
            library()
        except Exception as error:  # A build for another Triton can raise anything.
            return f"fla-core cannot be imported ({error}); install attnlab[fla]"
        return None

    def recurrent(
        self, query: Tensor, updates: Updates, mask: Mask, scale: float, state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if state is not None or query.shape[1] == 1 or compute_dtype(query).itemsize > 2:
            return Chunked().recurrent(query, updates, mask, scale, state)
        result: tuple[Tensor, Tensor] = _from_no_state(query, updates, mask, scale, compute_dtype(query))
        return result


# The library keeps its kernels out of compiled graphs, and the documents' lengths would recompile one.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _from_no_state(
    query: Tensor, updates: Updates, mask: Mask, scale: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    rows, length, heads, _ = query.shape
    log_decay = query.new_zeros(rows, length, heads, 1) if updates.log_decay is None else updates.log_decay
    inputs = {"q": query.to(dtype), "k": updates.keys.to(dtype), "v": updates.values.to(dtype)}
    inputs["g"] = log_decay.float().squeeze(-1)
    if updates.beta is not None:
        inputs["beta"] = updates.beta.to(dtype).squeeze(-1)
    operator = getattr(library(), OPERATORS["beta" in inputs, inputs["g"].ndim == 4])
    inputs = {name: t.contiguous() for name, t in inputs.items()}
    if mask.positions is None:
        outputs, states = operator(**inputs, scale=scale, output_final_state=True)
        return outputs, states

    # Documents of any lengths go as one row, and each returns a state. A row's is that of its last.
    borders, last = remember(mask.memo, "fla", lambda: _documents(mask, rows, length, query.device))
    flat = {name: t.flatten(0, 1)[None] for name, t in inputs.items()}
    outputs, states = operator(**flat, scale=scale, output_final_state=True, cu_seqlens=borders)
    return outputs.view(rows, length, heads, -1), states[last]


def _documents(mask: Mask, rows: int, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The borders of the documents in the flattened batch, and the index of each row's last one."""
    ends = list(accumulate(mask.document_lengths(rows, length)))
    last = [index for index, end in enumerate(ends) if end % length == 0]
    return torch.tensor([0, *ends]).to(device, non_blocking=True), torch.tensor(last).to(
        device, non_blocking=True
    )
