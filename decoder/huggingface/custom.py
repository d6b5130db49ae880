"""Exports any network as a model with custom code, which transformers loads where attnlab is installed."""

import hashlib
import warnings
from dataclasses import asdict
from importlib import resources
from pathlib import Path

from attention import Origin, origin_of
from attention.plugins.origin import SINGLE_FILE, encode_source, single_file
from decoder.huggingface.weights import ExportFiles, Naming
from decoder.network import Decoder

PLUGIN_FILE = SINGLE_FILE

_MODELING = '''"""Written by `lightning export`. The network itself comes from the installed attnlab."""

from .configuration_attnlab import AttnlabConfig, modeling
{loading}

class AttnlabForCausalLM(modeling.DecoderForCausalLM):
    config_class = AttnlabConfig
{members}'''

_LOAD_FILE = f"""
with modeling.own_plugins() as PLUGINS:
    from .{Path(PLUGIN_FILE).stem} import __name__ as _
"""


def custom_form(decoder: Decoder) -> ExportFiles:
    architecture = decoder.architecture
    code: dict[str, bytes] = {}
    origin, loading, members = origin_of(architecture.attention.name), "", ""
    if origin is not None and origin.files:
        # One file, since transformers copies only those that lie beside the model's and are imported by it.
        code[PLUGIN_FILE] = encode_source(single_file(architecture.attention.name))
        origin, loading, members = (
            Origin(PLUGIN_FILE, None, origin.digest),
            _LOAD_FILE,
            "    plugins = PLUGINS\n",
        )
    elif origin is not None and origin.package is None:
        loading = f"\nmodeling.load_plugin({origin.source!r})\n"
        module = origin.source.rpartition(".")[0]
        warnings.warn(f"The export loads only where Python can import the module {module}.", stacklevel=2)
    code["modeling_attnlab.py"] = _MODELING.format(loading=loading, members=members).encode()
    # transformers reuses the model class that it last loaded for an identical configuration file in a folder
    # of the same name. Without the digest, runs/b/export would silently run the plugin of runs/a/export.
    digest = f"\n\n# Goes with the code {hashlib.sha256(b''.join(code.values())).hexdigest()[:16]}.\n"
    bootstrap = (resources.files(__package__) / "bootstrap.py").read_bytes()
    code["configuration_attnlab.py"] = bootstrap + digest.encode()
    config = {
        "model_type": "attnlab",
        "architectures": ["AttnlabForCausalLM"],
        "auto_map": {
            "AutoConfig": "configuration_attnlab.AttnlabConfig",
            "AutoModelForCausalLM": "modeling_attnlab.AttnlabForCausalLM",
        },
        # Tools look for these three in every config.
        "vocab_size": architecture.vocab_size,
        "hidden_size": architecture.shape.width,
        "num_hidden_layers": architecture.shape.layers,
        "attnlab": {
            "architecture": architecture.to_dict(),
            "seed": decoder.seed,
            "plugin": origin and asdict(origin),
        },
    }
    return ExportFiles(config, Naming(None, architecture).stored(decoder.state_dict()), code)
