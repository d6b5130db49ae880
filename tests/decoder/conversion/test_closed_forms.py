"""A target that can hold its teacher starts with the teacher's logits, and one that cannot beats copying."""

import re
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from attention import Attention, Teacher, load_plugin, resolve
from attention.kernels import BACKENDS
from decoder import Decoder
from decoder.conversion.calibration import Calibration
from decoder.conversion.copying import copy_what_fits
from decoder.conversion.matching import error_of, match, start
from decoder.conversion.target import target_attention
from lightning_modules.models import open_model
from tests.models import random_ids, randomize, tiny_decoder
from tests.pretrained import FAMILIES, save_pretrained
from tests.runs import ROOT


def layers_of(teacher, target):
    """Each layer's new attention, the teacher's, and the examples."""
    architecture = replace(teacher.architecture, attention=target_attention(teacher.architecture, [target]))
    batches = [(random_ids(2, 16, seed), None) for seed in range(4)]
    examples = Calibration(teacher, batches, BACKENDS["eager"], nullcontext).layers()
    ours, theirs = ([block.attention for block in one.blocks] for one in (Decoder(architecture), teacher))
    return list(zip(ours, theirs, examples, strict=True))


@torch.no_grad()
def assert_exact(teacher, target):
    expected = teacher(ids := random_ids(2, 20, seed=9))
    for block, (student, theirs, examples) in zip(teacher.blocks, layers_of(teacher, target), strict=True):
        start(student, theirs, examples)
        block.attention = student
    assert_close(teacher(ids), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("target", [{"name": "low_rank", "rank": 32}, {"name": "mha"}], ids=str)
@pytest.mark.parametrize("case", [case for case in FAMILIES if case != "qwen3_5_text"])
def test_every_family_is_held_exactly(tmp_path, case, target):
    if (case, target["name"]) != ("olmo2", "mha"):
        save_pretrained(tmp_path, case)
    else:  # Its norm spans all key heads.
        save_pretrained(tmp_path, case, num_key_value_heads=4)
    assert_exact(open_model(tmp_path).load(), target)


@pytest.mark.parametrize(
    ("teacher", "target"),
    [
        ("mqa", {"name": "low_rank", "rank": 16}),
        ("mqa", {"name": "low_rank", "rank": 40, "kv_heads": 2}),
        ("gqa", {"name": "lrkv", "rank": 8}),
        ({"name": "gqa", "qk_norm": True}, {"name": "lrkv", "rank": 8}),
        ("mqa", {"name": "lrkv", "rank": 0}),
        ("mqa", {"name": "mla", "kv_rank": 8, "rope_dim": 8}),
        ({"name": "gqa", "rope_fraction": 0.0, "logit_scale": 0.2}, {"name": "mla", "kv_rank": 32}),
        ({"name": "mqa", "rope_fraction": 0.5}, {"name": "mla", "kv_rank": 12, "rope_dim": 4}),
    ],
    ids=str,
)
def test_other_targets_that_can_hold_their_teacher(teacher, target):
    assert_exact(tiny_decoder(teacher), target)


@pytest.mark.parametrize("target", [{"name": "mqa"}, {"name": "mla", "kv_rank": 8, "rope_dim": 8}], ids=str)
@torch.no_grad()
def test_heads_that_differ_only_in_their_basis_merge_exactly(target):
    teacher, generator = tiny_decoder("mha"), torch.Generator().manual_seed(0)
    for block in teacher.blocks:
        keys, values = (
            one.weight.view(4, 8, 32) for one in (block.attention.to_key, block.attention.to_value)
        )
        pairs = torch.randn(4, 4, 1, dtype=torch.cfloat, generator=generator) * torch.complex(
            *keys[0].chunk(2)
        )
        keys.copy_(torch.cat([pairs.real, pairs.imag], dim=1))
        values.copy_(torch.randn(4, 8, 8, generator=generator) @ values[0] / 3)
    assert_exact(teacher, target)


@pytest.mark.parametrize(
    "target",
    [{"name": "mqa"}, {"name": "low_rank", "rank": 12}, {"name": "lrkv"}, {"name": "mla"}, {"name": "gla"}],
    ids=str,
)
def test_each_stage_lowers_a_layers_error(target):
    student, teacher, examples = layers_of(tiny_decoder("mha"), target)[1]
    copy_what_fits(teacher, student)
    copied = error_of(student, examples)
    how = start(student, teacher, examples)
    before, after = match(student, examples, examples, 20, 0.05)
    assert (how, before < copied) == (("copied", False) if target["name"] == "gla" else ("closed form", True))
    assert after == error_of(student, examples) < 0.9 * before


def test_matching_that_does_harm_is_undone():
    student, teacher, examples = layers_of(tiny_decoder("mha"), {"name": "mqa"})[0]
    start(student, teacher, examples)
    before, after = match(student, examples, examples, 3, 100.0)
    assert before == after == error_of(student, examples)


def test_a_plugins_own_names_get_the_teachers_heads():
    teacher = tiny_decoder("gqa").blocks[0].attention
    student = Attention(teacher.spec)
    student.q_proj, student.wk, student.value = (nn.Linear(32, size, bias=False) for size in (32, 32, 8))
    student.gate = nn.Linear(32, 32)
    assert copy_what_fits(teacher, randomize(student)) == [
        "out.weight",
        "q_proj.weight",
        "wk.weight",
        "value.weight",
    ]
    assert_close(student.wk.weight.view(4, 8, 32), teacher.to_key.weight.view(2, 8, 32)[[0, 0, 1, 1]])
    assert_close(student.value.weight, teacher.to_value.weight.view(2, 8, 32).mean(dim=0))


def test_the_closed_form_in_the_docs_is_exact_at_full_rank():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/conversion.md").read_text(), re.DOTALL)
    exec(code, names := {"Teacher": Teacher, "torch": torch})
    load_plugin(str(ROOT / "examples/latent.py"))
    resolve("latent")[1].start_from = names["start_from"]
    assert_exact(tiny_decoder("gqa"), {"name": "latent", "rank": 32})
