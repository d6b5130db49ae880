"""The built-in recurrent layers. All but MesaNet are a choice of the terms of `attention.Recurrent`."""

from attention.variants.recurrent import (
    deltanet,
    deltaproduct,
    gated_deltanet2,
    gla,
    kda,
    linear,
    mamba2,
    mesanet,
    rwkv7,
)

__all__ = [
    "deltanet",
    "deltaproduct",
    "gated_deltanet2",
    "gla",
    "kda",
    "linear",
    "mamba2",
    "mesanet",
    "rwkv7",
]
