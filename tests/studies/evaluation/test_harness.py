"""attnlab's model for lm-evaluation-harness, against the harness's own `hf` on the same weights."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml

from studies.evaluation.harness import _interval
from tests.questions import write_jsonl
from tests.runs import stories, summary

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


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")


def local_tasks(folder, texts):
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
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(common | task))
    group = {"group": "both", "task": ["choice", "rolling"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "both.yaml").write_text(yaml.safe_dump(group))
    return folder


def theirs(model, folder, tasks, **options):
    from lm_eval.tasks import TaskManager

    return lm_eval.simple_evaluate(
        "hf",
        {"pretrained": str(model), "dtype": "float32"},
        tasks=tasks,
        task_manager=TaskManager(include_path=str(folder), include_defaults=False),
        device="cpu",
        bootstrap_iters=0,
        **options,
    )


def assert_same_answers(found, tolerance):
    samples = [json.loads(line) for line in Path("out/samples.jsonl").read_text().splitlines()]
    for task, rows in found["samples"].items():
        ours = [one["filtered_resps"] for one in samples if one["task"] == task]
        expected = [one["filtered_resps"] for one in rows]
        if task == "written":
            assert ours == expected
        else:
            np.testing.assert_allclose(
                np.array(ours, float), np.array(expected, float), atol=tolerance, rtol=0
            )


@pytest.mark.slow
def test_every_kind_of_request_gets_the_answer_of_hf(lightning, llama, tmp_path):
    folder = local_tasks(tmp_path / "tasks", stories(5, seed=3).split("<|endoftext|>\n")[:-1])
    flags = ["evaluate", llama, f"--include_path={folder}", "--run_dir=out", "--batch_tokens=150"]
    lightning(*flags, "--tasks", "both,written")
    assert_same_answers(found := theirs(llama, folder, ["both", "written"]), 1e-3)
    ours = summary("out")["results"][str(llama)]
    assert ours["both"]["acc"] == ours["choice"]["acc"] == found["results"]["choice"]["acc,none"]
    assert ours["rolling"]["bits_per_byte"] == pytest.approx(
        found["results"]["rolling"]["bits_per_byte,none"]
    )

    lightning(*flags, "--tasks", "choice", "--shots=2", "--limit=4")
    assert_same_answers(theirs(llama, folder, ["choice"], num_fewshot=2, limit=4), 1e-3)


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


def test_a_share_gets_wilsons_interval_and_no_interval_has_zero_width():
    assert _interval(1.0, 0.0, [1.0, 1.0, 1.0]) == pytest.approx((3 / (3 + 1.96**2), 1), abs=1e-4)
    assert _interval(0.5, 0.1, [0.25, 0.75]) == pytest.approx((0.304, 0.696))
    assert _interval(0.5, 0.0, [0.5, 0.5]) is _interval(20.0, "N/A", [(-3.0, 1)]) is None
