"""Exports, loaded by transformers and read back."""

import shutil
import subprocess
import sys
import warnings
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from attention import ConfigError, load_plugin
from attention.plugins import registry
from attention.variants.gqa import GroupedQueryAttention
from decoder import Decoder, LayerGroups
from decoder.huggingface import native_form
from lightning_modules.inference.export import export_model
from lightning_modules.models import open_model
from tests.models import HYBRID, VARIANTS, random_ids, randomize, registered, tiny_architecture

TEXTS = ["the cat saw 1234 cafe\u0301s , and", "my aunt"]
BIASED, NORMED = {"name": "gqa", "qkv_bias": True}, {"name": "mqa", "qk_norm": True}

PLUGIN = """
import torch
from attention import register
from attention.variants.gqa import GroupedQueryAttention


@register("tilted")
class Tilted(GroupedQueryAttention):
    def __init__(self, spec):
        super().__init__(spec)
        self.register_buffer("tilt", torch.linspace(1, {end}, spec.head_dim), persistent=False)

    def query(self, x, tokens):
        return super().query(x, tokens) * self.tilt
"""


def network(variant="mha", **settings):
    return randomize(Decoder(replace(tiny_architecture(variant, **settings), vocab_size=300))).eval()


def greedy(decoder, ids, count):
    for _ in range(count):
        ids = [*ids, int(decoder(torch.tensor([ids]))[0, -1].argmax())]
    return ids[-count:]


@torch.no_grad()
def assert_faithful(folder, decoder, tokenizer, **trust):
    """transformers tokenises, scores and continues a padded batch as the decoder does each text."""
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **trust)
    assert not any(report.values())
    batch = AutoTokenizer.from_pretrained(folder, **trust)(TEXTS, padding=True, return_tensors="pt")
    logits, generated = model(**batch).logits, model.generate(**batch, max_new_tokens=4, eos_token_id=None)
    for row, text in enumerate(TEXTS):
        ids, real = [tokenizer.eos_id, *tokenizer.encode(text)], batch.attention_mask[row].bool()
        assert batch.input_ids[row, real].tolist() == ids
        assert_close(logits[row, real], decoder(torch.tensor([ids]))[0], atol=5e-5, rtol=0)
        assert generated[row, -4:].tolist() == greedy(decoder, ids, 4)

    stored, ids = open_model(folder), random_ids(2, 9)
    assert torch.equal(stored.load()(ids), decoder(ids))
    assert (stored.context, stored.document_mask, stored.tokenizer.prefix_ids) == (64, False, (0,))
    return model


@pytest.mark.parametrize(
    ("variant", "settings", "family"),
    [
        ("mha", {}, "llama"),
        (
            "gqa",
            {"tie_embeddings": False, "rope_theta": 90.0, "rope_factor": 8.0, "rope_context": 32},
            "llama",
        ),
        ("mqa", {"window": 3, "rope_factor": 2.0, "norm_eps": 1e-2}, "mistral"),
        ("mha", {"heads": 3, "head_dim": 6}, "mistral"),
        (BIASED, {"window": [3, None], "head_dim": 12}, "qwen2"),
        (NORMED, {}, "qwen3"),
        ("gqa", {"rope_yarn": True, "rope_factor": 4.0, "rope_context": 16, "rope_theta": 20.0}, "llama"),
    ],
)
def test_a_native_export_needs_no_trust(checkpoint_of, tokenizer, tmp_path, variant, settings, family):
    decoder = network(variant, **settings)
    assert export_model(checkpoint_of(decoder), tmp_path / "out")["model_type"] == family
    assert_faithful(tmp_path / "out", decoder, tokenizer)


CUSTOM = {name: (variant, {"ffn": "gelu"}) for name, variant in VARIANTS.items() if "=" not in name} | {
    "hybrid": (HYBRID, {"layers": 4}),
    "two head counts": (["mqa", "gqa"], {}),
    **{
        key: ({"name": "gqa", key: value}, {})
        for key, value in [("softcap", 1e4), ("sinks", True), ("rope_fraction", 0)]
    },
    "no llama form": ("lrkv", {}),
    "bias and norm": (BIASED | NORMED, {}),
    "two windows": (BIASED, {"window": [2, 4]}),
    "one windowed layer": ("mha", {"window": [2, None]}),
    **{share: ("gqa", {"layer_groups": LayerGroups(2, share)}) for share in ("weights", "cache", "to_key")},
}


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "settings"), CUSTOM.values(), ids=list(CUSTOM))
def test_anything_else_exports_with_custom_code(checkpoint_of, tokenizer, tmp_path, variant, settings):
    decoder = network(variant, **settings)
    assert export_model(checkpoint_of(decoder), tmp_path / "out")["model_type"] == "attnlab"
    assert_faithful(tmp_path / "out", decoder, tokenizer, trust_remote_code=True)
    assert open_model(tmp_path / "out").architecture == decoder.architecture


@torch.no_grad()
def test_custom_code_serves_transformers_usual_calls(checkpoint_of, tmp_path):
    decoder, ids = network("mla", layer_groups=LayerGroups(2)), random_ids(2, 5)
    export_model(checkpoint_of(decoder), tmp_path / "out")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert_close(model(ids, labels=ids).loss, decoder.loss(ids[:, :-1], ids[:, 1:]) / 8)

    options = {"max_new_tokens": 5, "num_beams": 3, "return_dict_in_generate": True}
    cached, plain = model.generate(ids, **options), model.generate(ids, use_cache=False, **options)
    assert torch.equal(cached.sequences, plain.sequences)
    own = decoder.new_cache(10)
    decoder(ids.repeat(3, 1), cache=own)
    assert cached.cache.inner.nbytes == own.nbytes

    with pytest.raises(ConfigError, match="padding_side"):
        model.generate(ids, attention_mask=torch.tensor([[1] * 5, [1, 1, 1, 0, 0]]), max_new_tokens=2)

    model.save_pretrained(tmp_path / "again")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "again", trust_remote_code=True)
    assert torch.equal(again(ids).logits, model(ids).logits)
    halved = AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True, dtype="bfloat16")
    assert_close(halved(ids).logits, decoder(ids).bfloat16(), atol=0.2, rtol=0)


@pytest.mark.parametrize(("scale", "is_native"), [(None, True), (1.01 * 8**-0.5, False)])
def test_inherited_llama_weights_are_tried_out(scale, is_native):
    with registered("scaled", type("Scaled", (GroupedQueryAttention,), {"scale": scale})):
        untrained = Decoder(tiny_architecture("scaled"))
        assert (native_form(untrained) is not None) == is_native


@pytest.fixture
def export_plugin(checkpoint_of, tmp_path):
    """Exports a model whose attention is in a file that is gone afterwards."""

    def export(name, end=3):
        file = tmp_path / f"plugin_{end}.py"
        file.write_text(PLUGIN.format(end=end))
        with patch.dict(registry._registered):
            load_plugin(file)
            decoder = network("tilted")
            export_model(checkpoint_of(decoder), tmp_path / name)
        file.unlink()
        return decoder

    return export


def test_each_export_runs_its_own_copy_of_a_plugin(export_plugin, tokenizer, tmp_path):
    decoders = {name: export_plugin(name, end) for name, end in (("first/out", 3), ("second/out", -2))}
    for name, decoder in decoders.items():
        with pytest.raises(ConfigError, match=rf"Pass `plugin=.*{name}/attention_plugin\.py"):
            open_model(tmp_path / name)
        with patch.dict(registry._registered):
            load_plugin(tmp_path / name / "attention_plugin.py")
            assert_faithful(tmp_path / name, decoder, tokenizer, trust_remote_code=True)


@pytest.mark.parametrize("reference", ["plugin.py", "tilting.layer.Tilted"])
def test_an_export_holds_the_files_that_a_plugin_imports(
    checkpoint_of, tokenizer, tmp_path, monkeypatch, reference
):
    code = PLUGIN.format(end="tilting.settings.END")
    (tmp_path / "own/tilting").mkdir(parents=True)
    (tmp_path / "own/tilting/settings.py").write_text("END = -2  # Größe")
    (tmp_path / "own/plugin.py").write_text("import tilting.settings" + code)
    (tmp_path / "own/tilting/layer.py").write_text(
        "import tilting.settings" + code.replace('@register("tilted")', "")
    )
    monkeypatch.chdir(tmp_path / "own")
    with patch.dict(registry._registered):
        load_plugin(reference)
        decoder = network("tilted")
        export_model(checkpoint_of(decoder), tmp_path / "out")
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(tmp_path / "own")
    for name in [name for name in sys.modules if name.startswith("tilting")]:
        del sys.modules[name]
    with patch.dict(registry._registered), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*has changed")
        assert load_plugin(tmp_path / "out/attention_plugin.py") == ["tilted"]
        model = assert_faithful(tmp_path / "out", decoder, tokenizer, trust_remote_code=True)
    model.save_pretrained(tmp_path / "again")
    again, ids = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "again", trust_remote_code=True),
        random_ids(1, 5),
    )
    assert torch.equal(again(ids).logits, model(ids).logits)


def test_the_command_overwrites_nothing_and_leaves_no_part(lightning, checkpoint_of, tmp_path):
    model = checkpoint_of(network())
    (tmp_path / "out").mkdir()
    assert "native LlamaForCausalLM" in lightning("export", model, "--out", "out").out
    assert "not an empty folder" in lightning("export", model, "--out", "out", status=2).err
    with patch("lightning_modules.inference.export.write_weights", side_effect=OSError("No space left")):
        assert "No space left" in lightning("export", model, "--out", "full", status=1).err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.ckpt", "out"]


FRESH = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer

results = {}
for name, trust in (("native", False), ("custom", True)):
    assert "decoder" not in sys.modules
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust)
    ids = tokenizer("the cat", return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=trust)
    results[name] = ids, model(ids).logits, model.generate(ids, max_new_tokens=3, eos_token_id=None)
torch.save(results, "results.pt")
"""


@pytest.mark.slow
def test_a_fresh_process_loads_each_kind(export_plugin, checkpoint_of, tmp_path):
    decoders = {"custom": export_plugin("custom"), "native": network("gqa")}
    export_model(checkpoint_of(decoders["native"]), tmp_path / "native")
    for name in ("attention", "decoder"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the working folder was imported')")
    subprocess.run([sys.executable, "-c", FRESH], cwd=tmp_path, check=True)
    results = torch.load(tmp_path / "results.pt")
    for name, decoder in decoders.items():
        ids, logits, generated = results[name]
        assert_close(logits, decoder(ids), atol=5e-5, rtol=0)
        assert generated[0, -3:].tolist() == greedy(decoder, ids[0].tolist(), 3)
