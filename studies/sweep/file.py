"""Reads a sweep file, and refuses a mistake in it by name."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from attention import require
from attention.plugins.hybrid import hybrid_name
from datamodules.io.secrets import conceal, map_text
from decoder.conversion.target import KEEP
from lightning_modules.settings.assignments import FLAG, FlagText, assignments_of, read_assignments
from lightning_modules.settings.config_files import find_config, parse_yaml, read_config
from lightning_modules.settings.conversion import SOURCE
from lightning_modules.settings.plain import as_list
from lightning_modules.settings.values import flag_list
from studies import measurements
from studies.sweep.sections import Tuning, read_looks, read_match, read_tuning, require_known
from studies.sweep.sizing import SHAPE_AXES, Match
from studies.verdicts import Looks

KEYS = (
    "base",
    "set",
    "seeds",
    "looks",
    "baseline",
    "match",
    "arms",
    "tune",
    *measurements.KEYS,
    "highlight",
    "convert",
)
# At the start of a path, this stands for the folder of the sweep file.
HERE = "$HERE/"
CONTROL = "unconverted"
MAX_LABEL = 60
# Control codes, line separators, overrides of the direction of writing, and what is no character.
_NOT_IN_A_LINE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
MAX_RUNS = 2000
ATTENTION = "model.attention.name"
# The sweep sets these for each run.
RESERVED = ("run_dir", "seed_everything", "model.seed", "ckpt_path", "wandb_group", "config")
# Settings whose own value is a list. Only a list of lists makes an axis of them.
LISTS = (
    "plugin",
    "qa",
    "sample_prompts",
    "model.optimizer.betas",
    "data.weights",
    "trainer.callbacks",
    "trainer.callbacks+",
)
TEXT_LISTS = ("plugin", "qa", "sample_prompts", "data.source", "data.validation", "data.template")


@dataclass(frozen=True)
class Arm:
    name: str
    settings: dict[str, Any]
    seeds: list[int]
    label: str = ""


@dataclass(frozen=True)
class SweepFile:
    """A sweep as written. Settings are by dotted key, and a list among them spans an axis.

    Attributes:
        name: What messages call it.
        measurements: The value of each that it asks for.
    """

    name: str
    base: list[str]
    shared: dict[str, Any]
    arms: list[Arm]
    baseline: str
    match: Match | None = None
    tuning: Tuning | None = None
    highlight: Sequence[str] = ()
    measurements: dict[str, Any] = field(default_factory=dict)
    looks: Looks | None = None

    def axes_of(self, arm: Arm) -> dict[str, list[Any]]:
        return {key: value for key, value in (self.shared | arm.settings).items() if _is_axis(key, value)}

    def grid(self, arm: Arm) -> Iterator[dict[str, Any]]:
        """Each combination of the values on the arm's axes."""
        axes = self.axes_of(arm)
        return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def read_sweep(
    reference: str, flags: Sequence[str] = (), seeds: Sequence[int] | None = None, plugins: Sequence[str] = ()
) -> SweepFile:
    """A file or a packaged sweep. `fit`'s flags replace what it sets for all arms, and `seeds` its seeds."""
    here = f"{find_config(reference).parent}/"
    content = map_text(
        lambda text: re.sub(f"^{re.escape(HERE)}", lambda _: here, text), read_config(reference)
    )
    return sweep_of(content, reference, flags, seeds, plugins)


def sweep_of(
    content: Mapping[str, Any],
    reference: str,
    flags: Sequence[str] = (),
    seeds: Sequence[int] | None = None,
    plugins: Sequence[str] = (),
) -> SweepFile:
    """The same from a file's content."""
    require_known(content := conceal(content), KEYS, reference)
    arms, baseline = content.get("arms"), content.get("baseline")
    require(
        isinstance(arms, dict) and arms, f"{reference} needs `arms`: a name and its settings on each line."
    )
    assert isinstance(arms, dict)
    if (source := content.get("convert")) is not None:
        require(isinstance(source, str), f"{reference}: `convert` names one MODEL.")
        arms, baseline = _with_control(arms, baseline, reference)
    names = [str(name) for name in arms]
    require(
        str(baseline) in names,
        f"{reference}: `baseline` must name one of the arms ({', '.join(names)}), "
        f"and is {baseline or 'missing'}.",
    )
    highlight = [str(name) for name in as_list(content.get("highlight"))]
    require_known(highlight, names, f"{reference}, highlight")
    shared = read_settings(content.get("set"), f"{reference}, set")
    shared |= {SOURCE: source} if source else {}
    shared |= read_settings(flag_values(flags), "the command line")
    if plugins:
        shared["plugin"] = [*as_list(shared.get("plugin")), *plugins]
    common = read_seeds(content.get("seeds", [0]) if seeds is None else list(seeds), reference)
    tuning = read_tuning(content.get("tune"), reference)
    sweep = SweepFile(
        reference,
        [str(name) for name in as_list(content.get("base"))],
        shared,
        [_arm(str(name), settings, common, reference) for name, settings in arms.items()],
        str(baseline),
        read_match(content.get("match"), reference),
        tuning,
        highlight,
        {key: content[key] for key in measurements.KEYS if content.get(key) not in (None, False)},
        read_looks(content.get("looks") if seeds is None else None, common, tuning, reference),
    )
    require(
        not sweep.looks or all(arm.seeds == common for arm in sweep.arms),
        f"{reference}: with `looks`, all arms start from the same seeds. Take `seeds` out of the arms.",
    )
    require_sound(sweep)
    return sweep


def _with_control(arms: dict[Any, Any], baseline: Any, reference: str) -> tuple[dict[Any, Any], Any]:
    """A conversion is compared with the model that keeps its attention, after the same training."""
    kept = (name for name, arm in arms.items() if read_settings(arm, reference).get(ATTENTION) == KEEP)
    if (control := next(kept, None)) is None:
        require(CONTROL not in arms, f"{reference}: the arm {CONTROL} must have `model.attention: keep`.")
        control, arms = CONTROL, {CONTROL: {ATTENTION: KEEP}} | arms
    return arms, control if baseline is None else baseline


def require_sound(sweep: SweepFile) -> None:
    reference, trials = sweep.name, len(sweep.tuning.factors) if sweep.tuning else 0
    most = len(sweep.looks.seeds[-1]) if sweep.looks else 0
    runs = sum(
        (max(len(arm.seeds), most) + trials) * math.prod(map(len, sweep.axes_of(arm).values()))
        for arm in sweep.arms
    )
    require(
        runs <= MAX_RUNS, f"{reference} spans {runs:,} runs, and a sweep may have {MAX_RUNS:,}. Split it."
    )
    shown = Counter(arm.label or arm.name for arm in sweep.arms)
    require(len(shown) == len(sweep.arms), f"{reference}: two arms are called {shown.most_common(1)[0][0]}.")
    if sweep.tuning:
        require(
            all(sweep.tuning.seed not in arm.seeds for arm in sweep.arms),
            f"{reference}: the seed {sweep.tuning.seed} chooses the learning rates, so it cannot be among "
            "the seeds that compare the arms. Change one of them.",
        )


def _arm(name: str, given: Any, seeds: list[int], reference: str) -> Arm:
    origin = f"{reference}, arm {name}"
    require(
        re.fullmatch(r"\w[\w.+-]{0,39}", name),
        f"{reference}: an arm's name has up to 40 letters, digits and . + - _, unlike {name!r}.",
    )
    settings = read_settings(given, origin)
    own, label = settings.pop("seeds", None), settings.pop("label", "")
    require(
        type(label) in (str, int, float)
        and not _NOT_IN_A_LINE.search(str(label))
        and len(str(label)) <= MAX_LABEL,
        f"{origin}: a label is one line of up to {MAX_LABEL} characters.",
    )
    return Arm(name, settings, seeds if own is None else read_seeds(own, origin), str(label).strip())


def read_settings(given: Any, origin: str) -> dict[str, Any]:
    require(isinstance(given, dict | None), f"{origin} must hold `key: value` pairs.")
    settings = {one.key: one.value for one in assignments_of(given or {}, origin)}
    for key, value in settings.items():
        require(
            key not in RESERVED, f"{origin}: the sweep sets {key} itself. Use `seeds`, `base` or --run_dir."
        )
        if key.startswith("shape."):
            require_known([key], SHAPE_AXES, origin)
            settings[key] = values = value if isinstance(value, list) else [value]
            require(
                all(type(one) in (int, float) and 0 < one < 1e6 for one in values),
                f"{origin}: {key} takes positive numbers.",
            )
        if key == ATTENTION and isinstance(value, list):
            settings[key] = _attentions(value)
        if _is_axis(key, values := settings[key]):
            distinct = len(set(map(repr, values))) == len(values)
            require(values and distinct, f"{origin}: the list for {key} is empty or repeats a value.")
    return settings


def _attentions(listed: list[Any]) -> Any:
    """An axis, on which a list is a hybrid. A list that could be no axis is one hybrid too."""

    def named(hybrid: list[Any]) -> Any:
        plain = hybrid and all(isinstance(one, str) and "." not in one and "+" not in one for one in hybrid)
        return hybrid_name(hybrid) if plain else hybrid

    if any(isinstance(one, list) for one in listed):
        return [named(one) if isinstance(one, list) else one for one in listed]
    if any(isinstance(one, Mapping) for one in listed):
        require(
            len(set(map(repr, listed))) < len(listed),
            "In a sweep, a list for `model.attention` is an axis of names. Put a hybrid in a list of its "
            "own, as in [[a, {name: b, size: 2}]], and give each attention with arguments an arm.",
        )
    if len(set(map(repr, listed))) == len(listed):
        return listed
    return hybrid if isinstance(hybrid := named(listed), str) else [listed]


def _is_axis(key: str, value: Any) -> bool:
    return isinstance(value, list) and (key not in LISTS or any(isinstance(one, list) for one in value))


def flag_values(flags: Sequence[str]) -> dict[str, Any]:
    values = {}
    for one in read_assignments(flags):
        require(one.value is not None or one.origin != FLAG, f"--{one.key} needs a value.")
        values[one.key] = one.value
        # Any other value is left for the run's parser, which knows whether the setting is text.
        if one.key.startswith("shape.") and isinstance(one.value, FlagText):
            values[one.key] = parse_yaml(str(one.value), f"--{one.key}")
        elif (
            isinstance(one.value, FlagText)
            and (items := flag_list(one.value, one.key in TEXT_LISTS)) is not None
        ):
            values[one.key] = items
    return dict(conceal(values))


def read_seeds(given: Any, origin: str) -> list[int]:
    valid = isinstance(given, list) and all(type(seed) is int and 0 <= seed < 2**32 for seed in given)
    require(
        valid and given and len(set(given)) == len(given),
        f"{origin}: `seeds` is a list of different whole numbers, such as [0, 1, 2].",
    )
    return list(given)
