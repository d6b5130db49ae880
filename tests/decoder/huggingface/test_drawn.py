"""Untidy models of the ten families, through import, each exact conversion and export."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

from lightning_modules.inference.export import export_model
from lightning_modules.models import open_model
from tests.decoder.conversion.test_closed_forms import assert_exact
from tests.decoder.huggingface.test_families import assert_same_logits
from tests.untidy import save_model


def exact_targets(teacher):
    """Those that the manual calls exact for this teacher."""
    shape, layers = teacher.architecture.shape, teacher.architecture.resolved().attention.pattern
    given = layers[0].to_dict()
    groups, size = given["kv_heads"], shape.head_size
    targets = [{"name": "mha"}, {"name": "gqa", "kv_heads": min(2 * groups, shape.heads)}]
    targets += [{"name": "low_rank", "rank": rank} for rank in (2 * groups * size, shape.width)]
    if not (given["qkv_bias"] or given["softcap"] or given["norm_across_heads"]):
        targets.append({"name": "lrkv", "rank": size})
        if groups == 1 and not given["qk_norm"] and len(layers) == 1:
            rotated = int(size * given["rope_fraction"])
            targets.append({"name": "mla", "kv_rank": 2 * size - rotated, "rope_dim": rotated})
    return targets


@pytest.mark.parametrize("seed", range(40))
def test_import_conversion_and_export_keep_the_model(tmp_path, seed):
    reference = save_model(folder := tmp_path / "model", seed)
    assert_same_logits(folder, reference)
    stored = open_model(folder)
    for target in exact_targets(stored.load()):
        assert_exact(stored.load(), target)

    export_model(folder, out := tmp_path / "out", dtype="stored")
    exported = transformers.AutoModelForCausalLM.from_pretrained(
        out, dtype=torch.float32, attn_implementation="eager"
    )
    assert_same_logits(folder, exported)
    assert_close(exported.state_dict(), reference.state_dict(), atol=0, rtol=0)
    types = [{t.dtype for t in load_file(one / "model.safetensors").values()} for one in (folder, out)]
    assert types[0] == types[1]
    assert "auto_map" not in json.loads((out / "config.json").read_text())
