"""`inspect`'s weights against transformers' and against masked passes, and its page as text."""

import json
import re
from base64 import b64decode
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

from attention.plugins.policies import Policy
from decoder import record
from decoder.check.policies import masked_as_streaming
from studies.inspection.weights import attention_over
from tests.models import random_ids, tiny_decoder
from tests.runs import summary

SMOL = "HuggingFaceTB/SmolLM2-135M"


def panels(folder):
    page = Path(folder, "attention.html").read_text()
    return json.loads(re.search(r'id="data">(.*?)</script>', page, re.DOTALL)[1])


@pytest.mark.slow
def test_smollm2s_weights_are_those_of_transformers(lightning):
    lightning("inspect", SMOL, "--prompt=When Mary and John went to the store, John gave", "--run_dir=out")
    ids, stored = torch.tensor([summary("out")["panels"][0]["ids"]]), np.load("out/weights.npz")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        SMOL, attn_implementation="eager", dtype=torch.float32
    )
    with torch.no_grad():
        expected = torch.cat(model(ids, output_attentions=True).attentions)
    assert_close(
        torch.tensor(np.stack([stored[f"model_0/layer_{n}"] for n in range(30)])), expected, atol=1e-4, rtol=0
    )
    shown = [np.frombuffer(b64decode(layer["weights"]), "<f2") for layer in panels("out")[0]["layers"]]
    rows, columns = np.tril_indices(ids.shape[1])
    np.testing.assert_allclose(shown, expected[:, :, rows, columns].flatten(1), atol=6e-4)


@torch.no_grad()
def test_evicted_keys_are_marked_where_they_stood():
    decoder, ids = tiny_decoder(["gqa", "gla"]), random_ids(1, 20)
    with record(decoder, "weights", [0]) as expected:
        decoder.hidden(ids, mask=masked_as_streaming(range(20), 20, 7), depth=1)
    decoder.cache_policy = Policy.parse("streaming budget=7 chunk=1")
    (found,) = attention_over(decoder, ids[0].tolist()).values()
    assert_close(found.nan_to_num(0.0), expected[0][0])
    assert torch.equal(found.isnan(), expected[0][0] == 0)


@torch.no_grad()
def test_each_head_shows_its_own_keys():
    decoder, ids = tiny_decoder("gqa", layers=1), random_ids(1, 20)
    full = attention_over(decoder, ids[0].tolist())[0]
    decoder.cache_policy = Policy.parse("h2o budget=6 chunk=1")
    found = attention_over(decoder, ids[0].tolist())[0]
    assert not torch.equal(found[0].isnan(), found[2].isnan())
    left = full.where(~found.isnan(), 0)
    assert_close(found.nan_to_num(0.0), left / left.sum(dim=-1, keepdim=True))

    selected = attention_over(tiny_decoder({"name": "dsa", "top_k": 4}), ids[0].tolist())[1]
    assert (~selected.isnan()).sum(dim=-1).tolist() == [[1, 2, 3, *[4] * 17]] * 4


def test_two_models_stand_side_by_side_and_the_prompt_stays_text(lightning, trained):
    prompt, hybrid = (
        "</script><img src=x onerror=alert(1)> {{ 1 }} é",
        trained("--model.attention=[gla, gqa]"),
    )
    lightning("inspect", trained(), hybrid, f"--prompt={prompt}", "--run_dir=out")
    page = Path("out/attention.html").read_text()
    assert (page.count("</script>"), "<img" in page, "http" in page) == (2, False, False)
    assert [[layer["heads"] for layer in one["layers"]] for one in panels("out")] == [[4, 4], [0, 4]]
    assert "</script><img" in "".join(panels("out")[0]["tokens"])


def test_what_does_not_fit_is_refused(lightning, trained):
    run = trained()
    assert "up to 512" in lightning("inspect", run, f"--prompt={'x y ' * 400}", status=2).err
    assert "room for 2" in lightning("inspect", run, run, run, "--prompt=x", status=2).err
    assert (
        "only recurrent" in lightning("inspect", trained("--model.attention=gla"), "--prompt=x", status=2).err
    )
