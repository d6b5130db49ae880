"""A tainted number is refused or left out, or carries its caveat wherever it is shown."""

import re
import shutil
from pathlib import Path

import pytest
import tokenizers

from datamodules import Tokenizer
from lightning_modules import LanguageModel
from tests.fixtures.store import TINY, text
from tests.questions import facts, write_jsonl
from tests.runs import ROOT, summary

FIT = ["fit", "--config=tiny.yaml"]


@pytest.fixture(autouse=True)
def _inputs(lightning, unrendered):
    Path("tiny.yaml").write_text(TINY)
    Path("train.txt").write_text(text(0, 200))


def forms_without(caveat):
    """The report's files that have neither the caveat's name nor its sentence."""
    files = ("report.html", "results.csv", "tables/results.md", "tables/results.tex", "summary.json")
    return [name for name in files if not re.search(caveat, Path("report", name).read_text())]


def test_overlap_gets_no_verdict(lightning):
    lines = text(0, 200).replace("<|endoftext|>\n", "").splitlines(keepends=True)
    Path("valid.txt").write_text("".join(lines[:4]) + text(1, 4))
    for attention in ("mha", "mqa"):
        for seed in (0, 1):
            flags = [
                f"--model.attention={attention}",
                f"--seed_everything={seed}",
                "--data.validation=valid.txt",
            ]
            lightning(*FIT, *flags, f"--run_dir=runs/{attention}-{seed}")
    assert "overlap" in lightning("report", "runs", "--run_dir=report").out
    assert [point["verdict"] for point in summary("report")["points"]] == [None, None]
    assert forms_without("overlap|also occurs in the training") == []


def test_a_lossy_tokenizer_gets_no_bits_per_byte(lightning):
    backend = Tokenizer.train([text(0, 20)], 260).backend
    backend.save("whole.json")
    backend.normalizer = tokenizers.normalizers.Replace("e", "")
    backend.save("lossy.json")
    for name in ("whole", "lossy"):
        lightning(*FIT, f"--data.tokenizer={name}.json", f"--run_dir={name}")
    assert summary("whole")["val_bpb"] > 0
    assert summary("lossy").get("val_bpb") is None
    lightning("report", "whole", "lossy", "--run_dir=report")
    assert summary("report")["points"][1].get("delta_bpb_mean") is None
    assert forms_without("lossy tokenizer|tokenizer loses") == []


def test_old_weights_under_changed_code_are_refused_or_marked(lightning):
    shutil.copy(ROOT / "examples/latent.py", "latent.py")
    lightning(*FIT, "--plugin=latent.py", "--model.attention=latent", "--run_dir=run")
    Path("latent.py").write_text(Path("latent.py").read_text() + "\nEDITED = True\n")
    for command in (
        ["validate", "--ckpt_path=run", "--wandb=false"],
        ["evaluate", "run", "--tasks=position"],
    ):
        flags = [*command, "--plugin=latent.py", f"--run_dir={command[0]}"]
        assert "--allow_changed_code" in lightning(*flags, status=2).err
        assert "other code" in "".join(lightning(*flags, "--allow_changed_code"))
    assert list(summary("validate")["caveats"]) == ["changed code"]
    assert "other code" in Path("evaluate/scores.csv").read_text()


def test_an_unfinished_run_is_marked_in_all_that_comes_from_it(lightning):
    lightning(*FIT, "--run_dir=run")
    early = "run/checkpoints/before_decay.ckpt"
    lightning("export", early, "--out=exported")
    flags = ["--model.attention=mqa", "--trainer.max_steps=0", "--calibration_tokens=1024", "--match_steps=0"]
    lightning("convert", early, *flags, "--wandb=false", "--run_dir=converted")
    lightning("evaluate", "run", early, "exported", "converted", "--tasks=position", "--run_dir=out")
    marked = {row["model"] for row in summary("out")["scores"] if "unfinished run" in row["caveats"]}
    assert marked == {early, "exported", "converted"}


def test_equal_weights_get_equal_scores_whatever_their_runs_text_and_context(lightning):
    lightning(*FIT, "--run_dir=first")
    Path("other.txt").write_text(text(1, 100))
    still = ["--model.optimizer=adamw", "--model.optimizer.lr=1e-30", "--model.optimizer.weight_decay=0"]
    flags = ["--model.pretrained=first", "--data.source=other.txt", "--data.context=64", *still]
    lightning(*FIT, *flags, "--run_dir=second")
    said = lightning("evaluate", "first", "second", "--tasks=position", "--run_dir=out").out
    assert "the held-out text of first" in said
    first, second = (
        [
            (row["value"], row["digest"], row["context"])
            for row in summary("out")["scores"]
            if row["model"] == name
        ]
        for name in ("first", "second")
    )
    assert first == second != []


def test_questions_that_one_model_was_trained_on_are_left_out_for_all(lightning):
    lightning(*FIT, "--data.context=64", "--run_dir=base")
    Path("set").mkdir()
    for name, rows in {"set/train": facts(30)[:20], "set/dev": facts(30)[20:], "all": facts(30)}.items():
        write_jsonl(f"{name}.jsonl", rows)
    flags = ["--config=qa/questions", "--data.source=set", "--wandb=false"]
    lightning("fit", *flags, "--model.pretrained=base", "--trainer.max_steps=4", "--run_dir=tuned")
    lightning("evaluate", "base", "tuned", "--tasks", "all=all.jsonl", "new=set/dev.jsonl", "--run_dir=out")
    scores = {(row["model"], row["task"], row["metric"]): row for row in summary("out")["scores"]}
    for model in ("base", "tuned"):
        mixed, new = (scores[model, task, "answer_ppl"] for task in ("all", "new"))
        assert (mixed["examples"], mixed["value"]) == (10, pytest.approx(new["value"], rel=1e-5))
        assert "20 questions" in mixed["caveats"]["trained-on questions left out"]


def test_edited_copies_and_a_teachers_text_are_overlap(lightning):
    Path("near.txt").write_text(text(0, 40).replace(".\n", "!\n"))
    Path("other.txt").write_text(text(1, 100))
    unseen = [*FIT, "--data.validation=near.txt", "--data.source=other.txt"]
    lightning(*unseen, "--run_dir=clean")
    lightning(*FIT, "--data.validation=near.txt", "--run_dir=near")
    lightning(*unseen, "--model.teacher=near", "--run_dir=student")
    found = [list(summary(name)["caveats"]) for name in ("clean", "near", "student")]
    assert found == [[], ["overlap"], ["overlap"]]


class Negated(LanguageModel):
    def configure_model(self):
        super().configure_model()
        if not self.decoder.embedding._forward_hooks:
            self.decoder.embedding.register_forward_hook(lambda module, given, out: -out)


def test_a_subclass_that_changes_the_network_is_missed_where_it_does_not_run(lightning):
    own, validate = f"--model={__name__}.Negated", ["validate", "--model.pretrained=run", "--wandb=false"]
    lightning(*FIT, own, "--run_dir=run")
    lightning(*validate, own, "--run_dir=with")
    assert (summary("with")["val_loss"], summary("with")["caveats"]) == (
        pytest.approx(summary("run")["val_loss"]),
        {},
    )
    for command in (validate, ["evaluate", "run", "--tasks=position"], ["diversity", "run", "--tokens=64"]):
        assert "trained as a Negated" in "".join(lightning(*command, f"--run_dir={command[0]}"))
    assert "Negated" in Path("diversity/diversity.csv").read_text()
