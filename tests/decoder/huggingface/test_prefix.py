"""A pretrained model reads documents after its own BOS, in `validate` and `fit`."""

import signal

import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from datamodules import Corpus, Tokenizer
from tests.lightning_modules.probes import probe
from tests.questions import write_jsonl
from tests.runs import checkpoint, metrics, relabel_as_format_1, summary

TEXTS = ["the cat saw a dog.", "1234 sat.", "a bird saw the cat, and the cat saw 1234."]


@pytest.fixture
def llama(saved, tokenizer, tmp_path):
    """The flags that score a Llama with a BOS, and its loss in transformers."""
    model = saved(vocab_size=301, bos_token_id=len(tokenizer))
    backend = Tokenizer.from_dict(tokenizer.to_dict()).backend
    backend.add_special_tokens(["<s>"])
    backend.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", len(tokenizer))])
    backend.save(str(tmp_path / "model/tokenizer.json"))
    theirs, nats, count = AutoTokenizer.from_pretrained(tmp_path / "model"), 0.0, 0
    for text in TEXTS:
        ids = torch.tensor([[*theirs(text).input_ids, model.config.eos_token_id]])
        assert ids[0, 0] == model.config.bos_token_id
        nats += model(ids, labels=ids).loss.item() * (ids.numel() - 1)
        count += ids.numel() - 1
    write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in TEXTS])
    write_jsonl(tmp_path / "other.jsonl", [{"text": "the dog."}])
    flags = ["--model.pretrained=model", f"--data.context={count}", "--data.batch_size=1"]
    return [*flags, "--trainer.accelerator=cpu", "--wandb=false", "--sample_tokens=0"], nats / count


def test_validate_gives_the_loss_of_transformers(lightning, llama):
    flags, expected = llama
    lightning("validate", *flags, "--data.validation=texts.jsonl", "--run_dir=run")
    print(summary("run")["val_loss"], expected)
    assert summary("run")["val_loss"] == pytest.approx(expected, rel=1e-5)


def test_fit_starts_at_that_loss_and_continues_a_run_that_opened_with_the_end_of_text(
    lightning, llama, monkeypatch
):
    flags, expected = llama
    flags = ["fit", *flags, "--data.source=texts.jsonl", "--data.validation=other.jsonl"]
    flags += ["--trainer.max_steps=3", "--trainer.log_every_n_steps=1"]
    lightning(*flags, "--run_dir=new")
    assert metrics("new")[0]["train_loss"] == pytest.approx(expected, rel=1e-5)

    with monkeypatch.context() as as_released:
        as_released.setattr(Corpus, "_prefix", ())
        lightning(*flags, "--run_dir=old", probe("Signal", batch=1), status=128 + signal.SIGTERM)
    assert metrics("old")[0]["train_loss"] != pytest.approx(expected, rel=1e-4)
    relabel_as_format_1("old", data=checkpoint("old")["attnlab"]["record"]["inputs"]["tokens"])
    assert "model's own prefix" in lightning(*flags, "--run_dir=old", probe("Signal", batch=1)).err
    assert summary("old")["steps"] == 3
