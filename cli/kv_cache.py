"""`--kv_cache` and its dotted arguments, which depend on the policy and so are no flags of a parser."""

import json
from typing import Any

from attention import require
from attention.plugins.policies import Policy, from_label, policies_of
from cli.parsing import CommandParser
from lightning_modules.settings.config_files import parse_yaml

FLAG = "--kv_cache"


def add_help(parser: CommandParser, several: bool = False) -> None:
    usage = f"A cache policy, such as h2o or h2o+kivi. Its arguments follow as {FLAG}.budget=128."
    parser.add_argument(FLAG, metavar="NAME", help=usage + " Each takes several values." * several)


def take(
    arguments: list[str], prefix: str = FLAG, several: bool = False
) -> tuple[dict[str, list[Any]], list[str]]:
    """The values of the flag, under "name", and of each of its dotted flags. Also the other arguments."""
    given: dict[str, list[Any]] = {}
    others, open_flag = [], None
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if flag == prefix or flag.startswith(f"{prefix}."):
            open_flag = flag.removeprefix(prefix).lstrip(".") or "name"
            given[open_flag] = given.get(open_flag, []) * several
            if not equals:
                continue
        elif open_flag and not argument.startswith("--"):
            value, equals = argument, ""
        else:
            others.append(argument)
            open_flag = None
            continue
        listed = several and "," in value and not value.startswith(("{", "["))
        parsed = parse_yaml(f"[{value}]" if listed else value, flag)
        given[open_flag] += parsed if several and isinstance(parsed, list) else [parsed]
        open_flag = open_flag if several and not equals else None
    for key, values in given.items():
        require(values, f"{prefix}.{key} needs a value.".replace(".name", ""))
    return given, others


def policies(given: dict[str, list[Any]]) -> list[Policy]:
    """Once the plugins are loaded. A name may also be a label or a mapping with arguments of its own."""
    names = given.get("name", [])
    shared = {key: values for key, values in given.items() if key != "name"}
    names = [from_label(name) if isinstance(name, str) and " " in name else name for name in names]
    plain = [name for name in names if not isinstance(name, dict)]
    whole = [shared | name for name in names if isinstance(name, dict)]
    return policies_of([shared | {"name": plain}] * bool(plain or (shared and not whole)) + whole)


def one_policy(given: dict[str, list[Any]]) -> Policy | None:
    found = policies(given)
    require(len(found) <= 1, f"This command takes one {FLAG}. `lightning evaluate` takes several.")
    return next(iter(found), None)


def as_setting(arguments: list[str]) -> list[str]:
    """For a command that takes a run's settings, where the policy is `model.kv_cache`."""
    given, others = take(arguments)
    pairs = [f"{key}={json.dumps(value)}" for key, (value,) in given.items() if key != "name"]
    require("name" in given or not pairs, f"{FLAG} needs a policy's name, as in {FLAG}=h2o.")
    if not given:
        return others
    (name,) = given["name"]
    require(isinstance(name, str), f"Here {FLAG} is a name. Its arguments follow as {FLAG}.budget=128.")
    return [*others, f"--model.kv_cache={' '.join([name, *pairs])}"]
