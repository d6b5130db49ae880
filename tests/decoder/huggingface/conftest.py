import json
from dataclasses import asdict

import pytest
import torch
import transformers

from attention import origin_of
from datamodules import Tokenizer
from lightning_modules.checkpoints.format import KEY
from tests.models import randomize
from tests.runs import stories

SIZES = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": 0,
}


@pytest.fixture(scope="session")
def tokenizer():
    return Tokenizer.train([stories(20, seed=0), "1234 " * 50], 300)


@pytest.fixture
def saved(tmp_path, tokenizer):
    """Has transformers write a tiny random model to `tmp_path / "model"`, and returns the model."""

    def save(family="llama", shard="1GB", **options):
        config = transformers.AutoConfig.for_model(family, **SIZES | options)
        model = randomize(transformers.AutoModelForCausalLM.from_config(config)).eval()
        model.save_pretrained(tmp_path / "model", max_shard_size=shard)
        tokenizer.backend.save(str(tmp_path / "model/tokenizer.json"))
        return model

    return save


@pytest.fixture
def edit(tmp_path):
    """Changes a JSON file of the saved model."""

    def change(filename="config.json", without=(), **settings):
        path = tmp_path / "model" / filename
        content = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps({k: v for k, v in content.items() if k not in without} | settings))

    return change


@pytest.fixture
def checkpoint_of(tmp_path, tokenizer):
    """Stores a decoder in the first format, which asks for the least."""

    def store(decoder, tokenizer=tokenizer):
        origin = origin_of(decoder.architecture.attention.name)
        stored = {
            "format": 1,
            "architecture": decoder.architecture.to_dict(),
            "plugin": origin and asdict(origin),
            "tokenizer": tokenizer.to_dict(),
            "config": {},
            "context": 64,
            "document_mask": False,
        }
        torch.save(
            {KEY: stored, "state_dict": decoder.state_dict(prefix="decoder.")}, tmp_path / "model.ckpt"
        )
        return tmp_path / "model.ckpt"

    return store
