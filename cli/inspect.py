"""`inspect`."""

import sys
from itertools import product

from attention.plugins.policies import Policy
from cli import kv_cache
from cli.parsing import CommandParser
from cli.printing import print_files
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.models import open_model
from studies.inspection.study import PAGE, WEIGHTS, inspect_models


def inspect_command(arguments: list[str]) -> None:
    parser = CommandParser(
        "inspect", "Write one page with the attention of each layer and head over a prompt."
    )
    add = parser.add_argument
    add(
        "models",
        metavar="MODEL",
        nargs="+",
        help="One or two: run folders, checkpoints or Hugging Face models.",
    )
    add("--prompt", required=True, help="The text. - reads it from stdin.")
    add("--run_dir", help="Folder of the page.")
    kv_cache.add_help(parser)
    parser.add_device()
    parser.add_plugin_switches()
    given, arguments = kv_cache.take(arguments)
    options = parser.parse(arguments)
    policy = kv_cache.one_policy(given)
    if policy and not policy.quantization:  # Token by token, as in generation, unless a chunk is given.
        policy = Policy.parse({"name": policy.name, "chunk": 1, **policy.given})
    # One model with a policy stands beside its full cache.
    policies = [None, policy] if policy and len(options.models) == 1 else [policy]
    panels = [(name, open_model(name), one) for name, one in product(options.models, policies)]
    prompt = sys.stdin.read() if options.prompt == "-" else options.prompt
    folder = RunFolder.at(options.run_dir, "inspect").path
    inspect_models(panels, prompt, folder, options.device, options.skip_check)
    print_files(folder, (PAGE, WEIGHTS, "summary.json"))
