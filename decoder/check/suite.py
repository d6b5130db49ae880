"""Runs every check on an attention."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import decoder
from attention import Attention, ConfigError, Recipe
from attention.plugins import registry
from attention.plugins.loading import name_for
from decoder import Architecture, Decoder, Shape, describe
from decoder.check.checks import CHECKS, Check
from decoder.check.facts import measure_facts
from decoder.check.harness import (
    LENGTH,
    MAX_CONTEXT,
    VOCABULARY,
    Conditions,
    Harness,
    NotApplicable,
    Violation,
    harness_for,
    runs_at,
)
from decoder.check.report import CheckReport, Result
from decoder.construction import seeded

SHAPE = Shape(layers=3, width=128, heads=8, ffn_width=48)

# Frames that lie between a check and the plugin, and say nothing about either.
_PLUMBING = tuple(str(Path(file).parent) for file in (__file__, decoder.__file__, torch.__file__))


def check_attention(
    attention: str | type[Attention],
    /,
    shape: Shape = SHAPE,
    conditions: Conditions = Conditions(),
    **arguments: Any,
) -> CheckReport:
    """Test an attention against the plugin contract, on the CPU.

    Args:
        attention: A name, a class path, a file with one attention, or a class, registered or not.
        shape: The shape of the network to test it in.
        conditions: The context and the precision to test it at.
        arguments: Its constructor's arguments after `spec`.

    Raises:
        ConfigError: For an unknown name or argument, or a value that the constructor refuses.
    """
    with _named(attention) as name:
        recipe = Recipe.parse({"name": name, **arguments})
        layers = shape.layers + -shape.layers % len(recipe.pattern)
        return check_architecture(Architecture(recipe, VOCABULARY, replace(shape, layers=layers)), conditions)


def check_architecture(architecture: Architecture, conditions: Conditions) -> CheckReport:
    """Run every check on a network with these windows and layer groups."""
    with isolated():
        _refuse_bad_settings(architecture)
        # A learned table of positions may be shorter than the default.
        lengths = (n for n in (MAX_CONTEXT >> halvings for halvings in range(8)) if runs_at(architecture, n))
        conditions = replace(conditions, context=conditions.context or next(lengths, LENGTH))
        harness = harness_for(architecture, conditions)
        results = tuple(_results(harness))
        essential = [result for check, result in zip(CHECKS, results, strict=True) if check.essential]
        facts = measure_facts(harness) if all(result.status == "passed" for result in essential) else None
    return CheckReport(
        architecture.attention,
        architecture.shape,
        harness.precision,
        harness.tolerance,
        results,
        facts,
        conditions,
    )


def first_failure(
    checks: Sequence[Check], architecture: Architecture, conditions: Conditions
) -> Result | None:
    harness = harness_for(architecture, conditions)
    results = (run_check(check, harness, {}) for check in checks)
    return next((result for result in results if result.status == "failed"), None)


@contextmanager
def isolated() -> Iterator[None]:
    """Checks neither depend on the caller's modes nor move its random generators."""
    with (
        seeded(0, "check"),
        torch.autocast("cpu", enabled=False),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def _results(harness: Harness) -> Iterator[Result]:
    first_raised_in: dict[str, str] = {}
    for index, check in enumerate(CHECKS):
        result = run_check(check, harness, first_raised_in)
        yield result
        if check.essential and result.status == "failed":
            for later in CHECKS[index + 1 :]:
                yield Result(later.name, later.claim, "skipped", detail=f"`{check.name}` failed")
            return


def run_check(check: Check, harness: Harness, first_raised_in: dict[str, str]) -> Result:
    torch.default_generator.manual_seed(0)
    error, tolerance = None, check.tolerance(harness)
    try:
        error = check.measure(harness)
        if error is None or error <= tolerance:
            return Result(check.name, check.claim, "passed", error)
        finding = f"The error is {error:.1e}, and the tolerance is {tolerance:.0e}."
    except NotApplicable as reason:
        return Result(check.name, check.claim, "skipped", detail=str(reason))
    except Violation as violation:
        finding = str(violation)
    except Exception as raised:
        place = traceback.extract_tb(raised.__traceback__)[-1]
        first = first_raised_in.setdefault(f"{raised!r} {place.filename}:{place.lineno}", check.name)
        if first != check.name:  # This check's advice would point away from the cause.
            return Result(check.name, check.claim, "failed", detail=f"The same exception as in `{first}`.")
        finding = f"It raised an exception.\n{_traceback(raised)}"
    return Result(check.name, check.claim, "failed", error, f"{finding}\n{check.advice}")


def _traceback(error: Exception) -> str:
    found = traceback.TracebackException.from_exception(error)
    own = [frame for frame in found.stack if not any(map(Path(frame.filename).is_relative_to, _PLUMBING))]
    found.stack = traceback.StackSummary.from_list(own or found.stack)
    return "".join(found.format()).rstrip()


def _refuse_bad_settings(architecture: Architecture) -> None:
    """A refused setting is the caller's mistake. Any other error is the plugin's, for `runs` to report."""
    try:
        Decoder(architecture)
        if architecture.shape.head_size % 2:  # RoPE refuses that only in a pass.
            describe(architecture, LENGTH)
    except ConfigError:
        raise
    except Exception:
        return


@contextmanager
def _named(variant: str | type[Attention]) -> Iterator[str]:
    """A network is built from a name, so a class without one is registered temporarily."""
    if isinstance(variant, str):
        yield name_for(variant)
    elif names := [entry.name for entry in registry.registered() if entry.variant is variant]:
        yield names[0]
    else:
        name = getattr(variant, "__name__", "unnamed")
        while registry.is_known(name):
            name += "_unregistered"
        registry.register(name)(variant)
        try:
            yield name
        finally:
            registry.unregister(name)
