"""The KV cache: it stores whatever `Attention.memory` returns for each token, or a recurrent state."""

from attention.cache.cache import Cache
from attention.cache.ring import Memory, Step, length_of
from attention.cache.store import Slot, Store

__all__ = ["Cache", "Memory", "Slot", "Step", "Store", "length_of"]
