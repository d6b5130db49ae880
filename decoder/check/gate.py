"""Runs the checks that one result depends on, on networks as close to the real one as a CPU affords."""

from collections.abc import Sequence
from dataclasses import replace

from attention import ConfigError, Recipe
from attention.plugins.origin import plugins_in
from decoder.architecture import Architecture
from decoder.check.checks import CHECKS
from decoder.check.harness import MAX_CONTEXT, VOCABULARY, Conditions, Harness, runs_at
from decoder.check.suite import first_failure, isolated
from decoder.construction import is_plugin

# What each use of a model depends on, by the checks' names.
ONE_PASS = ("decay", "chunk", "repeatable", "long_causal", "selection", "precision")
# A mechanism that is only in `decode` would not be trained.
TRAINING = ("decode", "indexer")
BATCHES = (*ONE_PASS, "rows")
PACKING = ("documents",)
DECODING = ("lookback", "steps", "chunks", "any_order", "long_steps")
# A compiled step pads the cache on the left.
COMPILED_DECODING = (*DECODING, "padded")
BATCHED_DECODING = (*DECODING, "state", "padded", "checkpoint")

# The most layers, width and tokens: first for a long network, then for a large one.
LIMITS = ((4, 256, MAX_CONTEXT), (12, 1024, 64))
FFN_WIDTH = 48

_faults: dict[tuple[object, ...], str] = {}


def require_checks(
    architecture: Architecture, names: Sequence[str], context: int, precision: str = "32-true"
) -> None:
    """Raise a `ConfigError` if a plugin fails one of these checks."""
    if fault := find_fault(architecture, names, context, precision):
        raise ConfigError(f"{fault} To go on regardless, with results that are marked, pass `skip_check`.")


def find_fault(architecture: Architecture, names: Sequence[str], context: int, precision: str) -> str:
    """The first failure and its hint, or "". attnlab's own tests check the built-in attentions."""
    if not is_plugin(architecture):
        return ""
    name = architecture.attention.name
    key = (*plugins_in(name).values(), repr(architecture), tuple(names), context, precision)
    if key not in _faults:
        checks = [check for wanted in names for check in CHECKS if check.name == wanted]
        with isolated():
            networks = stand_ins(architecture, Conditions(context, precision))
            failure = next(filter(None, (first_failure(checks, *network) for network in networks)), None)
        _faults[key] = ""
        if failure:
            detail = failure.detail if "Traceback" in failure.detail else failure.detail.replace("\n", " ")
            detail = detail.replace("`tokens`", "its argument tokens")  # In backticks it would become a flag.
            _faults[key] = f'The attention {name} fails the check {failure.name}, "{failure.claim}". {detail}'
    return _faults[key]


def stand_ins(architecture: Architecture, conditions: Conditions) -> list[tuple[Architecture, Conditions]]:
    """The network at each of the limits, or once if it is within the first."""
    found: list[tuple[Architecture, Conditions]] = []
    shape, real = architecture.shape, conditions.context or MAX_CONTEXT
    for layers, width, tokens in LIMITS:
        context = min(real, tokens)
        # A window that hides keys at the real context must do so here too.
        windows = [context // 2 if w and context <= w < real else w for w in architecture.windows]
        whole = replace(
            architecture, window=windows, shape=replace(shape, ffn_width=FFN_WIDTH, learned_positions=None)
        )
        shallow = _shallower(replace(whole, vocab_size=min(whole.vocab_size, VOCABULARY)), layers)
        # An attention's arguments may fit only the real sizes, and it may take only some lengths.
        candidates = (_narrower(shallow, width), shallow, whole)
        chosen = next((one for one in candidates if runs_at(one, min(context, Harness.BRIEF))), None)
        if chosen or not found:
            kept = conditions if context == real else replace(conditions, context=context)
            found.append((chosen or shallow, kept))
        if shape.layers <= layers and shape.width <= width:
            break
    return found


def _shallower(architecture: Architecture, most: int) -> Architecture:
    """It keeps a layer with each of the windows and each of a hybrid's attentions."""
    if architecture.shape.layers <= most:
        return architecture
    kinds = [(architecture.attention.at(layer), window) for layer, window in enumerate(architecture.windows)]
    missing = [kind for layer, kind in enumerate(kinds) if layer >= most and kind not in kinds[:layer]]
    first = kinds[: max(most - len(missing), 1)]
    recipes, windows = zip(
        *first, *(kind for kind in kinds[len(first) : most] if kind not in first), *missing, strict=True
    )
    attention = Recipe.repeating(recipes) if len(architecture.attention.pattern) > 1 else recipes[0]
    try:
        shape = replace(architecture.shape, layers=len(windows))
        return replace(architecture, attention=attention, window=list(windows), shape=shape)
    except ConfigError:  # A layer group would mix two attentions.
        return architecture


def _narrower(architecture: Architecture, most: int) -> Architecture:
    """With fewer heads of the same size."""
    shape = architecture.shape
    if shape.width <= most:
        return architecture
    heads = min(max(shape.heads * most // shape.width, 2), shape.heads)
    narrow = replace(shape, width=shape.width * heads // shape.heads, heads=heads, head_dim=shape.head_size)
    return replace(architecture, shape=narrow)
