"""Hugging Face folders, in and out. Only `modeling`, which exports load, imports transformers."""

from decoder.huggingface.config import context_of, read_config
from decoder.huggingface.repository import Repository, is_hub_id
from decoder.huggingface.weights import open_weights

FORMAT = 1
PLUGIN_FILE = "attention_plugin.py"

__all__ = ["FORMAT", "PLUGIN_FILE", "Repository", "context_of", "is_hub_id", "open_weights", "read_config"]
