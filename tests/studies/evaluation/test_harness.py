"""attnlab's model for lm-evaluation-harness, against the harness's own `hf` on the same weights."""

import json
import random
import socket
from pathlib import Path

import numpy as np
import pytest
import yaml
from huggingface_hub import snapshot_download

from lightning_modules import load_model
from studies.evaluation.harness.task import _interval
from studies.evaluation.task import LoadedModel
from tests.questions import write_jsonl
from tests.runs import stories, summary
from tests.untidy import save_model, words

lm_eval = pytest.importorskip("lm_eval")

TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "written": {
        "output_type": "generate_until",
        "doc_to_text": "text",
        "doc_to_target": "context",
        "generation_kwargs": {"until": ["e", "\n\n"], "max_gen_toks": 8},
        "metric_list": [{"metric": "exact_match"}],
    },
}
# `hf` opens a rolling text with BOS, and would score the one that its tokenizer adds behind that.
WITHOUT_A_SECOND_BOS = {"add_bos_token": False}
GENERATION = (
    {},
    {"do_sample": False, "temperature": 0.0},
    {"temperature": 0.0, "top_p": 0.95, "max_new_tokens": 6},
    {"do_sample": False, "repetition_penalty": 1.5},
    {"do_sample": True, "temperature": 0.7, "top_k": 1},
    {"do_sample": False, "num_beams": 3},
    {"do_sample": False, "no_repeat_ngram_size": 2},
    {"until": [], "min_new_tokens": 3},
    {"until": "a", "max_length": 48},
)
STORED_GENERATION = (
    {},
    {"repetition_penalty": 1.3},
    {"do_sample": True, "top_k": 5},
    {"eos_token_id": [2, 40]},
)


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")


def local_tasks(folder, texts, generation=None):
    """The contexts are of every awkward kind: empty, ending in a space, and longer than the model's."""
    folder.mkdir()
    contexts = ["", "the cat ", "my aunt saw\n", *texts]
    rows = [
        {
            "context": context,
            "choices": ["fed", "the pilot.", "a naïve dog saw"],
            "label": n % 3,
            "text": text,
        }
        for n, (context, text) in enumerate(zip(contexts, [*texts, "a", "Story", "the pilot"], strict=True))
    ]
    source = {"data_files": {"test": str(write_jsonl(folder / "rows.jsonl", rows))}}
    for name, task in TASKS.items():
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        if generation and name == "written":
            task = task | {"generation_kwargs": task["generation_kwargs"] | generation}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(common | task))
    group = {"group": "both", "task": ["choice", "rolling"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "both.yaml").write_text(yaml.safe_dump(group))
    return folder


def theirs(model, folder, tasks, loading=None, **options):
    from lm_eval.tasks import TaskManager

    return lm_eval.simple_evaluate(
        "hf",
        {"pretrained": str(model), "dtype": "float32", **(loading or {})},
        tasks=tasks,
        task_manager=TaskManager(include_path=str(folder), include_defaults=False),
        device="cpu",
        bootstrap_iters=0,
        **options,
    )


def assert_same_answers(found, tolerance, in_bf16=False):
    """In bf16, `hf` rounds a sum of log-probabilities to 8 bits, and a near tie can go either way."""
    samples = [json.loads(line) for line in Path("out/samples.jsonl").read_text().splitlines()]
    for task, rows in found["samples"].items():
        ours = [one["filtered_resps"] for one in samples if one["task"] == task]
        expected = [one["filtered_resps"] for one in rows]
        if task == "written":
            assert sum(one != other for one, other in zip(ours, expected, strict=True)) <= 2 * in_bf16
        else:
            np.testing.assert_allclose(
                np.array(ours, float), np.array(expected, float), atol=tolerance, rtol=2**-6 * in_bf16
            )


@pytest.mark.slow
def test_every_kind_of_request_gets_the_answer_of_hf(lightning, llama, tmp_path):
    folder = local_tasks(tmp_path / "tasks", stories(5, seed=3).split("<|endoftext|>\n")[:-1])
    flags = ["evaluate", llama, f"--include_path={folder}", "--run_dir=out", "--batch_tokens=150"]
    lightning(*flags, "--tasks", "both,written")
    assert_same_answers(found := theirs(llama, folder, ["choice", "written"]), 1e-3)
    assert_same_answers(rolled := theirs(llama, folder, ["rolling"], WITHOUT_A_SECOND_BOS), 1e-3)
    ours = summary("out")["results"][str(llama)]
    assert ours["both"]["acc"] == ours["choice"]["acc"] == found["results"]["choice"]["acc,none"]
    assert ours["rolling"]["bits_per_byte"] == pytest.approx(
        rolled["results"]["rolling"]["bits_per_byte,none"]
    )

    lightning(*flags, "--tasks", "choice", "--shots=2", "--limit=4")
    assert_same_answers(theirs(llama, folder, ["choice"], num_fewshot=2, limit=4), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(36))
def test_drawn_models_and_settings_get_the_answers_of_hf(lightning, tmp_path, seed):
    draw, model = random.Random(seed), tmp_path / "model"
    save_model(model, seed)
    (model / "generation_config.json").write_text(json.dumps(draw.choice(STORED_GENERATION)))
    texts = [words(draw, count) for count in (2, 9, 30)]
    folder = local_tasks(tmp_path / "tasks", texts, GENERATION[seed % len(GENERATION)])
    dtype = "bfloat16" if seed % 4 == 3 else "float32"
    flags = [f"--include_path={folder}", "--run_dir=out", f"--dtype={dtype}"]
    lightning("evaluate", model, *flags, "--tasks=choice,rolling,written")
    loading = {"dtype": dtype, "attn_implementation": "eager"}
    found = theirs(model, folder, ["choice", "written"], loading)
    found["samples"] |= theirs(model, folder, ["rolling"], loading | WITHOUT_A_SECOND_BOS)["samples"]
    assert_same_answers(found, 1e-3, dtype == "bfloat16")


@pytest.mark.slow
def test_a_task_of_ruler_scores_as_under_hf_without_a_network(lightning, monkeypatch):
    name, task = "HuggingFaceTB/SmolLM2-135M", "niah_single_1"
    folder = snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    reached = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: reached.append(address) or [])
    lightning("evaluate", name, f"--tasks={task}", "--context=256", "--limit=3", "--run_dir=out")
    found = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": folder, "dtype": "float32", "max_length": 256},
        tasks=[task],
        metadata={"max_seq_lengths": [256], "pretrained": folder},
        device="cpu",
        limit=3,
        batch_size=3,
    )
    samples = [json.loads(line) for line in Path("out/samples.jsonl").read_text().splitlines()]
    for key in ("target", "filtered_resps"):
        assert [one[key] for one in samples] == [one[key] for one in found["samples"][task]]
    assert summary("out")["results"][name][task]["256"] == found["results"][task]["256,none"] > 0
    assert not reached


@pytest.mark.slow
def test_a_mean_and_bits_per_byte_get_paired_differences(lightning, llama, trained, tmp_path):
    folder = local_tasks(tmp_path / "tasks", stories(5, seed=3).split("<|endoftext|>\n")[:-1])
    flags = [llama, trained("--data.context=64"), f"--include_path={folder}", "--tasks=choice,rolling"]
    lightning("evaluate", *flags, "--run_dir=out")
    scores = summary("out")["scores"]
    assert len(scores) == 6
    for first, second in zip(scores[:3], scores[3:], strict=True):
        low, high = second["delta_ci95"]
        assert low < second["delta"] == pytest.approx(second["value"] - first["value"])
        assert second["delta"] < high


def test_a_choice_that_merges_into_its_context_is_scored_on_tokens_of_its_own(llama):
    from studies.evaluation.harness.model import HarnessModel

    decoder, tokenizer = load_model(llama)
    assert len(tokenizer.encode(" th")) >= len(tokenizer.encode(" the"))
    model = HarnessModel(LoadedModel("llama", decoder, tokenizer, 64, 512), 64)
    before, after = model._encode_pair("saw th", "e")
    assert after == tokenizer.encode("e")
    assert before == model.tok_encode("saw th")


def test_a_share_gets_wilsons_interval_and_no_interval_has_zero_width():
    assert _interval(1.0, 0.0, [1.0, 1.0, 1.0]) == pytest.approx((3 / (3 + 1.96**2), 1), abs=1e-4)
    assert _interval(0.5, 0.1, [0.25, 0.75]) == pytest.approx((0.304, 0.696))
    assert _interval(0.5, 0.0, [0.5, 0.5]) is _interval(20.0, "N/A", [(-3.0, 1)]) is None
