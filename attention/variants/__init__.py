"""The built-in attentions. Importing a module registers its mechanism."""

from attention.variants import differential, eg_mla, gated, gqa, gta, lrkv, mla, tpa

__all__ = ["differential", "eg_mla", "gated", "gqa", "gta", "lrkv", "mla", "tpa"]
