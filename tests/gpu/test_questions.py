"""Training on questions and answering them: padded batches, shared prefixes, and ever new shapes."""

import pytest

from tests.questions import facts, predictions, write_jsonl
from tests.runs import summary

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("attention", ["mha", "mla"])
def test_a_model_learns_answers_in_bf16_and_gives_them_as_the_cpu_does(lightning, device, attention):
    source = write_jsonl("facts.jsonl", facts(20))
    flags = ["--config=qa/questions", f"--data.source={source}", "--trainer.devices=1", "--wandb=false"]
    bf16 = [f"--trainer.accelerator={device}", "--trainer.precision=bf16-mixed"]
    model = [f"--model.attention={attention}", "--model.shape.layers=1", "--model.shape.width=64"]
    lightning("fit", *flags, *bf16, *model, "--data.batch_size=8", "--trainer.max_steps=80", "--run_dir=run")

    asking = ["test", *flags, "--model.pretrained=run", "--data.batch_size=7"]
    lightning(*asking, *bf16, "--run_dir=found")
    lightning(*asking, "--trainer.accelerator=cpu", "--trainer.precision=32-true", "--run_dir=expected")
    assert sum(row["em"] for row in predictions("found")) > 0.8 * 20
    assert summary("found")["answer_ppl"] == pytest.approx(summary("expected")["answer_ppl"], rel=0.05)
    # An answer that it has not learned is a guess, which rounding can change.
    for found, expected in zip(predictions("found"), predictions("expected"), strict=True):
        assert not expected["em"] or found["prediction"] == expected["prediction"]
