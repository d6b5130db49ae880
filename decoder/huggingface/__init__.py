"""Reads and writes Hugging Face models."""

from decoder.huggingface.config import context_of, read_config
from decoder.huggingface.custom import PLUGIN_FILE, custom_form
from decoder.huggingface.native import native_form
from decoder.huggingface.repository import Repository, is_hub_id
from decoder.huggingface.weights import open_weights, write_weights

FORMAT = 2
"""The version of the `attnlab` entry in an export's config.json."""

__all__ = [
    "FORMAT",
    "PLUGIN_FILE",
    "Repository",
    "context_of",
    "custom_form",
    "is_hub_id",
    "native_form",
    "open_weights",
    "read_config",
    "write_weights",
]
