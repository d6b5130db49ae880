"""Cache policies: what a trained model's KV cache keeps, and in what form. Importing one registers it."""

from attention.policies import h2o, key_diff, key_norm, kivi, random, snapkv, streaming, tova

__all__ = ["h2o", "key_diff", "key_norm", "kivi", "random", "snapkv", "streaming", "tova"]
