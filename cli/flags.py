"""The library names a setting in backticks, as Python and config files spell it. Here it becomes a flag."""

import re

# Outside the sections `model`, `data` and `trainer`.
SETTINGS = (
    *("checkpoint_every", "ckpt_path", "micro_batch_size", "plugin", "qa", "qa_limit", "run_dir"),
    *("device", "jobs", "out", "sample_prompts", "sample_tokens", "seed_everything", "skip_check"),
    "allow_changed_code",
    # Those of `generate`, `bench`, `diversity` and `pathways`.
    *("max_new_tokens", "temperature", "top_k", "top_p", "contexts", "decode_batch", "repeats"),
    *("tokens", "accelerator", "batch_size", "data", "devices", "folds", "limit", "min_class", "min_group"),
    *("penalties", "reweighting_epochs", "seed"),
    *("tasks", "context", "text", "shots", "include_path", "batch_tokens"),  # Those of `evaluate`.
)
_NAMED = re.compile(rf"`((?:(?:model|data|trainer)\.[\w.]+|{'|'.join(SETTINGS)})(?:=[^`]*)?)`")


def with_flags(message: str) -> str:
    """Turns "Raise `data.context`." into "Raise --data.context."."""
    return _NAMED.sub(r"--\1", message)
