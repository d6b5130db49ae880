"""Recurrences and forgetting attention through the Triton kernels of flash-linear-attention (`fla-core`)."""

from functools import cache
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attention.kernels.chunked import Chunked
from attention.kernels.flex import Flex
from attention.kernels.fused import join
from attention.kernels.interface import Backend
from attention.memo import remember
from attention.operations.mask import Mask
from attention.operations.recurrence import Updates
from attention.operations.softmax import Forgetting, LogitChange, Parts
from attention.precision import compute_dtype

# By whether there is a beta, and whether each channel has its own decay.
OPERATORS = {
    (False, False): "chunk_simple_gla",
    (False, True): "chunk_gla",
    (True, False): "chunk_gated_delta_rule",
    (True, True): "chunk_kda",
}
GENERAL, FORGETTING = "chunk_dplr_delta_rule", "parallel_forgetting_attn"
ALIGNMENT = 8


@cache
def library() -> Any:
    return import_module("fla.ops")


class FlashLinearAttention(Backend):
    """Takes passes in 16 bits that start from no cache. The other backends take decoding steps and fp32."""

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
        dtype, form = compute_dtype(query), updates.form
        if state is not None or query.shape[1] == 1 or dtype.itemsize > 2:
            return Chunked().recurrent(query, updates, mask, scale, state)
        inputs = {"q": query, "k": updates.keys, "v": updates.values}
        inputs = {name: _padded(t.to(dtype)) for name, t in inputs.items()}
        if updates.log_decay is not None:
            decay = updates.log_decay.float()
            inputs["g"] = _padded(decay) if form.decays > 1 else decay.squeeze(-1)
        if updates.beta is not None:
            inputs.setdefault("g", query.new_zeros(query.shape[:3], dtype=torch.float32))
            inputs["beta"] = updates.beta.to(dtype).squeeze(-1)
        operator = OPERATORS[form.delta, form.decays > 1]
        if updates.a is not None and updates.b is not None:
            decay = inputs.pop("g", inputs["k"].new_zeros(query.shape[:3], dtype=torch.float32))
            decay = (decay if decay.ndim == 4 else decay[..., None]).expand_as(inputs["k"])
            operator = GENERAL
            inputs |= {"a": _padded(updates.a.to(dtype)), "b": _padded(updates.b.to(dtype)), "gk": decay}
        heads, state = _call(operator, inputs, mask, scale)
        return heads[..., : form.value_size], state[..., : form.key_size, : form.value_size]

    def modified(
        self, query: Tensor, keys: Parts, values: Parts, mask: Mask, scale: float, change: LogitChange
    ) -> Tensor:
        """The forget gates' gradient comes from sums here, and in Flex from two atomic adds for each pair."""
        whole = query.shape[1] == keys[0].shape[1] > 1 and len(mask.blocked) == 0 and query.itemsize == 2
        if not (whole and isinstance(change.score_mod, Forgetting) and change.sinks is None):
            return Flex().modified(query, keys, values, mask, scale, change)
        heads = query.shape[2]
        inputs = {"q": query, "k": join(keys, heads), "v": join(values, heads)}
        return _call(FORGETTING, inputs | {"g": change.score_mod.log_forget.float()}, mask, scale)[0]


def _padded(t: Tensor) -> Tensor:
    """Some kernels refuse an odd size. Channels of zeros change nothing."""
    return functional.pad(t, (0, padding)) if (padding := -t.shape[-1] % ALIGNMENT) else t


def _call(operator: str, inputs: dict[str, Tensor], mask: Mask, scale: float) -> tuple[Tensor, Tensor]:
    """The heads and the last state. Forgetting attention's is empty."""
    if not torch.compiler.is_compiling():
        return _run(operator, inputs, mask, scale)
    given = list(inputs.values()), mask.nearest_positions, mask.window, scale
    found: tuple[Tensor, Tensor] = _forward(operator, " ".join(inputs), *given)
    return found


def _run(operator: str, inputs: dict[str, Tensor], mask: Mask, scale: float) -> tuple[Tensor, Tensor]:
    rows, length, heads, _ = inputs["q"].shape
    inputs, borders, last = {name: t.contiguous() for name, t in inputs.items()}, None, None
    if mask.positions is not None:  # Documents of any lengths go as one row.
        device = inputs["q"].device
        borders, last = remember(mask.memo, "fla", lambda: _documents(mask, rows, length, device))
        inputs = {name: t.flatten(0, 1)[None] for name, t in inputs.items()}
    own = {"window_size": mask.window} if operator == FORGETTING else {"output_final_state": True}
    found = getattr(library(), operator)(**inputs, scale=scale, cu_seqlens=borders, **own)
    if operator == FORGETTING:
        return found.view(rows, length, heads, -1), found.new_empty(0, dtype=torch.float32)
    return found[0].view(rows, length, heads, -1), found[1] if last is None else found[1][last]


def _documents(mask: Mask, rows: int, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The borders of the documents in the flattened batch, and the index of each row's last one."""
    ends = list(accumulate(mask.document_lengths(rows, length)))
    last = [index for index, end in enumerate(ends) if end % length == 0]
    borders, lasts = (torch.tensor(one).to(device, non_blocking=True) for one in ([0, *ends], last))
    return borders, lasts


# The library keeps its kernels out of compiled graphs, which would cut a block into eight.
@torch.library.custom_op("attnlab::fla", mutates_args=())
def _forward(
    operator: str,
    names: str,
    inputs: list[Tensor],
    positions: Tensor | None,
    window: int | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    return _run(operator, dict(zip(names.split(), inputs, strict=True)), Mask(positions, window), scale)


@torch.library.custom_op("attnlab::fla_backward", mutates_args=())
def _gradients(
    of_outputs: list[Tensor],
    operator: str,
    names: str,
    inputs: list[Tensor],
    positions: Tensor | None,
    window: int | None,
    scale: float,
) -> list[Tensor]:
    """It runs the forward pass again, since the size of what the library saves depends on the documents."""
    # An operator's body runs below autograd, so it has to ask for that again.
    keys, excluded = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        excluded(keys.AutogradFunctionality, False),
        excluded(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        leaves = {name: t.detach().requires_grad_() for name, t in zip(names.split(), inputs, strict=True)}
        outputs = [t for t in _run(operator, leaves, Mask(positions, window), scale) if t.numel()]
        found = torch.autograd.grad(outputs, list(leaves.values()), of_outputs[: len(outputs)])
    return [t.contiguous() for t in found]


@_forward.register_fake
def _trace(operator: str, names: str, inputs: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    keys, values = inputs[1:3]
    state = (0,) if operator == FORGETTING else (len(keys), *keys.shape[2:], values.shape[-1])
    return values.new_empty(values.shape), values.new_empty(state, dtype=torch.float32)


@_gradients.register_fake
def _trace_gradients(
    of_outputs: Any, operator: str, names: str, inputs: list[Tensor], *_: Any
) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in inputs]


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.operator, ctx.names, tensors, positions, ctx.window, ctx.scale = inputs
    ctx.save_for_backward(positions, *tensors)


def _backward(ctx: Any, *of_outputs: Tensor) -> tuple[object, ...]:
    positions, *inputs = ctx.saved_tensors
    found = _gradients(list(of_outputs), ctx.operator, ctx.names, inputs, positions, ctx.window, ctx.scale)
    return None, None, found, None, None, None


_forward.register_autograd(_backward, setup_context=_save)
