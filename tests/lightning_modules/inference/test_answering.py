import math
import signal
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from datamodules import PopQA
from lightning_modules import load_model
from tests.lightning_modules.probes import probe
from tests.processes import Job
from tests.questions import facts, predictions, write_jsonl
from tests.runs import metrics, summary, weights
from tests.wandb_files import offline_runs

pytestmark = pytest.mark.slow

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


def asking(model, source):
    flags = [f"--model.pretrained={model}", f"--data.source={source}", "--trainer.accelerator=cpu"]
    return ["--config=qa/popqa", *flags, "--wandb=false", "--sample_tokens=0"]


def said(folder):
    return [(row["id"], row["prediction"]) for row in predictions(folder)]


def test_predictions_and_perplexity_equal_a_plain_loop_at_any_batch_size(lightning, base):
    capitals = write_jsonl("capitals.jsonl", facts(12))
    decoder, tokenizer = load_model(base)
    expected, nats, tokens = [], 0.0, 0
    for row in facts(12):
        ids = prompt = [tokenizer.eos_id, *tokenizer.encode(f"Q: {row['question']}\nA:")]
        for _ in range(15):
            ids = [*ids, int(decoder(torch.tensor([ids]))[0, -1].argmax())]
        text = tokenizer.decode(ids[len(prompt) :]).partition("\n")[0].partition("<|endoftext|>")[0]
        expected.append((row["id"], text.strip()))
        gold = tokenizer.encode(" " + row["answer"][0])
        logits = decoder(torch.tensor([prompt + gold]))[0, len(prompt) - 1 : -1]
        nats += functional.cross_entropy(logits, torch.tensor(gold), reduction="sum").item()
        tokens += len(gold)
    for command, size in (("test", 1), ("test", 7), ("predict", 64)):
        lightning(command, *asking(base, capitals), f"--data.batch_size={size}", f"--run_dir={size}")
        assert said(str(size)) == expected
        assert summary(str(size))["answer_ppl"] == pytest.approx(math.exp(nats / tokens), rel=1e-4)


def test_fine_tuning_lifts_em_and_the_report_says_what_was_trained_on(lightning, base, capitals):
    lightning("test", *asking(base, capitals), "--run_dir=before")
    lightning("fit", *asking(base, capitals), "--trainer.max_steps=100", "--run_dir=tuned")
    output = lightning("test", *asking("tuned", capitals), "--run_dir=after").out
    before, after, rows = summary("before"), summary("after"), predictions("after")
    unseen = [row for row in rows if not row["trained_on"]]
    assert before["em"] < 0.05
    assert sum(row["em"] for row in rows) > 0.9 * 40
    assert (before["trained_on"], after["trained_on"], after["examples"]) == (0, 38, 2)
    assert after["em"] == sum(row["em"] for row in unseen) / 2
    assert "38 questions were trained on" in output
    assert "em (unofficial)" in output
    assert after["unofficial"] == ["em", "f1"]
    assert list(before["by_popularity"]) == ["0-9", "10-99", "100-999"]
    for folder, asked in (("before", predictions("before")), ("after", unseen)):
        for relation, scores in summary(folder)["by_relation"].items():
            part = [row["accuracy"] for row in asked if row["metadata"]["relation"] == relation]
            assert (scores["examples"], scores["accuracy"]) == (
                len(part),
                pytest.approx(sum(part) / len(part)),
            )
    lightning("test", "--run_dir=tuned", "--data.split=validation", "--wandb=false")
    assert summary("tuned/test-popqa")["answer_ppl"] == pytest.approx(summary("tuned")["val_answer_ppl"])
    lightning("test", "--run_dir=tuned", "--wandb=false")
    assert [len(predictions(f"tuned/{name}")) for name in ("test-popqa", "test-popqa-2")] == [2, 40]


def test_the_loss_is_on_answer_tokens_only(lightning, base, tmp_path):
    rows = facts(9)
    write_jsonl("train.jsonl", rows[:8])
    write_jsonl("dev.jsonl", rows[8:])
    flags = asking(base, "*.jsonl")
    lightning("fit", *flags, "--data.batch_size=8", "--trainer.max_steps=1", "--run_dir=run")
    decoder, tokenizer = load_model(base)
    losses = []
    for row in rows[:8]:
        answer = tokenizer.encode(f" {row['answer'][0]}") + tokenizer.encode("\n")
        ids = [tokenizer.eos_id, *tokenizer.encode(f"Q: {row['question']}\nA:"), *answer]
        logits = decoder(torch.tensor([ids]))[0, -len(answer) - 1 : -1]
        losses += functional.cross_entropy(logits, torch.tensor(answer), reduction="none").tolist()
    assert metrics("run")[0]["train_loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)
    assert summary("run")["tokens"] == len(losses)


def test_fine_tuning_resumes_exactly(lightning, base, capitals):
    flags = ["fit", *asking(base, capitals), "--trainer.max_steps=6"]
    lightning(*flags, "--run_dir=unbroken")
    lightning(*flags, "--run_dir=resumed", probe("Signal", batch=2), status=128 + signal.SIGTERM)
    lightning(*flags, "--run_dir=resumed")
    torch.testing.assert_close(weights("resumed"), weights("unbroken"), atol=0, rtol=0)


def test_a_model_trains_on_questions_from_scratch(lightning, capitals):
    flags = ["--config=qa/questions", f"--data.source={capitals}", "--wandb=false", "--model.shape.layers=1"]
    lightning("fit", *flags, "--trainer.max_steps=40", "--run_dir=run")
    lightning("test", *flags, "--run_dir=run")
    assert sum(row["em"] for row in predictions("run/test-questions")) > 0.9 * 40


@pytest.mark.parametrize(("count", "command", "ddp_ranks"), [(7, "predict", 3), (1, "test", 2)])
def test_few_questions_score_the_same_on_any_number_of_ranks(lightning, base, count, command, ddp_ranks):
    flags = [*asking(base, write_jsonl("q.jsonl", facts(count))), "--data.batch_size=6"]
    lightning("test", *flags, "--run_dir=one")
    for name, ranks, strategy in ((command, ddp_ranks, "ddp"), ("test", 3, "fsdp")):
        folder = f"{strategy}{ranks}"
        Job(name, *flags, f"--trainer.strategy={strategy}", f"--run_dir={folder}", ranks=ranks).finish()
        assert said(folder) == said("one")
        for key in ("examples", "em", "f1", "accuracy", "answer_ppl"):
            assert summary(folder)[key] == pytest.approx(summary("one")[key], rel=1e-4)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_fine_tuning_and_the_callback_on_two_ranks_equal_one(lightning, base, capitals, strategy):
    flags = [
        "fit",
        *asking(base, capitals),
        "--config=qa/finetune",
        "--trainer.max_steps=3",
        f"--qa=nq={capitals}",
    ]
    lightning(*flags, "--run_dir=one")
    Job(
        *flags,
        f"--trainer.strategy={strategy}",
        "--trainer.accumulate_grad_batches=2",
        "--run_dir=two",
        ranks=2,
    ).finish()
    for key in ("tokens", "val_loss", "val_answer_ppl", "nq/answer_ppl"):
        assert summary("two")[key] == pytest.approx(summary("one")[key], rel=1e-4)


def test_the_callback_scores_during_pretraining_as_test_does(lightning, tiny, capitals):
    sets = [f"--qa=popqa={capitals}", "--qa", f"mine={capitals}", "--qa_limit=10"]
    lightning("fit", *tiny, *sets, "--data.context=64", "--trainer.val_check_interval=3", "--run_dir=run")
    assert [row["step"] for row in metrics("run") if "mine/answer_ppl" in row] == [3, 6]
    lightning(
        "test", *asking("run", capitals), "--data.limit=10", "--model.max_new_tokens=8", "--run_dir=test"
    )
    for key in ("em", "f1", "accuracy", "answer_ppl"):
        assert summary("run")[f"popqa/{key}"] == pytest.approx(summary("test")[key], rel=1e-5)


def test_an_unlabelled_split_predicts_and_says_that_it_cannot_be_scored(lightning, base):
    Path("q.csv").write_text("question\nWho, me?\n" + "Why so long? " * 30)
    assert "columns are 'question'" in lightning("test", *asking(base, "q.csv"), status=2).err
    output = lightning("predict", *asking(base, "q.csv"), "--run_dir=run").out
    assert "cannot be scored" in output
    assert "1 prompts were shortened" in output
    assert [row["shortened"] for row in predictions("run")] == [False, True]
    assert not {"em", "f1", "accuracy"} & set(summary("run"))


@pytest.mark.parametrize(
    ("command", "flags", "cause"),
    [
        ("test", ["--model.pretrained=null"], "needs a model"),
        ("test", ["--data.source=gone.tsv"], "no file matches gone.tsv"),
        ("test", ["--data.template=Q: {q}"], "needs {question}"),
        ("test", ["--data.paragraphs=true"], "no paragraphs"),
        ("test", ["--data.chat=true"], "no chat template"),
        ("test", ["--data.shots=50"], "--data.shots=50 needs more"),
        ("test", ["--data.split=dev"], "no split 'dev'"),
        ("test", ["--data.limit=0"], "at least 1"),
        ("test", ["--model.max_new_tokens=96"], "no room for a prompt"),
        ("fit", ["--data.source=bare.csv"], "no answers to learn"),
        ("fit", ["--qa=popka"], "not a QA set"),
    ],
)
def test_a_mistake_exits_2_before_any_work(lightning, base, capitals, command, flags, cause):
    Path("bare.csv").write_text("question\nWho?\nWhy?\n")
    assert cause in lightning(command, *asking(base, capitals), *flags, status=2).err
    assert not Path("runs").exists()


def test_test_without_questions_says_what_to_add(lightning, base):
    assert "--config qa/popqa" in lightning("test", f"--model.pretrained={base}", status=2).err


def test_predictions_go_to_a_wandb_table(lightning, base, capitals):
    lightning("test", *asking(base, capitals), "--wandb=true", "--run_dir=run")
    (run,) = offline_runs("run")
    assert {"predictions", "em", "accuracy", "answer_ppl"} <= run.keys
    assert [row["predictions.nrows"] for row in run.history if "predictions.nrows" in row] == [40]


@pytest.mark.parametrize("model", [SMOLLM2, f"{SMOLLM2}-Instruct"])
def test_smollm2_predicts_what_transformers_does(lightning, shared_data, model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source, chat = shared_data / "qa/popqa_sample.tsv", model.endswith("Instruct")
    count = 2 if chat else 4
    tokenizer, theirs = (
        AutoTokenizer.from_pretrained(model),
        AutoModelForCausalLM.from_pretrained(model).float(),
    )
    expected = []
    for example in PopQA(str(source), limit=count).examples():
        text = f"Q: {example.question}\nA:"
        if chat:
            turn = [{"role": "user", "content": example.question}]
            text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        given = tokenizer(text, return_tensors="pt")
        ids = theirs.generate(**given, max_new_tokens=15, do_sample=False)[0, given.input_ids.shape[1] :]
        expected.append(
            (example.id, tokenizer.decode(ids, skip_special_tokens=True).partition("\n")[0].strip())
        )
    flags = ["test", *asking(model, source), f"--data.limit={count}"]
    lightning(*flags, "--data.batch_size=3", "--run_dir=one")
    assert said("one") == expected
    if not chat:  # Each rank answers one question at a time.
        Job(*flags, "--data.batch_size=2", "--trainer.strategy=ddp", "--run_dir=two", ranks=2).finish()
        assert said("two") == expected
