import pytest

from attention.kernels.xformers.library import library
from tests.attention.kernels import stand_in


@pytest.fixture
def xformers_calls(monkeypatch):
    """Lets the xformers backend run on a CPU, and lists the `(query, key, value, mask)` that it passes."""
    pytest.importorskip("xformers")
    calls = []

    def record(query, key, value, attn_bias, scale):
        calls.append((query, key, value, attn_bias))
        return stand_in.memory_efficient_attention(query, key, value, attn_bias, scale)

    monkeypatch.setattr(library(), "memory_efficient_attention", record)
    return calls
