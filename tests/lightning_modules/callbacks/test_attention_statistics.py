import math

import pytest
import torch

from attention.operations import softmax as operation
from lightning_modules import load_model
from lightning_modules.experiment import Experiment
from tests.runs import metrics


def test_entropy_and_largest_logit_are_those_of_the_weights(tiny, trained, monkeypatch):
    run = trained()
    data = Experiment(tiny).datamodule
    data.setup("validate")
    batch, seen, softmax = next(iter(data.val_dataloader())), [], operation.softmax
    decoder, _ = load_model(run, kernel="eager")
    monkeypatch.setattr(operation, "softmax", lambda logits, _: seen.append(logits) or softmax(logits))
    with torch.no_grad():
        decoder(batch["inputs"][:1], batch["positions"][:1])
    logged = metrics(run)[-1]
    assert len(seen) == 2
    for layer, logits in enumerate(seen):
        entropy = float(torch.distributions.Categorical(logits=logits).entropy().mean())
        assert 0 < entropy < math.log(16)
        assert logged[f"attention_entropy/layer_{layer}"] == pytest.approx(entropy, rel=1e-4)
        assert logged[f"attention_max_logit/layer_{layer}"] == pytest.approx(float(logits.max()), rel=1e-4)
