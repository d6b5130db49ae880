"""`check` passes every built-in and sound plugins, and each of its checks rejects a broken one."""

import json
import subprocess
import sys
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn

import studies
from attention import ConfigError, available
from attention.plugins import registry
from decoder import Shape
from decoder.check import Conditions
from decoder.check.checks import CHECKS
from tests.decoder.check import specimens, specimens_in_time, specimens_sparse
from tests.decoder.check.specimens import Latent, plugin
from tests.models import every_mechanism, shares_a_cache

BROKEN = specimens.BROKEN | specimens_in_time.BROKEN | specimens_sparse.BROKEN
SOUND = specimens.SOUND | specimens_in_time.SOUND | specimens_sparse.SOUND
SMALL = Shape(layers=1, width=32, heads=4, ffn_width=8)
check_attention = partial(studies.check_attention, conditions=Conditions(48))


def failed(report):
    return {failure.name for failure in report.failures}


@pytest.mark.slow
@every_mechanism
def test_every_built_in_passes(variant):
    arguments = {key: value for key, value in variant.items() if key != "name"}
    report = check_attention(variant["name"], Shape(layers=2, width=48, heads=6, ffn_width=8), **arguments)
    report.raise_for_failures()
    assert (report.precision, report.tolerance) == ("float64", 1e-9)
    recurrent = not shares_a_cache(variant)
    # A norm on each head magnifies the rounding where a query and the few keys so far are near orthogonal.
    errors = [result.error or 0 for result in report.results if result.name != "precision" or not recurrent]
    assert max(errors) < (1e-10 if recurrent else 1e-12)
    assert report.facts.shift_sensitivity < 1e-12 or "top_k" in variant  # It counts from the start.
    plain = shares_a_cache(variant)
    assert (report.facts.sharing_obstacle is None, report.facts.state_values == 0) == (plain, plain)


@pytest.mark.parametrize(("variant", "precision"), SOUND.values(), ids=list(SOUND))
def test_a_sound_plugin_passes(variant, precision):
    report = check_attention(variant, SMALL)
    report.raise_for_failures()
    assert (report.precision, report.tolerance) == (precision, 1e-9 if precision == "float64" else 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "checks", "words"), BROKEN.values(), ids=list(BROKEN))
def test_a_broken_plugin_fails_the_checks_for_its_fault_and_no_others(variant, checks, words):
    report = check_attention(variant, SMALL)
    assert failed(report) == checks
    assert not report.passed
    with pytest.raises(AssertionError) as raised:
        report.raise_for_failures()
    assert words in str(raised.value)


def test_each_check_has_a_broken_plugin():
    assert set().union(*(checks for _, checks, _ in BROKEN.values())) == {check.name for check in CHECKS}


def test_an_uninitialised_vector_is_named_whatever_its_memory_held():
    unused = plugin(gain=1.0, extend=lambda self: setattr(self, "extra", nn.Parameter(torch.empty(8))))
    assert "seeding: Never initialised: extra." in check_attention(unused, SMALL).explain_failures()


def test_facts_are_reported_and_fail_nothing():
    def query(self, x, tokens):
        return Latent.query(self, x, tokens) / (1 + tokens.positions[..., None, None])

    report = check_attention(plugin(query=query), SMALL, rank=5)
    assert report.passed
    assert report.facts.cached_values == 5
    assert report.facts.shift_sensitivity > 0.01
    assert "still builds down.weight" in report.facts.sharing_obstacle


def test_it_leaves_no_trace_and_works_in_inference_mode():
    names, state = available(), torch.get_rng_state()
    with torch.inference_mode():
        assert check_attention(type("MHA", (Latent,), {}), SMALL).facts.cached_values == 6
    assert available() == names
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_refused_argument_is_the_callers_mistake():
    with pytest.raises(ConfigError, match="rank` must be positive"):
        check_attention("tpa", rank=0)


@pytest.mark.slow
def test_the_python_entry_imports_no_lightning(pytestconfig):
    code = "import sys; from studies import check_attention; print('lightning' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=pytestconfig.rootpath).strip() == b"False"
    )


FILE = """
from attention import register
from attention.variants.gqa import MultiHeadAttention

@register("sound")
class Sound(MultiHeadAttention):
    def query(self, x, tokens):
        print("debugging")
        return super().query(x, tokens)

@register("faulty")
class Faulty(MultiHeadAttention):
    def decode(self, query, memory, tokens, kernel):
        return memory["keys"]
"""


@pytest.mark.slow
def test_the_command_checks_each_attention_of_a_file(lightning, tmp_path):
    (tmp_path / "mine.py").write_text(FILE)
    with patch.dict(registry._registered):
        text = lightning("check", "mine.py", "--model.shape.layers=1", "--model.shape.heads=2", status=1).out
    assert "sound passed." in text
    assert "faulty FAILED: decode, steps" in text
    assert 'mine.py", line 14, in decode' in text
    assert text.count("Traceback") == 1
    assert "steps: The same exception as in `decode`." in text
    assert "debugging" not in text
    assert "module.py" not in text


def test_the_command_fails_a_file_that_cannot_be_imported(lightning, tmp_path):
    (tmp_path / "mine.py").write_text("1 / 0")
    assert "ZeroDivisionError" in lightning("check", "mine.py", status=1).err


@pytest.mark.slow
def test_the_command_takes_arguments_and_a_shape(lightning):
    flags = ["--model.attention.rank", "3", "--model.attention.qk_norm=false", "--model.shape.heads=2"]
    found = json.loads(lightning("check", "LRKV", *flags, "--model.shape.layers=1", "--json").out)
    (report,) = found["reports"]
    assert found["passed"]
    assert report["attention"] == {
        "name": "lrkv",
        "rank": 3,
        "rope": "full",
        "qk_norm": False,
        "rope_fraction": 1,
    }
    assert report["facts"]["cached_values"] == 2 * (64 + 2 * 3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["flash"], "Unknown attention"),
        (["missing.py"], "no plugin file"),
        (["lrkv", "--model.attention.ran=3"], "has no argument 'ran'"),
        (
            ["lrkv", "--model.attention.rank=high"],
            "rank is 'high' in the command line, but takes a whole number",
        ),
        (["gta", "--model.attention.rope_dim=3"], "rope_dim must be even"),
        (["mha", "--model.shape.heads=3"], "does not divide"),
        (["mha", "--model.shape.head_dim=7"], "head_dim must be even"),
    ],
)
def test_the_command_explains_a_mistake_in_one_line(lightning, arguments, words):
    (line,) = lightning("check", *arguments, status=2).err.splitlines()
    assert words in line
