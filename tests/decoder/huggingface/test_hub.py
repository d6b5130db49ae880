"""Hub ids, against a stand-in for the hub's client."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.errors import GatedRepoError
from torch.testing import assert_close

from attention import ConfigError
from lightning_modules.models import open_model
from tests.models import random_ids

COMMIT = "a" * 40


def refusal(status, kind=OSError):
    error = kind.__new__(kind)
    error.response = SimpleNamespace(status_code=status)
    return error


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves `tmp_path / "model"` as owner/model into an empty cache, or raises its `error`."""
    state = SimpleNamespace(error=None, downloads=[])
    cached = tmp_path / "cache/models--owner--model"
    for part in ("refs", f"snapshots/{COMMIT}"):
        (cached / part).mkdir(parents=True)
    (cached / "refs/main").write_text(COMMIT)

    def ask(url):
        if state.error is not None:
            raise state.error
        if not (tmp_path / "model" / url.rpartition("/")[2]).exists():
            raise refusal(404)

    def download(name, filename, revision):
        state.downloads.append(filename)
        return shutil.copy(tmp_path / "model" / filename, cached / "snapshots" / COMMIT)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", ask)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    return state


@pytest.mark.parametrize("shard", ["1GB", "20KB"])
def test_weights_come_late_and_the_cache_needs_no_network(hub, saved, edit, shard):
    reference, ids = saved(shard=shard), random_ids(1, 5)
    edit("tokenizer_config.json", eos_token="<|endoftext|>")
    stored = open_model("owner/model")
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    stored.weights()
    hub.error = ConnectionError("unplugged")
    assert_close(open_model("owner/model").load()(ids), reference(ids).logits)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (refusal(403, GatedRepoError), "is gated"),
        (refusal(401), "Check the spelling"),
        (refusal(404), "neither a local path nor a hub model"),
        (ConnectionError("unplugged"), "cannot be reached: unplugged"),
    ],
)
def test_a_failure_names_its_cause(hub, error, cause):
    hub.error = error
    with pytest.raises(ConfigError, match=cause):
        open_model("owner/model")


def test_an_unsupported_model_costs_only_its_config(hub, saved, edit):
    saved()
    edit(model_type="falcon")
    with pytest.raises(ConfigError, match="falcon"):
        open_model("owner/model")
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize("path", ["cache/typo", "typo", "./a/b", "a/b/c", "a/last.ckpt"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, path):
    with pytest.raises(ConfigError, match="There is no checkpoint or run folder"):
        open_model(path)
