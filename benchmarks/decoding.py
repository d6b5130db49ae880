"""MLA's decoding beside litgpt's and transformers', and the memory of rebuilding keys."""

from contextlib import redirect_stdout
from functools import cache, partial
from typing import Any

import torch

from attention import Recipe
from attention.kernels import BACKENDS, choose_kernel
from benchmarks.turns import Machine, Ratio, Work, noted, sizes
from benchmarks.twins import in_litgpt, in_transformers
from decoder import Architecture, Decoder, Shape
from studies.bench import peak_bytes
from studies.bench.workloads import Decoding, random_ids

# litgpt's MLA cannot go without the queries' bottleneck, so all three have it.
MLA = {"name": "mla", "kv_rank": 128, "rope_dim": 32, "q_rank": 256}
VOCABULARY, ROWS, CONTEXT = 4096, 4, 2048
STEPS = 4


def _ours(
    machine: Machine, attention: Any, layers: int = 4, rows: int = ROWS, context: int = CONTEXT
) -> Decoding:
    architecture = Architecture(Recipe.parse(attention), VOCABULARY, Shape(layers, width=512, heads=8))
    decoder = Decoder(architecture).to(machine.device, machine.dtype).eval()
    decoder.backend = BACKENDS[choose_kernel("auto", machine.device, machine.dtype).name]
    return Decoding(
        decoder, random_ids(VOCABULARY, rows, context, machine.device), STEPS * (machine.turns + 3)
    )


def _repeated(step: Work) -> Work:
    return lambda: [step() for _ in range(STEPS)]


def _race(machine: Machine, ours: Decoding, candidates: dict[str, Work]) -> Ratio:
    ours.prefill()
    machine.fastest({"attnlab": _repeated(ours.step)})  # So that both sides stay at one length.
    settings, theirs = machine.fastest({name: _repeated(step) for name, step in candidates.items()})
    return noted(machine.speedup(_repeated(ours.step), theirs, STEPS * ROWS, "tokens"), settings)


def _litgpt(ours: Decoding) -> Any:
    model: Any = in_litgpt(ours.decoder, ours.cache.capacity).eval()
    with redirect_stdout(None):  # It warns about an argument that it passes itself.
        model.set_kv_cache(ROWS, device=ours.ids.device, dtype=ours.decoder.head_weight.dtype)
    return model


@torch.inference_mode()
def mla_decode_vs_litgpt(machine: Machine) -> Ratio:
    ours = _ours(machine, MLA)
    model = _litgpt(ours)

    def step(state: dict[str, Any]) -> None:
        ids, start = state["ids"], state["length"]
        state["length"] += ids.shape[1]
        places = torch.arange(start, state["length"], device=ids.device)
        state["ids"] = model(ids, places, state["length"])[:, -1:].argmax(dim=-1)

    step(state := {"ids": ours.ids, "length": 0})
    return _race(machine, ours, {"litgpt with input_pos_maxp1": partial(step, state)})


@torch.inference_mode()
def mla_decode_vs_transformers(machine: Machine) -> Ratio:
    from transformers import DynamicCache, StaticCache

    ours = _ours(machine, MLA)
    model: Any = in_transformers(ours.decoder, ours.cache.capacity).eval()

    def step(kernel: str, state: dict[str, Any]) -> None:
        model.config._attn_implementation = kernel
        logits = model(state["ids"], cache=state["cache"], logits_to_keep=1).logits
        state["ids"] = logits.argmax(dim=-1)

    candidates: dict[str, Work] = {}
    for kernel in ("sdpa", "eager"):
        for kept in (DynamicCache(config=model.config), StaticCache(model.config, ours.cache.capacity)):
            step(kernel, state := {"ids": ours.ids, "cache": kept})
            candidates[f"transformers with {kernel} and {type(kept).__name__}"] = partial(step, kernel, state)
    return _race(machine, ours, candidates)


def mla_cache_vs_litgpt(machine: Machine) -> Ratio:
    ours = _ours(machine, MLA)
    ours.prefill()
    stored = [t for block in _litgpt(ours).transformer.h for t in block.attn.kv_cache.buffers()]
    return sizes(ours.cache.nbytes, sum(t.untyped_storage().nbytes() for t in stored))


def decode_memory_vs_mha(machine: Machine, attention: dict[str, Any]) -> Ratio:
    """The cache and one step's peak, at context 8,192."""
    return sizes(_decode_memory(machine, Recipe.parse(attention)), _mha_memory(machine))


@cache
def _mha_memory(machine: Machine) -> int:
    return _decode_memory(machine, Recipe.parse("mha"))


def _decode_memory(machine: Machine, recipe: Recipe) -> int:
    run = _ours(machine, recipe.to_dict(), layers=12, rows=1, context=8192)
    run.prefill()
    return run.cache.nbytes + peak_bytes(run.step, machine.device)
