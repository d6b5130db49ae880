"""A Llama-style decoder around any attention, in plain torch."""

from decoder.architecture import Architecture, LayerGroups, Shape
from decoder.description import Description, describe
from decoder.generation import Sampling
from decoder.network import Decoder

__all__ = ["Architecture", "Decoder", "Description", "LayerGroups", "Sampling", "Shape", "describe"]
