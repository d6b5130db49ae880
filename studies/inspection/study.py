"""Runs the models on the prompt, and writes the page and its numbers."""

import math
from base64 import b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import Environment
from torch import Tensor

from attention import require
from attention.plugins.policies import Policy
from datamodules.io.atomic import write_text
from decoder.check.gate import DECODING, ONE_PASS
from decoder.check.policies import require_policies
from decoder.description import skeleton
from lightning_modules.experiment.publishing import publishing
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.inference.completion import encode_prompt
from lightning_modules.models import StoredModel
from studies.inspection.weights import attention_over

PAGE, WEIGHTS = "attention.html", "weights.npz"
TEMPLATE = Path(__file__).with_name("page.html")
MOST_PANELS, MOST_TOKENS, MOST_CHARACTERS = 2, 512, 20_000
# For each model. They take 2.7 bytes each in the page.
MOST_WEIGHTS = 2**24


def inspect_models(
    panels: Sequence[tuple[str, StoredModel, Policy | None]],
    prompt: str,
    folder: Path,
    device: str = "cpu",
    skip_check: bool = False,
) -> dict[str, Any]:
    """Each panel is a name, a model and its cache policy. Returns the summary."""
    require(len(panels) <= MOST_PANELS, f"The page has room for {MOST_PANELS} models or policies.")
    require(0 < len(prompt) <= MOST_CHARACTERS, f"`prompt` takes 1 to {MOST_CHARACTERS:,} characters.")
    (run := RunFolder(folder)).require_unused_or("panels")
    prompts = [_encoded(name, model, prompt) for name, model, _ in panels]
    shown, facts = [], []
    arrays: dict[str, Any] = {}
    for number, ((name, model, policy), ids) in enumerate(zip(panels, prompts, strict=True)):
        caveats = model.check(ONE_PASS + DECODING * bool(policy), skip_check)
        require_policies(model.architecture, [policy] if policy else [], skip_check)
        decoder = model.load(device, dtype="float32")
        decoder.cache_policy = policy
        weights, recipe = attention_over(decoder, ids), model.architecture.attention
        about: dict[str, Any] = {"model": name, "kv_cache": policy and policy.label, "caveats": caveats}
        about |= {"tokens": [model.tokenizer.backend.decode([one], skip_special_tokens=False) for one in ids]}
        facts.append(about | {"ids": ids})
        layers = [_layer(recipe.at(n).name, weights.get(n)) for n in range(len(decoder.blocks))]
        shown.append(about | {"layers": layers})
        arrays |= {f"model_{number}/layer_{n}": t.nan_to_num(0.0).numpy() for n, t in weights.items()}
    template = Environment(autoescape=True).from_string(TEMPLATE.read_text(encoding="utf-8"))
    with run.lock(), publishing(folder) as draft:
        write_text(draft.path / PAGE, template.render(panels=shown))
        np.savez_compressed(draft.path / WEIGHTS, **arrays)
        return draft.run.write_summary({"panels": facts}, torch.device(device))


def _encoded(name: str, model: StoredModel, prompt: str) -> list[int]:
    ids, layers = encode_prompt(model.tokenizer, prompt), skeleton(model.architecture).softmax_layers
    require(layers, f"{name} has only recurrent layers, which have no attention weights.")
    most = min(
        math.isqrt(2 * MOST_WEIGHTS // (len(layers) * model.architecture.shape.heads)) - 1, MOST_TOKENS
    )
    require(
        len(ids) <= most, f"The prompt has {len(ids):,} tokens, and the page shows up to {most} of {name}."
    )
    model.require_embedded(torch.tensor(ids))
    return ids


def _layer(attention: str, weights: Tensor | None) -> Mapping[str, Any]:
    """Each head's lower triangle, row by row, in fp16."""
    if weights is None:
        return {"attention": attention, "heads": 0}
    rows, columns = torch.tril_indices(*weights.shape[1:])
    packed = weights[:, rows, columns].numpy().astype("<f2").tobytes()
    return {"attention": attention, "heads": len(weights), "weights": b64encode(packed).decode()}
