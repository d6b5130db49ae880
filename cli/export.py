"""`export`."""

import signal
import sys

from cli.parsing import CommandParser
from cli.printing import print_caveats
from cli.process import is_the_command


def export_command(arguments: list[str]) -> None:
    parser = CommandParser("export", "Write a model as a Hugging Face folder.")
    parser.add_argument("model", metavar="MODEL", help="A run folder, checkpoint, Hugging Face id or folder.")
    parser.add_argument("--out", required=True, metavar="DIR", help="A new or empty folder.")
    parser.add_dtype("The type of the weights. By default float32.", "float32")
    parser.add_plugin_switches()
    options = parser.parse(arguments)

    from lightning_modules.inference.export import export_model

    if is_the_command():  # An exit, unlike the signal's default, removes the unfinished folder.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    config = export_model(options.model, options.out, options.skip_check, options.dtype)
    print_caveats(config["attnlab"]["caveats"])
    custom = "auto_map" in config
    kind = "a model that needs attnlab installed" if custom else f"a native {config['architectures'][0]}"
    trust = ", trust_remote_code=True" if custom else ""
    print(f"Wrote {kind}. Load it with:\n  AutoModelForCausalLM.from_pretrained({options.out!r}{trust})")
