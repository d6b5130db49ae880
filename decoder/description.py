"""A network's parameters, cache and FLOPs, counted on its real modules without allocating them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from attention import require
from attention.cache import Cache
from decoder.architecture import Architecture
from decoder.construction import is_plugin
from decoder.counting import Counting
from decoder.network import Decoder

Result = TypeVar("Result")
# A sweep describes the same architecture for each of its rates and seeds.
_COUNTS: dict[tuple[str, int], tuple[int, ...]] = {}


@dataclass(frozen=True)
class Description:
    """The size of a network.

    Attributes:
        params_total: All parameters. A shared one counts once.
        params_non_embedding: The parameters outside embedding tables.
        params_lookup: The parameters of every embedding table and the output head.
        cache_values_per_token: The KV cache's values per token, summed over the layers.
        flops_per_token: Training FLOPs: three times the matrix products of a forward pass. Attention is
            counted over the whole context or window, whatever causal and document masks hide. A recurrence is
            counted token by token, without the further products of its chunked form.
        state_values: The cache's values for each sequence, whatever its length, summed over the layers:
            recurrent states, and the inputs that `lookback` keeps.
        causal_flops_per_token: As `flops_per_token`, for only the pairs that the causal mask leaves.
        cache_bytes: What the cache holds, states included, for one sequence that fills the context, in fp32.
        cache_bytes_16bit: The same in bf16 or fp16, where states stay in fp32.
        read_values_per_token: The values of that cache which one decoding step reads, states included.
    """

    params_total: int
    params_non_embedding: int
    params_lookup: int
    cache_values_per_token: int
    flops_per_token: int
    state_values: int = 0
    causal_flops_per_token: int = 0
    cache_bytes: int = 0
    cache_bytes_16bit: int = 0
    read_values_per_token: int = 0


def describe(architecture: Architecture, context: int) -> Description:
    """Measure an architecture. This also raises the `ConfigError` of any setting that cannot work."""
    total, lookup, cached, flops, state, masked, *held = _over_depth(partial(_counted, context), architecture)
    dense, causal = (3 * count // context for count in (flops, flops - masked))
    return Description(total, total - lookup, lookup, round(cached / context), dense, state, causal, *held)


def _counted(context: int, architecture: Architecture) -> tuple[int, ...]:
    """A plugin is counted anew each time, since its name may have come to mean other code."""
    count = partial(_count, architecture, context)
    if is_plugin(architecture):
        return on_meta(count)
    if (key := (repr(architecture), context)) not in _COUNTS:
        _COUNTS[key] = on_meta(count)
    return _COUNTS[key]


def _over_depth(count: Callable[[Architecture], Sequence[int]], architecture: Architecture) -> Sequence[int]:
    """After their first period, the layers of built-in attentions repeat. So two periods stand for all.

    A plugin may differ in any layer.
    """
    window, layers = architecture.window, architecture.shape.layers
    windows = len(window) if isinstance(window, Sequence) else 1
    period = math.lcm(len(architecture.attention.pattern), windows, len(architecture.groups[0]))
    if is_plugin(architecture) or layers % period or layers <= 3 * period:
        return count(architecture)
    one, two = (
        count(replace(architecture, shape=replace(architecture.shape, layers=n * period))) for n in (1, 2)
    )
    return [first + (layers // period - 1) * (both - first) for first, both in zip(one, two, strict=True)]


def skeleton(architecture: Architecture) -> Decoder:
    """A decoder to read names and shapes from. Where it can be, it is on the meta device."""
    return on_meta(partial(_build, architecture))


class _WithoutDraws(TorchFunctionMode):
    """Skips torch.nn.init on the meta device, where it changes nothing and takes most of a build's time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensor = (kwargs or {}).get("tensor")
        if getattr(func, "__module__", "") == "torch.nn.init" and tensor is not None and tensor.is_meta:
            return tensor
        return func(*args, **kwargs or {})


def _build(architecture: Architecture, device: torch.device) -> Decoder:
    with device, _WithoutDraws():
        return Decoder(architecture)


def on_meta(work: Callable[[torch.device], Result]) -> Result:
    """Do the work without allocating any weights, if it can be."""
    try:
        return work(torch.device("meta"))
    except (RuntimeError, TypeError) as error:
        if "meta" not in str(error).lower():
            raise
    # An attention that reads its tensors' values has to be built for real.
    return work(torch.device("cpu"))


@torch.inference_mode(False)
def _count(architecture: Architecture, context: int, device: torch.device) -> tuple[int, ...]:
    """Parameters, tables, cached values, a forward pass's FLOPs, the state, masked FLOPs, bytes and reads."""
    decoder = _build(architecture, device)
    decoder.backend = attention = Counting(products := FlopCounterMode(display=False))
    ids = torch.zeros(1, context, dtype=torch.long, device=device)
    cache = decoder.new_cache(context, chunk=context)
    attention.watch(decoder)
    with torch.no_grad(), products:
        decoder(ids, cache=cache)
    flops, masked, read = products.get_total_flops() + attention.flops, attention.masked, attention.read
    read += cache.state_values + sum(t.numel() for store in cache.stores for t in store.pooled)
    if architecture.layer_groups.share == "cache":
        refuse_unused_parameters(decoder, ids[:, :2])
    return (
        *_parameters(decoder),
        cache.values_per_sequence,
        flops,
        cache.state_values,
        masked,
        *_bytes(cache),
        read,
    )


def _bytes(cache: Cache) -> tuple[int, int]:
    """In fp32 and in 16 bits."""
    states = sum(t.nbytes for store in cache.stores for t in store.state.values())
    held = [t for store in cache.stores for t in store.tensors]
    narrowed = sum(t.untyped_storage().nbytes() for t in held if t.dtype == torch.float32) - states
    return cache.nbytes, cache.nbytes - narrowed // 2


def count_parameters(architecture: Architecture) -> tuple[int, int]:
    """`params_total` and `params_lookup` alone, which takes no forward pass."""
    total, lookup = _over_depth(lambda part: _parameters(skeleton(part)), architecture)
    return total, lookup


def weight_shapes(architecture: Architecture) -> dict[str, torch.Size]:
    return {name: t.shape for name, t in skeleton(architecture).state_dict().items()}


def _parameters(decoder: Decoder) -> tuple[int, int]:
    tables = {module.weight for module in decoder.modules() if isinstance(module, nn.Embedding)}
    return sum(p.numel() for p in decoder.parameters()), sum(table.numel() for table in tables)


def refuse_unused_parameters(decoder: Decoder, ids: Tensor) -> None:
    """Raise a `ConfigError` if a layer that shares a cache has parameters that get no gradient."""
    was_training = decoder.training
    with torch.enable_grad():  # In training, where an attention's own loss terms count.
        decoder.train().loss(ids, ids).backward()
    decoder.train(was_training)
    for layer, block in enumerate(decoder.blocks):
        name = decoder.architecture.attention.at(layer).name
        unused = [key for key, p in block.attention.named_parameters() if p.requires_grad and p.grad is None]
        require(
            block.attention.spec.owns_memory or not unused,
            f"The attention {name} cannot share a cache: a layer that does "
            f"not own its memory still builds {', '.join(unused)}. Build those only if spec.owns_memory, "
            "or share weights instead.",
        )
