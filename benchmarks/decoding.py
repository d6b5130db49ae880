"""Decoding beside litgpt's, transformers' and the memory's bandwidth, and the memory of rebuilding keys."""

from contextlib import redirect_stdout
from functools import cache, partial
from itertools import product
from typing import Any

import torch

from attention import Recipe
from attention.kernels import BACKENDS, choose_kernel
from benchmarks.turns import Machine, Ratio, Work, noted, sizes
from benchmarks.twins import in_litgpt, in_transformers, smollm
from decoder import Architecture, Decoder, Shape, compile_decoding, describe
from decoder.generation.decoding import generate_ids
from studies.bench import peak_bytes
from studies.bench.workloads import Decoding, random_ids

# litgpt's MLA cannot go without the queries' bottleneck, so all three have it.
MLA = {"name": "mla", "kv_rank": 128, "rope_dim": 32, "q_rank": 256}
VOCABULARY, ROWS, CONTEXT = 4096, 4, 2048
STEPS = 4
PROMPT, NEW_TOKENS = "The history of the printing press begins", 128


def _ours(
    machine: Machine, attention: Any, layers: int = 4, rows: int = ROWS, context: int = CONTEXT
) -> Decoding:
    architecture = Architecture(
        Recipe.parse(attention), VOCABULARY, Shape(layers, width=512, heads=8), init="fan_in"
    )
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


@torch.inference_mode()
def decode_vs_bandwidth(machine: Machine) -> Ratio:
    """The bytes of the weights and the cache are summed as one buffer, which is the fastest way to read."""
    runs = {name: _ours(machine, MLA) for name in ("eager", "compiled")}
    compile_decoding(runs["compiled"].decoder)
    for run in runs.values():
        run.prefill()
    name, step = machine.fastest({name: _repeated(run.step) for name, run in runs.items()})
    decoder = runs[name].decoder
    # Of an embedding that is not also the head, a step reads only its tokens' rows.
    weights = sum(p.nbytes for p in {*decoder.blocks.parameters(), decoder.head_weight})
    values = describe(decoder.architecture, CONTEXT).cache_values_per_token
    size = weights + ROWS * CONTEXT * values * machine.dtype.itemsize
    buffer = torch.ones(size // 4, device=machine.device)
    ratio = machine.speedup(step, _repeated(buffer.sum), STEPS, "steps")
    return noted(ratio, f"{name}; {size / 1e6:.0f} MB")


def smollm_decode_vs_transformers(machine: Machine) -> Ratio:
    """From the prompt's ids to the last new token, eager and greedy."""
    decoder, tokenizer, model = smollm(machine)
    prompt, said = tokenizer.encode(PROMPT), dict[str, list[int]]()

    @torch.inference_mode()
    def ours() -> None:
        said["ours"] = [step[0] for step in generate_ids(decoder, [prompt], NEW_TOKENS)]

    @torch.inference_mode()
    def theirs(kernel: str, kept: str) -> None:
        model.set_attn_implementation(kernel)
        ids = torch.tensor([prompt], device=machine.device)
        options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "disable_compile": True}
        found = model.generate(ids, max_new_tokens=NEW_TOKENS, cache_implementation=kept, **options)
        said["theirs"] = found[0, len(prompt) :].tolist()

    ours()
    ways = product(("sdpa", "eager"), ("dynamic", "static"))
    way, best = machine.fastest({" and ".join(way): partial(theirs, *way) for way in ways}, tries=1)
    ratio = machine.speedup(ours, best, NEW_TOKENS, "tokens", turns=5)
    equal = sum(a == b for a, b in zip(said["ours"], said["theirs"], strict=True))
    return noted(ratio, f"transformers with {way}; {equal} of {NEW_TOKENS} tokens equal")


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


@torch.inference_mode()
def evicted_decode_vs_full(machine: Machine) -> Ratio:
    """h2o at a budget of 256 against the full cache, after 16,384 tokens."""
    runs = []
    for policy in ("h2o budget=256", "full"):
        run = _ours(machine, {"name": "gqa", "kv_heads": 2}, context=16_384)
        run.cache = run.decoder.new_cache(run.cache.capacity, policy=policy)
        run.prefill()
        run.step()
        runs.append(_repeated(run.step))
    return machine.speedup(runs[0], runs[1], STEPS * ROWS, "tokens")


@torch.inference_mode()
def sparse_decode_vs_dense(machine: Machine, attention: str = "dsa") -> Ratio:
    """The top 256 of 16,384 tokens against all, which GQA reads with each group's queries as rows."""
    runs = []
    for own in ({"name": attention, "top_k": 256}, {"name": "gqa"}):
        run = _ours(machine, own | {"kv_heads": 2}, context=16_384)
        run.prefill()
        run.step()
        runs.append(_repeated(run.step))
    return machine.speedup(runs[0], runs[1], STEPS * ROWS, "tokens")
