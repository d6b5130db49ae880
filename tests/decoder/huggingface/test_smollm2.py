"""The real SmolLM2 against transformers. These tests share a file so that each model is loaded once."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from decoder import Edges, knock_out, record
from lightning_modules import load_model
from lightning_modules.models import open_model
from studies.diversity import activation_grams, diversity_of, weight_grams

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(scope="module")
def ours():
    return load_model(NAME)


@pytest.fixture(scope="module")
def theirs():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def test_tokens_and_logits(ours, theirs):
    (decoder, tokenizer), text = ours, "In 1905, a naïve clerk in Bern wrote:\n  E = mc², and so"
    ids = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids
    assert [*tokenizer.prefix_ids, *tokenizer.encode(text)] == ids[0].tolist()
    assert_close(decoder(ids), theirs(ids).logits, atol=2e-4, rtol=0)


@torch.no_grad()
def test_a_knockout_equals_transformers_under_the_same_mask(ours, theirs):
    decoder, tokenizer = ours
    ids = torch.tensor([tokenizer.encode("Q: Who was the director of On the Town?\nA: Gene Kelly")])
    keys = torch.zeros_like(ids, dtype=torch.bool)
    keys[0, [5, 7, 8, 9]] = True
    mask = torch.full((1, 1, ids.shape[1], ids.shape[1]), -torch.inf).triu(1)
    for key in (5, 7, 8, 9):
        mask[0, 0, key + 1 :, key] = -torch.inf
    expected = []
    with ExitStack() as hooks:
        for layer in theirs.model.layers:
            hooks.enter_context(layer.mlp.register_forward_hook(lambda _, __, out: expected.append(out)))
        theirs.model(ids, attention_mask=mask)
    with knock_out(decoder, Edges(keys)), record(decoder, "ffn") as found:
        decoder.hidden(ids)
    errors = [((found[n] - one).norm(dim=-1) / one.norm(dim=-1)).max() for n, one in enumerate(expected)]
    assert len(errors) == 30
    assert max(errors) < 1e-4


def effective_ranks(rows):
    """Uncentered and centered, from the singular values of the heads' normalised, flattened matrices."""
    rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    shares = [np.linalg.svd(part, compute_uv=False) ** 2 for part in (rows, rows - rows.mean(axis=0))]
    return [np.exp(-np.sum(p * np.log(p + 1e-300))) for p in (share / share.sum() for share in shares)]


@torch.no_grad()
def test_head_diversity_equals_a_direct_computation(ours, theirs):
    decoder, tokenizer = ours
    ids = torch.tensor([tokenizer.encode("The heads of one layer may or may not read the same words alike.")])
    weights = theirs.model(ids, output_attentions=True).attentions
    batch = {"inputs": ids, "targets": ids, "positions": torch.arange(ids.shape[1])[None]}
    measured = weight_grams(decoder), activation_grams(decoder, [batch])
    for layer in (0, 14, 29):
        module = theirs.model.layers[layer].self_attn
        queries, keys = (
            t.weight.double().numpy().reshape(-1, 64, 576) for t in (module.q_proj, module.k_proj)
        )
        forms = np.stack([(queries[head].T @ keys[head // 3]).ravel() for head in range(9)])
        # Centered logits are centered logarithms of the weights.
        rows = [weights[layer][0, :, t, : t + 1].double().log().numpy() for t in range(ids.shape[1])]
        logits = np.concatenate([row - row.mean(axis=1, keepdims=True) for row in rows], axis=1)
        for grams, heads in zip(measured, (forms, logits), strict=True):
            found = diversity_of(grams[layer])
            assert [found.uncentered, found.centered] == pytest.approx(effective_ranks(heads), rel=1e-4)


def test_the_instruct_model_chats_as_in_transformers():
    name, messages = f"{NAME}-Instruct", [{"role": "user", "content": "Why?"}]
    ours, theirs = open_model(name).tokenizer, AutoTokenizer.from_pretrained(name)
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ours.encode(ours.chat(messages)) == expected
    assert ours.stop_ids == (theirs.eos_token_id,)
