"""The plugin interface: an attention defines its queries and what it caches, and attnlab does the rest."""

from attention import policies as policies
from attention import variants as variants
from attention.base import Attention
from attention.cache import Cache, Memory
from attention.cache.eviction import Eviction, Seen
from attention.context import Context
from attention.convolution import ShortConv
from attention.errors import ConfigError, PluginError, require
from attention.kernels import Kernel, Mask, ScoreMod, register_kernel
from attention.norm import RMSNorm
from attention.plugins.loading import load_plugin
from attention.plugins.origin import Origin, origin_of
from attention.plugins.policies import register_policy
from attention.plugins.recipe import Recipe
from attention.plugins.registry import available, register, resolve
from attention.precision import at_least_fp32
from attention.rebuilding import decode_in_blocks
from attention.recurrent import Recurrent
from attention.rotary import Rotary, Yarn
from attention.scan import Scan
from attention.sparse.selection import Selection
from attention.spec import LayerSpec
from attention.teacher import Teacher
from attention.tokens import Tokens

__all__ = [
    "Attention",
    "Cache",
    "ConfigError",
    "Context",
    "Eviction",
    "Kernel",
    "LayerSpec",
    "Mask",
    "Memory",
    "Origin",
    "PluginError",
    "RMSNorm",
    "Recipe",
    "Recurrent",
    "Rotary",
    "Scan",
    "ScoreMod",
    "Seen",
    "Selection",
    "ShortConv",
    "Teacher",
    "Tokens",
    "Yarn",
    "at_least_fp32",
    "available",
    "decode_in_blocks",
    "load_plugin",
    "origin_of",
    "register",
    "register_kernel",
    "register_policy",
    "require",
    "resolve",
]
