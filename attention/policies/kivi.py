"""KIVI (Liu et al., arXiv 2402.02750)."""

from attention.cache.quantization import Quantization
from attention.plugins.policies import register_policy


@register_policy("kivi")
class Kivi(Quantization):
    """Evicts nothing. Keys are rounded by channel and values by token, and the newest stay exact."""
