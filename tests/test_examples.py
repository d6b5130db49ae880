"""Runs the examples of the README and every page, at a tiny size, among stand-ins for their files."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
import zstandard

from attention import Teacher, load_plugin, resolve
from cli.main import main
from datamodules import Tokenizer
from lightning_modules import load_model
from tests.pretrained import save_pretrained
from tests.questions import facts, write_jsonl
from tests.runs import LIGHTNING, ROOT, forget_plugins, stories

pytestmark = pytest.mark.slow

BLOCK = re.compile(r"(?:as `(\S+)`:\s+)?```(\w*)\n(.*?)```", re.DOTALL)
# `cli/test_plugins.py` runs that page at its real size, and checks what it says.
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```" in page.read_text() and page.name != "write-an-attention.md"
]
SMOL = "HuggingFaceTB/SmolLM2-135M"
PLACEHOLDERS = {
    "=NAME": "=mla",
    "sweeps/NAME": "sweeps/eg_mla",
    "qa/SET": "qa/popqa",
    "=FILE": "=facts.jsonl",
    " MODEL ": f" {SMOL} ",
}
# What needs a GPU, a cluster or a data set from the hub.
ONLY_PLANNED = re.compile(
    r"scale/(124m|lrkv)|compare/gpu|--slurm|data/fineweb|pathways/llama|piqa"
    r"|(--qa|--data|needle) popqa |qa/(popqa|nq)(?!.*data\.source)"
)
SHORT = ["--trainer.max_steps=2", "--data.context=32", "--data.batch_size=2", "--wandb=false"]
SMALL = ["--model.shape.layers=4", "--model.shape.width=64", "--data.vocab_size=300"]
FEW_BYTES = ["--data.validation_bytes=2000"]
COMPARISON = {
    "seeds": [0],
    "tune": False,
    "recall": False,
    "synthetic": False,
    "bench": {"contexts": [16], "repeats": 1},
}


# Where a command that has no dry run begins its work.
WORK = {
    "check": "cli.check.check_architecture",
    "bench": "cli.bench.run_bench",
    "evaluate": "cli.evaluate.evaluate_models",
    "pathways": "cli.pathways.run_pathways",
}


class Planned(Exception):
    """The command has read all that it was given."""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """All that the pages name, and do not make themselves."""
    folder = tmp_path_factory.mktemp("examples")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        shutil.copytree(ROOT / "examples", "examples")
        shutil.copy("examples/latent.py", "my_attention.py")
        Path("tied.py").write_text(blocks(ROOT / "docs/write-an-attention.md")[0][2])
        Path("tiny_comparison.yaml").write_text(yaml.safe_dump(COMPARISON))
        for name in ("books", "shards", "fineweb10B", "tasks"):
            Path(name).mkdir()
        for seed, name in enumerate(("books/a.txt", "wikitext2_raw_test.txt")):
            Path(name).write_text(stories(600, seed) + stories(900, seed + 2).replace("<|endoftext|>", ""))
        for name in ("held_out.txt", "wikitext2_raw_valid.txt"):
            Path(name).write_text("\n".join(row["question"] for row in facts(100)))
        rows = "".join(
            json.dumps({"content": text}) + "\n" for text in stories(200, 5).split("<|endoftext|>")
        )
        Path("shards/0.jsonl.zst").write_bytes(zstandard.compress(rows.encode()))
        write_jsonl("facts.jsonl", facts(12))
        for name in ("mine.csv", "questions.csv"):
            Path(name).write_text("question,answer\nWho fed the cat?,my aunt\n")
        for name in (SMOL, f"{SMOL}-Instruct", "openai-community/gpt2"):
            save_pretrained(
                Path(name),
                max_position_embeddings=2048,
                hidden_size=128,
                num_hidden_layers=3,
                num_key_value_heads=4,
            )
        Path(f"{SMOL}-Instruct/chat_template.jinja").write_text("{{ messages[0].content }}")
        ids = Tokenizer.load("openai-community/gpt2").encode(stories(50, 0))
        for name in ("train_0", "val_000000"):
            np.array(ids, "<u2").tofile(f"fineweb10B/fineweb_{name}.bin")
        runs = {
            "a": [],
            "gqa": ["--model.attention=gqa"],
            "tied": ["--plugin=tied.py", "--model.attention=tied"],
        }
        for seed in (0, 1):
            runs[f"mha-{seed}"] = [f"--seed_everything={seed}"]
            runs[f"mine-{seed}"] = [f"--seed_everything={seed}", "--model.attention=mqa"]
        for name, flags in runs.items():
            assert not main(
                [
                    "fit",
                    "--data.source=books/",
                    *SHORT,
                    *SMALL,
                    "--data.context=64",
                    *flags,
                    f"--run_dir=runs/{name}",
                ]
            )
    forget_plugins()
    return folder


def blocks(page):
    return BLOCK.findall(page.read_text())


def commands(text):
    for placeholder, value in PLACEHOLDERS.items():
        text = text.replace(placeholder, value)
    for line in text.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        yield words[words.index("lightning") :] if "lightning" in words else words


def shrinking(command, line):
    """The flags that make it tiny."""
    stored = "--model.pretrained" in line or "config.yaml" in line or command == "convert"
    if "--branch_from" in line or "--keep_every" in line:  # Their steps must fit each other.
        return [] if "--branch_from" in line else [*SHORT[1:], *SMALL, *FEW_BYTES, "--data.source=books/"]
    if re.search(r"synthetic/|lag\.yaml", line):
        return ["--trainer.max_steps=2", "--wandb=false", "--data.validation_size=8"]
    text = [] if stored or re.search("data.source|recall", line) else ["--data.source=books/"]
    sizes = [] if stored or "recall" in line else [*SMALL, *FEW_BYTES]
    short = ["--trainer.max_steps=2", "--wandb=false"] if "recall" in line else SHORT
    short = [] if "config.yaml" in line else short["max_steps=0" in line :]
    return {
        "fit": [*short, *sizes, *text, *["--data.validation_size=8"] * ("recall" in line)],
        "convert": [
            *short,
            "--model.calibration_tokens=1024",
            *FEW_BYTES,
            "--data.source=books/",
        ],
        "sweep": [*short, *sizes, *text, "--seeds", "0", *["--data.validation_size=8"] * ("recall" in line)],
        "compare": [*short, *sizes, *text, "--config=tiny_comparison.yaml"],
        "check": ["--data.context=64"],
        "bench": [*sizes, "--data.context=16", "--contexts", "16", "--repeats=1"],
        "pathways": ["--wandb=false", "--max_new_tokens=2"],
        "evaluate": ["--limit=2"],
    }.get(command, [])


def plan(lightning, command, flags):
    if command in ("sweep", "compare"):
        lightning(command, *flags, "--dry_run")
    elif command in ("fit", "test", "prepare"):
        assert "trainer:" in lightning(command, *flags, "--print_config").out
    else:
        with mock.patch(WORK[command], side_effect=Planned), pytest.raises(Planned):
            lightning(command, *flags)


def run_command(lightning, words):
    program, command, *flags = words
    program = Path(program).name
    line = " ".join(words) + " "
    forget_plugins()
    if program == "make":
        subprocess.run([*words, "--dry-run", "--directory", ROOT], check=True, capture_output=True)
    elif program != "lightning":
        assert program == "wandb"
    elif ONLY_PLANNED.search(line):
        plan(lightning, command, flags)
    elif "--trainer.devices" in line:  # Lightning starts the other ranks by the same command.
        subprocess.run([LIGHTNING, command, *flags, *shrinking(command, line)], check=True, timeout=600)
    else:
        if "--remove" in flags:
            entry = next(Path(os.environ["ATTNLAB_CACHE"], "tokens").glob("*/"))
            shutil.copytree(entry, entry.with_name(flags[-1].ljust(len(entry.name), "0")))
        lightning(command, *flags, *shrinking(command, line))


def run_yaml(lightning, name, text):
    content = yaml.safe_load(text)
    Path(name).write_text(text)
    if "set" in content or "arms" in content:
        Path("whole.yaml").write_text(
            yaml.safe_dump(content if "arms" in content else content | {"baseline": "a", "arms": {"a": {}}})
        )
        lightning("sweep", "--config=whole.yaml", "--plugin=examples/latent.py", "--dry_run")
    else:
        lightning("describe", f"--config={name}")


def surroundings():
    """The names that a fragment takes from the text around it."""
    load_plugin("my_attention.py")
    decoder, _ = load_model("runs/a")
    layer = decoder.blocks[0].attention
    names = {"self": layer, "spec": layer.spec, "MyAttention": resolve("latent")[1], "Teacher": Teacher}
    return names | {"prompt_ids": torch.tensor([[1, 2]])}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_example_of_a_page_runs(lightning, unrendered, files, tmp_path, monkeypatch, page):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("ATTNLAB_CACHE", str(tmp_path / "cache"))
    if '"exported"' in page.read_text():
        lightning("export", "runs/tied", "--plugin=tied.py", "--out=exported")
    monkeypatch.syspath_prepend(tmp_path)
    names = surroundings()
    for name in re.findall(
        r"lightning fit .*--run_dir (runs/\w+)$", page.read_text().replace("\\\n", ""), re.MULTILINE
    ):
        shutil.rmtree(name, ignore_errors=True)
    for name, language, text in blocks(page):
        if language == "yaml":
            run_yaml(lightning, name or "example.yaml", text)
        elif language == "python" and page.name == "inspection.md":
            continue  # It needs a real model, so `test_docs.py` runs it.
        elif language == "python":
            if name:
                Path(name).write_text(text)
            forget_plugins()
            exec(re.sub(r"max_steps=\d+", "max_steps=2", text), names)
            for test in re.findall(r"^def (test_\w+)", text, re.MULTILINE):
                names[test]()
        else:
            for words in commands(text):
                run_command(lightning, words)
