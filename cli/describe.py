"""`describe` and `list`."""

import inspect
import json
from dataclasses import asdict
from typing import get_args

import torch

from attention import ConfigError, PluginError, available, resolve
from attention.kernels import BACKENDS, Task, choose_kernel
from attention.plugins.policies import POLICIES
from attention.plugins.recipe import parameters_of
from cli.parsing import CommandParser
from cli.printing import print_table, print_values
from lightning_modules.experiment import Experiment
from lightning_modules.hardware.devices import best_device
from lightning_modules.settings.config_files import packaged_configs


def describe_command(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print("`describe` takes the settings of `fit`, and --json to print its result as JSON.\n")
    model = Experiment([argument for argument in arguments if argument != "--json"], "describe").model
    architecture = model.architecture
    values = {
        "attention": architecture.attention.name,
        "vocab_size": architecture.vocab_size,
        "context": model.context,
        **asdict(model.description),
    }
    if "--json" in arguments:
        print(json.dumps({"format": 1, **values}, indent=2))
    else:
        print_values(values)


def list_command(arguments: list[str]) -> None:
    CommandParser("list", "What can be used here.").parse(arguments)
    print_table(("attention", "arguments", ""), map(_attention_row, available()))
    print()
    print_table(
        ("cache policy", ""),
        [(name, (inspect.getdoc(kind) or "").partition("\n")[0]) for name, kind in sorted(POLICIES.items())],
    )
    print()
    try:
        device = torch.device(best_device())
    except ConfigError as error:
        print(f"{error}\n")
        device = torch.device("cpu")
    kernels = [("auto", task) for task in get_args(Task)]
    kernels += [(name, task) for name, backend in BACKENDS.items() for task in backend.tasks]
    print_table(
        ("kernel", "for", f"on this {device.type} device"), [_kernel_row(*one, device) for one in kernels]
    )
    print()
    rows = [
        (name, path.read_text().partition("\n")[0].lstrip("# ")) for name, path in packaged_configs().items()
    ]
    print_table(("config", ""), rows)


def _attention_row(name: str) -> tuple[str, str, str]:
    try:
        variant = resolve(name)[1]
    except PluginError as error:
        return name, "", f"Broken: {error.__cause__!r}. `lightning check {name}` shows the traceback."
    return name, ", ".join(parameters_of(variant)), (inspect.getdoc(variant) or "").partition("\n")[0]


def _kernel_row(name: str, task: Task, device: torch.device) -> tuple[str, str, str]:
    try:
        choice = choose_kernel(
            name, device, torch.bfloat16 if device.type == "cuda" else torch.float32, task=task
        )
    except ConfigError:
        return name, task, "not usable"
    return name, task, f"{choice.name}: {choice.reason}" if name == "auto" else "usable"
