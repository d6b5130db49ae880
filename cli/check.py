"""`check`."""

import json
import sys
import traceback
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from typing import Any

from attention import Eviction, PluginError, load_plugin, require
from attention.plugins.code import code_digest
from attention.plugins.loading import name_for
from attention.plugins.policies import POLICIES, policies_of
from cli.parsing import CommandParser
from cli.printing import print_table, print_values
from decoder.check import SHAPE, CheckReport, Conditions, Facts, Result, check_attention
from decoder.check.facts import SHIFT
from decoder.check.gate import stand_ins
from decoder.check.policies import check_policy
from decoder.check.suite import check_architecture, isolated
from lightning_modules.experiment import Experiment
from lightning_modules.settings.assignments import read_assignments
from lightning_modules.settings.attention_choice import typed_arguments

ARGUMENT = "model.attention."
SIZES = ("layers", "width", "heads", "head_dim")


def check_command(arguments: list[str]) -> int:
    try:
        options, flags = _parser().parse_with_settings(arguments)
        with redirect_stdout(sys.stderr):  # A plugin's own prints stay out of the result.
            reports, policies = _check(options, flags), _check_policies(options.target)
    except PluginError as error:
        traceback.print_exception(error.__cause__)
        print(error, file=sys.stderr)
        return 1
    failures = [result for results in policies.values() for result in results if result.status == "failed"]
    passed = all(report.passed for report in reports) and not failures
    if options["json"]:
        found: dict[str, Any] = {"format": 1, "passed": passed, "reports": list(map(_as_json, reports))}
        of_policies = {name: {one.name: one.status for one in results} for name, results in policies.items()}
        print(json.dumps(found | ({"policies": of_policies} if policies else {}), indent=2))
    else:
        for index, report in enumerate(reports):
            print(end="\n\n" if index else "")
            _print_report(report)
        for name, results in policies.items():
            print_table((f"the policy {name}", "result", "error", ""), map(_row, results))
        for failure in failures:
            print(f"\n{failure.name}: {failure.detail}")
    return 0 if passed else 1


def _parser() -> CommandParser:
    parser = CommandParser(
        "check", "Test an attention against the plugin contract, on the CPU. Exits with 1 on a failure."
    )
    parser.epilog = (
        f"The attention's arguments are written as for `fit`: --{ARGUMENT}rank=8. With --config or any other "
        "setting of `fit`, it is tested in that run's network, at its --data.context and --trainer.precision."
    )
    parser.add_argument(
        "target",
        nargs="?",
        metavar="NAME|FILE.py",
        help="A name, a class path, or a file of attentions. By default the run's.",
    )
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    for size in SIZES:
        default = getattr(SHAPE, size) or "width / heads"
        parser.add_argument(f"--model.shape.{size}", type=int | None, help=f"By default {default}.")
    return parser


def _check(options: Any, flags: list[str]) -> list[CheckReport]:
    target, given = options.target, read_assignments(flags)
    names = [] if target is None else load_plugin(target) if "." in target else [name_for(target)]
    sizes = {size: value for size, value in vars(options.model.shape).items() if value is not None}
    if any(not one.key.startswith(ARGUMENT) or one.key == f"{ARGUMENT}name" for one in given):
        chosen = [{"model.attention": name} for name in names] or [{}]
        runs = [Experiment(flags, overrides=[one, {"model.shape": sizes}]) for one in chosen]
        return [report for run in runs for report in _check_run(run)]
    require(target, "Name an attention or a file of them, or pass a run's --config.")
    return [check_attention(name, replace(SHAPE, **sizes), **typed_arguments(name, given)) for name in names]


def _check_policies(target: str | None) -> dict[str, list[Result]]:
    """Those that the plugin has registered, with room for whatever they keep by default."""
    own = [name for name, kind in POLICIES.items() if code_digest(kind) and issubclass(kind, Eviction)]
    policies = policies_of({"name": own, "budget": 128}) if own and "." in (target or "") else []
    return {policy.name: check_policy(policy) for policy in policies}


def _check_run(run: Experiment) -> list[CheckReport]:
    """The networks that `fit` would check. A context or a precision that is not given is `check`'s own."""
    context = run.model.context if "data.context" in run.config.origins else None
    precision = str(run.config["trainer.precision"] or Conditions.precision)
    with isolated():
        networks = stand_ins(run.model.architecture, Conditions(context, precision))
    return [check_architecture(*network) for network in networks]


def _as_json(report: CheckReport) -> dict[str, Any]:
    values = asdict(report) | {"attention": report.attention.to_dict(), "passed": report.passed}
    # JSON has no infinity.
    return dict(json.loads(json.dumps(values, default=repr), parse_constant=lambda constant: None))


def _print_report(report: CheckReport) -> None:
    shape, pattern = report.shape, report.attention.pattern
    arguments = pattern[0].arguments.items() if len(pattern) == 1 else ()
    title = [
        report.attention.name,
        *(f"{key}={value}" for key, value in arguments if value is not None),
    ]
    print(" ".join(title))
    print(f"{shape.layers} layers, width {shape.width}, {shape.heads} heads of {shape.head_size}", end="; ")
    print(f"{report.precision}, tolerance {report.tolerance:.0e}")
    print(f"full context {report.conditions.context:,}, in {report.conditions.precision}\n")
    print_table(("check", "result", "error", ""), map(_row, report.results))
    if report.facts is not None:
        print()
        _print_facts(report, report.facts)
    if report.passed:
        print(f"\n{report.attention.name} passed.")
    else:
        names = ", ".join(failure.name for failure in report.failures)
        print(f"\n{report.explain_failures()}\n\n{report.attention.name} FAILED: {names}.")


def _row(result: Result) -> tuple[str, str, str, str]:
    error = "" if result.error is None else f"{result.error:.0e}" if result.error else "0"
    status = "FAILED" if result.status == "failed" else result.status
    return result.name, status, error, result.detail if result.status == "skipped" else result.claim


def _print_facts(report: CheckReport, facts: Facts) -> None:
    share = facts.cached_values / (2 * report.shape.heads * report.shape.head_size)
    shift = "not measured: it raises there"
    if facts.shift_sensitivity is not None:
        kind = "relative" if facts.shift_sensitivity <= report.tolerance else "absolute"
        shift = f"{facts.shift_sensitivity:.0e} ({kind} positions)"
    print_values(
        {
            "cached values per token and layer": f"{facts.cached_values:,g} ({share:.1%} of MHA's)",
            "values per sequence and layer, at any length": f"{facts.state_values:,g}",
            f"change when positions move by {SHIFT}": shift,
            "layers can share a cache": "no" if facts.sharing_obstacle else "yes",
        }
    )
    if facts.sharing_obstacle:
        print(f"\nnote: {facts.sharing_obstacle}")
