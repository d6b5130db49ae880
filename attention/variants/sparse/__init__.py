"""The built-in attentions in which each query selects its keys."""

from attention.variants.sparse import dsa, moba, nsa, quest

__all__ = ["dsa", "moba", "nsa", "quest"]
