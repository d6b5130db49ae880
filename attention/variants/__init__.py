"""The built-in attentions. Importing a module registers its mechanism."""

from attention.variants import eg_mla, gqa, lrkv, mla

__all__ = ["eg_mla", "gqa", "lrkv", "mla"]
