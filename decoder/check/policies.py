"""Checks a cache policy, and that an attention can take one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from attention import ConfigError, Mask, Recipe
from attention.plugins.policies import Policy
from decoder.architecture import Architecture
from decoder.check.checks import Check
from decoder.check.gate import stand_ins
from decoder.check.harness import Conditions, Harness, difference, harness_for, in_chunks, random_ids
from decoder.check.report import Result
from decoder.check.suite import SHAPE, isolated, run_check
from decoder.construction import is_plugin
from decoder.description import skeleton
from decoder.generation.prefill import prefill

SINKS, BUDGET, CHUNK = 4, 8, 5


def masked_as_streaming(starts: Sequence[int], length: int, budget: int, window: int | None = None) -> Mask:
    """What `streaming` leaves of a full pass, if its passes start at these tokens."""
    hidden = torch.ones(length, length, dtype=torch.bool)
    held: list[int] = []
    for start, end in zip(starts, [*starts[1:], length], strict=True):
        held += range(start, end)
        hidden[start:end, held] = False
        held = [one for one in held if one >= end - (window or end)]
        held = sorted(held, key=lambda one: one + length * (one < SINKS))[-budget:]

    def rule(query: Tensor, keys: int, rows: slice, columns: slice) -> Tensor:
        return hidden[None, None, rows, columns]

    return Mask(rules=(rule,))


def gaps(harness: Harness) -> float:
    decoder, ids = harness.decoder(window=None), random_ids(shape=(2, 3 * CHUNK + 3))
    sizes, starts = (CHUNK, CHUNK, CHUNK, 1, 1, 1), [0, CHUNK, 2 * CHUNK, *range(3 * CHUNK, ids.shape[1])]
    expected = decoder.logits(decoder.hidden(ids, mask=masked_as_streaming(starts, ids.shape[1], BUDGET)))
    decoder.cache_policy = Policy.parse({"name": "streaming", "budget": BUDGET})
    return difference(in_chunks(decoder, ids, sizes), expected)


GAPS = Check(
    gaps,
    "evicting tokens equals masking them",
    "After an eviction, neighbours in the memory are no neighbours in the text. Take each cached token by "
    "itself, and its position from its argument tokens.",
)


def checks_of(policy: Policy) -> list[Check]:
    """On prompts that are longer than the budget."""

    def states(harness: Harness, *lengths: int) -> Tensor:
        decoder = harness.decoder()
        decoder.cache_policy, room = policy, policy.eviction.budget if policy.eviction else 0
        prompts = [random_ids(length, (1, room + length))[0].tolist() for length in lengths]
        return prefill(decoder, prompts, 0).hidden

    def repeatable(harness: Harness) -> float:
        return difference(states(harness, 2 * policy.chunk), states(harness, 2 * policy.chunk))

    def padded(harness: Harness) -> float:
        short = policy.chunk + 3
        return difference(states(harness, short + 21, short)[1], states(harness, short)[0])

    return [
        Check(
            repeatable,
            "it scores each token, and the same way twice",
            "`score` gives [B, S, G]. Keep nothing on the policy, and seed any random numbers.",
        ),
        Check(
            padded,
            "padded rows equal separate ones",
            "Nothing may mix the rows. Leave what is not `seen.valid` out of any mean over the tokens.",
        ),
    ]


def check_policy(policy: Policy) -> list[Result]:
    """In a small network with GQA."""
    architecture = Architecture(Recipe.parse("gqa"), 256, replace(SHAPE, layers=2, width=32, heads=4))
    with isolated():
        return [run_check(check, Harness(architecture), {}) for check in checks_of(policy)]


def require_policies(
    architecture: Architecture, policies: Sequence[Policy], skip_check: bool = False
) -> None:
    """Raise a `ConfigError` if the network cannot take one of these, or if a plugin fails a check."""
    results: list[tuple[str, Result]] = []
    decoder = cache(partial(skeleton, architecture))
    for policy in policies:
        decoder().new_cache(1, policy=policy)
    if skip_check:
        return
    for policy in {one.name: one for one in policies if one.plugin_digests}.values():
        results += [(f"The policy {policy.name}", result) for result in check_policy(policy)]
    if is_plugin(architecture) and any(one.eviction for one in policies):
        with isolated():
            harness = harness_for(*stand_ins(architecture, Conditions(64, "32-true"))[0])
            results.append((f"The attention {architecture.attention.name}", run_check(GAPS, harness, {})))
    for name, result in results:
        if result.status == "failed":
            raise ConfigError(
                f'{name} fails the check {result.name}, "{result.claim}". {result.detail} '
                "To go on regardless, with results that are marked, pass `skip_check`."
            )
