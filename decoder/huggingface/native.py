"""Exports a network as a model of a known family, which transformers loads without attnlab."""

from collections.abc import Mapping
from copy import deepcopy

import torch
from torch import Tensor

from attention import Attention, Context, Kernel, Mask, Tokens, origin_of
from attention.kernels import BACKENDS
from decoder.architecture import Architecture
from decoder.huggingface.config import family_of, read_config
from decoder.huggingface.export_config import write_config
from decoder.huggingface.families import FAMILIES, Config, text_config
from decoder.huggingface.weights import ExportFiles, Naming
from decoder.network import Decoder

TEST_TOKENS = 32
TOLERANCE = 1e-5
stored_name = FAMILIES["llama"].stored_name


def native_form(
    decoder: Decoder, source: Config | None = None, stored: Mapping[str, Tensor] = {}
) -> ExportFiles | None:
    """Convert a decoder on the CPU. None if no model of a known family equals it.

    Args:
        source: The config.json of the model that it was fine-tuned from.
        stored: The weights that it was loaded from, before they were cast to its type.
    """
    return _as_llama(decoder) or _as_source(decoder, text_config(source or {}), stored)


def _as_source(decoder: Decoder, config: Config, stored: Mapping[str, Tensor]) -> ExportFiles | None:
    architecture = decoder.architecture
    if config.get("model_type") not in FAMILIES or origin_of(architecture.attention.name):
        return None
    if read_config(config, "the export").resolved() != architecture.resolved():
        return None
    family = family_of(config)
    own = {key: value for key, value in config.items() if key not in ("torch_dtype", "attnlab")}
    # Gemma stores each gain minus one, whose low bits the decoder's gain has no room for.
    gains = {name: stored[name] for name in stored if name.endswith("norm.weight")}
    weights = Naming(family, architecture).stored(decoder.state_dict() | gains)
    weights = {name: t.to(decoder.head_weight.dtype) for name, t in weights.items()}
    return ExportFiles(own | {"architectures": [family.model_class]}, weights)


@torch.no_grad()
def _as_llama(decoder: Decoder) -> ExportFiles | None:
    """As Llama, Mistral, Qwen2 or Qwen3."""
    architecture = decoder.architecture
    layers = [layer for block in decoder.blocks if (layer := block.attention.llama_weights()) is not None]
    # Copies of shared weights would give the same logits, but be another model to count or to train.
    if len(layers) < len(decoder.blocks) or len(architecture.groups) < len(decoder.blocks):
        return None
    kv_heads = len(layers[0]["k_proj.weight"]) // architecture.shape.head_size
    config = write_config(architecture, kv_heads, "q_proj.bias" in layers[0], "q_norm.weight" in layers[0])
    if config is None:
        return None

    llama = read_config(config, "the export")
    weights = {
        stored_name(name): tensor
        for name, tensor in decoder.state_dict().items()
        if ".attention." not in name
    }
    for index, (block, layer) in enumerate(zip(decoder.blocks, layers, strict=True)):
        if not _same_outputs(block.attention, layer, llama, index):
            return None
        weights |= {f"model.layers.{index}.self_attn.{name}": tensor for name, tensor in layer.items()}
    return ExportFiles(config, weights)


def _same_outputs(attention: Attention, weights: dict[str, Tensor], llama: Architecture, layer: int) -> bool:
    """Test `llama_weights`, since a subclass inherits it even if it changes `scale` or a submodule."""
    with torch.device("meta"):
        llama_layer = llama.attention.build(llama.spec(layer))
    wanted = llama_layer.llama_weights() or {}
    if {name: t.shape for name, t in wanted.items()} != {name: t.shape for name, t in weights.items()}:
        return False
    own = {name: weights[stored_name(name)].float() for name in llama_layer.state_dict()}
    llama_layer.load_state_dict(own, assign=True)

    generator = torch.Generator().manual_seed(0)
    # Rows of growing size: small weights attend almost evenly, which would hide a change to the logits.
    sizes = torch.tensor([1.0, 4.0, 16.0])[:, None, None]
    x = sizes * torch.randn(len(sizes), TEST_TOKENS, llama.shape.width, generator=generator)
    ids = torch.randint(llama.vocab_size, x.shape[:2], generator=generator)
    tokens = Tokens(ids, torch.arange(TEST_TOKENS).pow(3).expand_as(ids), llama.rotary)
    context = Context(tokens, tokens, Kernel(BACKENDS["sdpa"], Mask()))
    if attention.out.weight.dtype != torch.float32:
        attention = deepcopy(attention).float()
    expected, found = attention(x, context)[0], llama_layer(x, context)[0]
    return bool(((found - expected).norm(dim=(1, 2)) <= TOLERANCE * expected.norm(dim=(1, 2))).all())
