import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from datamodules import Tokenizer
from studies.evaluation import Evaluation, needle
from studies.evaluation.task import LoadedModel
from tests.processes import Job
from tests.questions import facts, predictions, write_jsonl
from tests.runs import stories, summary

pytestmark = pytest.mark.usefixtures("unrendered")


def samples(folder="out"):
    return [json.loads(line) for line in Path(folder, "samples.jsonl").read_text().splitlines()]


def test_position_gives_the_losses_of_transformers(lightning, llama):
    documents = [stories(6, seed).replace("<|endoftext|>", "") for seed in range(5)]
    write_jsonl("long.jsonl", [{"text": text} for text in ["Too short.", *documents]])
    lightning("evaluate", llama, "--tasks", "position", "--text=long.jsonl", "--context=70", "--run_dir=out")

    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    opening = tokenizer.eos_token_id if tokenizer.bos_token is None else tokenizer.bos_token_id
    tokens = [tokenizer.encode(text, add_special_tokens=False) for text in documents]
    ids = torch.tensor([[opening, *one[n * 70 :][:70]] for one in tokens for n in range(len(one) // 70)])
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(llama)(ids[:, :-1]).logits
    losses = torch.nn.functional.cross_entropy(logits.mT, ids[:, 1:], reduction="none").numpy()
    np.testing.assert_allclose([one["losses"] for one in samples()], losses, atol=1e-4)

    found = summary("out")["results"][str(llama)]["position"]
    assert (found["examples"], found["trained_context"]) == (len(ids), 48)
    assert len(ids) > len(documents)
    assert found["loss_beyond"] == pytest.approx(losses[:, 48:].mean(), abs=1e-5)
    for one in found["bins"]:
        assert one["loss"] == pytest.approx(losses[:, one["start"] : one["end"]].mean(), abs=1e-5)


def test_questions_are_scored_as_test_scores_them(lightning, trained):
    run, file = trained("--data.context=64"), write_jsonl("facts.jsonl", facts(12))
    lightning("evaluate", run, "--tasks", f"popqa={file}", "--batch_tokens=100", "--run_dir=out")
    lightning(
        "test",
        "--config=qa/popqa",
        f"--model.pretrained={run}",
        f"--data.source={file}",
        "--wandb=false",
        "--run_dir=alone",
    )
    assert [one["prediction"] for one in samples()] == [one["prediction"] for one in predictions("alone")]
    (found,) = summary("out")["results"][str(run)].values()
    assert found["answer_ppl"] == pytest.approx(summary("alone")["answer_ppl"], rel=1e-4)


def test_a_needle_lies_at_its_depth_and_only_its_own_number_counts(monkeypatch):
    tokenizer = Tokenizer.train([" ".join((*needle.FILLER, needle.NEEDLE, needle.QUESTION)) * 5], 340)
    (task,) = needle.Needles.of("needle_multikey", [tokenizer], 128, Evaluation(["needle"], limit=5))
    assert {one.length for one in task.haystacks} == {256, 512}
    for one, ids in zip(task.haystacks, task.prompts, strict=True):
        text = tokenizer.decode(ids)
        key = text.rpartition("number of the ")[2].removesuffix(" is")
        assert one.length - 24 < len(ids) + needle.NEW_TOKENS <= one.length
        assert text.count(f"{key} is {one.number}.") == text.count(one.number) == 1
        before = sum(text[: text.index(one.number)].count(filler) for filler in needle.FILLER)
        assert before == round(one.depth * sum(map(text.count, needle.FILLER)))

    def first_number(decoder, tokenizer, prompts, *_, **__):
        found = [re.search(r"\d{7}", tokenizer.decode(ids))[0] for ids in prompts]
        return [SimpleNamespace(text=text, nats=1.0) for text in found]

    monkeypatch.setattr(needle, "complete", first_number)
    (result,) = task(LoadedModel("reader", None, tokenizer, 128, 600))
    assert [row["correct"] for row in result.samples if row["depth"] == 1] == [False, False]
    assert 0 < result.scores[0].value < 1


@pytest.mark.slow
def test_two_devices_give_the_results_of_one(lightning, trained):
    file = write_jsonl("facts.jsonl", facts(7))
    flags = ["evaluate", trained("--data.context=64"), "--tasks", "position", "needle", f"nq={file}"]
    flags += ["--limit=3", "--batch_tokens=64", "--context=160", "--device=cpu"]
    Path("long.txt").write_text(stories(60, seed=5).replace("<|endoftext|>", ""))
    job = Job(*flags, "--text=long.txt", "--run_dir=two", ranks=2, devices_flag="--devices")
    lightning(*flags, "--text=long.txt", "--run_dir=out")
    job.finish()
    assert samples("two") == samples()
    assert (summary("two")["scores"], summary("two")["world_size"]) == (summary("out")["scores"], 2)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["position", "--context=5000"], "needs documents of 5,000 tokens"),
        (["needle", "--context=20"], "does not fit 20 tokens"),
        (["needle", "--text=some.txt"], "Only the task position reads"),
        (["position", "--include_path=nowhere"], "nowhere is none"),
    ],
)
def test_a_mistake_is_refused_before_any_work(lightning, trained, flags, cause):
    assert cause in lightning("evaluate", trained(), "--run_dir=out", "--tasks", *flags, status=2).err
    assert not Path("out").exists()
