"""The sweep that compares some attentions with others."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from attention import Recipe, load_plugin, require
from datamodules.io.secrets import conceal
from lightning_modules.settings.assignments import FlagText, assignments_of
from lightning_modules.settings.config_files import find_config, parse_yaml, read_config
from lightning_modules.settings.plain import as_list
from studies.sweep.file import ATTENTION, KEYS, TEXT_LISTS, flag_values

DEFAULT_CONFIG, DEFAULT_RIVALS = "compare/cpu", ("mha", "gqa", "mla")
ARGUMENTS = "model.attention."


Template = Callable[[Mapping[str, Any]], dict[str, Any]]


def over_default(given: Mapping[str, Any]) -> dict[str, Any]:
    """Seeds that are given are fixed, unless looks are given too."""
    default = read_config(DEFAULT_CONFIG)
    return _overlaid(
        {key: one for key, one in default.items() if key != "looks" or "seeds" not in given}, given
    )


def comparison(
    attentions: Sequence[str],
    against: Sequence[str] = DEFAULT_RIVALS,
    configs: Sequence[str] = (),
    flags: Sequence[str] = (),
    seeds: Sequence[int] | None = None,
    plugins: Sequence[str] = (),
    template: Template = over_default,
) -> dict[str, Any]:
    """The content of a sweep file.

    Args:
        attentions: Names, plugin files, class paths, or in YAML a mapping with arguments or a hybrid's list.
        against: The same. The first is the baseline.
        configs: One with a sweep's keys, such as compare/gpu, changes what is measured. `fit`'s go on top.
        flags: `fit`'s. Arguments of an attention go to `attentions` only, and the rest to all arms.
        template: Completes what a config with a sweep's keys says.
    """
    content = _configured(configs, template)
    given = {key: _typed(key, value) for key, value in flag_values(flags).items()}
    require(ATTENTION not in given, "Name the attentions before the flags, and their rivals after --against.")
    arguments = {key: given.pop(key) for key in list(given) if key.startswith(ARGUMENTS)}
    ours = [arm | arguments for reference in attentions for arm in _arms(reference)]
    theirs = [arm for reference in against for arm in _arms(reference)]

    arms: dict[str, dict[str, Any]] = {}
    for arm in (*theirs, *ours):
        if arm not in arms.values():
            arms[_free_name(arm, arms)] = arm
    require(
        len(arms) > 1, "There is only one attention, and so nothing to compare. Name another after --against."
    )
    shared = {one.key: one.value for one in assignments_of(content.get("set") or {}, "set")} | given
    files = [*as_list(shared.get("plugin")), *plugins, *_plugins_of([*attentions, *against])]
    if files:
        shared["plugin"] = list(
            dict.fromkeys(str(Path(f).expanduser().resolve()) if f.endswith(".py") else f for f in files)
        )
    own = {
        "baseline": next(iter(arms)),
        "highlight": [name for name, arm in arms.items() if arm in ours],
        "arms": arms,
    }
    content |= ({"set": shared} if shared else {}) | ({"seeds": list(seeds)} if seeds else {}) | own
    if seeds:
        content.pop("looks", None)
    return dict(conceal({key: content[key] for key in KEYS if key in content}))


def _configured(configs: Sequence[str], template: Template) -> dict[str, Any]:
    contents = {reference: read_config(reference) for reference in configs}
    sweeps = [reference for reference, content in contents.items() if content.keys() & set(KEYS)]
    require(len(sweeps) < 2, f"{' and '.join(sweeps)} both have a sweep's keys. Keep one.")
    content = template(contents[sweeps[0]] if sweeps else {})
    require(
        content.keys() <= set(KEYS),
        f"{''.join(sweeps)} mixes a sweep's keys with others. Put `fit`'s under set.",
    )
    others = [
        str(find_config(one).resolve()) if Path(one).expanduser().is_file() else one
        for one in contents
        if one not in sweeps
    ]
    return content | {"base": [*as_list(content.get("base")), *others]}


def _overlaid(default: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A config changes only what it says, also within a section."""
    content = dict(default)
    for key, value in given.items():
        if key == "set" and isinstance(value, dict):
            value = {
                one.key: one.value
                for layer in (default.get(key, {}), value)
                for one in assignments_of(layer, key)
            }
        elif isinstance(value, dict) and isinstance(default.get(key), dict):
            value = _overlaid(default[key], value)
        content[key] = value
    return content


def _typed(key: str, value: Any) -> Any:
    """A flag's text as a number or a truth value, where that is written the same. Other text stays text."""
    if not isinstance(value, FlagText):
        return value
    plain = re.fullmatch(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?(e-?\d+)?", value)
    return parse_yaml(str(value), f"--{key}") if plain and key not in TEXT_LISTS else str(value)


def _arms(reference: str) -> list[dict[str, Any]]:
    if reference.lstrip().startswith(("{", "[")):
        given = parse_yaml(reference, "the attention")
        Recipe.parse(given)
        # In a sweep, a plain list would be an axis.
        return [{"model.attention": [given] if isinstance(given, list) else given}]
    names = load_plugin(reference) if "." in reference or "/" in reference else [Recipe.parse(reference).name]
    require(names, f"{reference} registers no attention.")
    return [{"model.attention": name} for name in names]


def _free_name(arm: Mapping[str, Any], taken: Mapping[str, Any]) -> str:
    given = arm["model.attention"]
    stem = Recipe.parse(given[0] if isinstance(given, list) else given).name
    stem = re.sub(r"[^\w.+-]", "_", stem)[:36]
    return next(
        name for n in range(1, len(taken) + 2) if (name := f"{stem}-{n}" if n > 1 else stem) not in taken
    )


def _plugins_of(references: Sequence[str]) -> list[str]:
    return [
        one for one in references if ("." in one or "/" in one) and not one.lstrip().startswith(("{", "["))
    ]
